//! Bad input gets one clear message and the right exit status, and loses nothing.

use std::fs;
use std::io::{Read, Write};

use kafka_protocol::messages::MetadataRequest;

use crate::support::*;

#[test]
fn no_broker_is_named_and_leaves_no_cassette() {
    let (folder, cassette) = (Folder::new(), kafka().cassette_of(1, &numbered(1, 1)));
    let lines = ["record -t t --until now", "cat -t t", "send -t t", &format!("play {cassette} -t t")];
    for run in lines.map(|line| ktape(line).in_folder(folder.root()).spawn()) {
        run.wait().exited(1).said(&[&nowhere()]);
    }
    assert_eq!(fs::read_dir(folder.root()).unwrap().count(), 0);
}

#[test]
fn something_else_on_the_port_is_named() {
    let answers: [&[u8]; 6] = [
        b"HTTP/1.1 400 Bad Request\r\n\r\n",
        b"SSH-2.0-OpenSSH_9.2\r\n",
        b"\xff\xff\xff\xff",
        b"\0\0\0\x0a\0\0\0\0\0\0\x7f\xff\xff\xff", // a well-framed answer that claims 2 billion entries
        b"\0\0\0\x0a\0\0\0\x01\0\0\x7f\xff\xff\xff",
        b"", // silence
    ];
    let servers = answers.map(|answer| {
        Server::start(move |mut client| {
            client.read_exact(&mut [0; 4]).and_then(|()| client.write_all(answer)).ok();
            client.read_to_end(&mut Vec::new()).ok();
        })
    });
    for (server, run) in servers.each_ref().map(|server| (server, Ktape::at(&server.address(), "cat -t t").spawn())) {
        run.wait().exited(1).said(&[&server.address()]);
    }
}

#[test]
fn an_unknown_topic_is_named_and_never_created() {
    let (kafka, folder, topic) = (kafka(), Folder::new(), unique("unknown"));
    let (cassette, proxy) = (kafka.cassette_of(1, &numbered(1, 1)), kafka.proxy());
    // The test cluster creates no topics by itself, so look at what it is asked.
    proxy.rule(|request| {
        (request.key == ApiKey::Metadata && request.decode::<MetadataRequest>().allow_auto_topic_creation)
            .then_some(Fault::Cut)
    });
    for verb in ["record", "cat"] {
        proxy.ktape(format!("{verb} -t {topic}")).in_folder(folder.root()).fails(1, &[&topic]);
    }
    for verb in ["send", &format!("play {cassette}")] {
        proxy.ktape(format!("{verb} -t {topic}")).stdin("a\n").fails(1, &[&topic, "--create-topic"]);
    }
    assert!(proxy.seen(ApiKey::Metadata) >= 4 && proxy.faults() == 0 && !kafka.has_topic(&topic));
    assert_eq!(fs::read_dir(folder.root()).unwrap().count(), 0);
}

#[test]
fn what_is_no_cassette_is_named() {
    let folder = Folder::new();
    let file = folder.write("papers/letter.txt", "Dear reader");
    folder.write("broken/cassette.json", "[1,");
    for path in [folder.path("papers"), folder.path("missing"), folder.path("broken"), file] {
        for verb in ["info", "cat", "play -t t"] {
            ktape(format!("{verb} --cassette {path}")).fails(1, &[&path]);
        }
    }
}

#[test]
fn a_folder_of_other_files_is_not_recorded_into() {
    let (kafka, folder) = (kafka(), Folder::new());
    folder.write("letter.txt", "Dear reader");
    let line = format!("record -t {} --until now --cassette {}", kafka.awkward("manifest"), folder.root());
    kafka.ktape(line).fails(1, &[folder.root()]);
    assert_eq!(files_under(folder.root(), "").len(), 1);
}

#[test]
fn a_flipped_bit_is_named_and_never_played() {
    let kafka = kafka();
    for source in ["codec-none", "codec-gzip"].map(|case| kafka.awkward(case)) {
        let (cassette, records, target) = (kafka.record(&source), kafka.dump(&source), kafka.topic("target", 2, &[]));
        let pack = &cassette.packs()[0];
        let (name, whole) = (pack.file_name().unwrap().to_str().unwrap(), fs::read(pack).unwrap());
        for position in [15, 19, 23, 38, whole.len() / 2] {
            let mut damaged = whole.clone();
            damaged[position] ^= 4;
            fs::write(pack, damaged).unwrap();
            kafka.ktape(format!("play {cassette} -t {target} {EXACTLY}")).fails(1, &[&source, name, "checksum"]);
        }
        assert!(kafka.dump(&target).iter().all(|record| records.contains(record)));
    }
}

#[test]
fn a_missing_or_shortened_pack_is_an_error_not_a_shorter_cassette() {
    let cassette = kafka().record(&kafka().awkward("codec-lz4"));
    let pack = &cassette.packs()[0];
    let (name, whole) = (pack.file_name().unwrap().to_str().unwrap(), fs::read(pack).unwrap());
    fs::write(pack, &whole[..whole.len() / 2]).unwrap();
    ktape(format!("cat {cassette}")).fails(1, &[name]);
    fs::remove_file(pack).unwrap();
    ktape(format!("cat {cassette}")).fails(1, &[name]);
}

#[test]
fn a_batch_that_expands_past_the_limit_is_refused_by_name() {
    let (kafka, mut records, value) = (kafka(), RawRecords::default(), vec![0; 1 << 20]);
    let topic = kafka.topic("expanding", 1, &[]);
    (0..260).for_each(|_| records.push(0, &value, &[]));
    kafka.produce_raw(&topic, records.batch(4, &zstd::encode_all(&records.bytes[..], 1).unwrap()));
    kafka.ktape(format!("cat -t {topic}")).fails(1, &[&topic, "offset 0", "256 MiB"]);
}

#[test]
fn a_full_disk_stops_the_recording_and_the_next_run_finishes_it() {
    let (kafka, cassette) = (kafka(), Cassette::blank());
    let records: Vec<_> = (0..200).map(|seed| Record::new(noise(seed, 10_000))).collect();
    let line = format!("record -t {} --until now --cassette {cassette}", kafka.topic_with("large", 1, &records));
    kafka.ktape(&line).with_file_limit(1200).fails(1, &[&cassette.to_string(), "too large"]);
    let saved = cassette.records("");
    assert!(!saved.is_empty() && records.starts_with(&saved));
    kafka.ktape(&line).succeeds();
    assert_same(&cassette.records(""), &records);
}

#[test]
fn a_record_too_large_for_the_target_stops_the_run_by_name() {
    let kafka = kafka();
    let (source, target) = (kafka.awkward("large-record"), kafka.topic("target", 1, &[]));
    let line = format!("play {} -t {target} {EXACTLY}", kafka.record(&source));
    kafka.ktape(line).fails(1, &[&source, "offset 1", "max.message.bytes"]);
    assert!(kafka.dump(&source)[..1].starts_with(&kafka.dump(&target)), "nothing after it is sent");
    let input = [&b"small\n"[..], &vec![b'x'; 2_000_000], b"\nafter\n"].concat();
    kafka.ktape(format!("send -t {target}")).stdin(input).fails(1, &["line 2", "max.message.bytes"]);
}

#[test]
fn a_record_without_a_key_stops_a_play_into_a_compacted_topic_by_name() {
    let kafka = kafka();
    let records = [Record::new("a").keyed("k"), Record::new("b"), Record::new("c").keyed("k")];
    let (cassette, target) = (kafka.cassette_of(1, &records), kafka.topic("compacted", 1, &["cleanup.policy=compact"]));
    kafka.ktape(format!("play {cassette} -t {target} {EXACTLY}")).fails(1, &["offset 1", "key", "compacted"]);
    assert!(records[..1].starts_with(&kafka.dump(&target)));
}

#[test]
fn bad_values_are_usage_errors_that_quote_the_value() {
    let cases = [
        ("cat -t t --from", &["yesterday", "2026-13-01T00:00Z", "offset:-1", "offset:x", "-10", "1700000000"][..]),
        ("play c -t t --playback-rate", &["fast", "NaN", "1,5"]),
        ("play c -t t --records-per-second", &["0", "NaN"]),
        ("record -t t --duration", &["10", "soon", "1x", "99999999999999999999h"]),
        ("play c -t t --number-of-runs", &["1.5"]),
        ("play c --topic-map", &["no-equals-sign", "a=", "a=b/c"]),
        ("cat -t t --grep", &["(open"]),
        ("send -t t -H", &["no-equals-sign"]),
        ("send -t t --format chunks --chunk-bytes", &["0"]),
        ("cat -t", &["a/b", ".."]),
    ];
    for (line, values) in cases {
        values.iter().for_each(|value| _ = ktape(format!("{line} {value}")).fails(2, &[value]));
    }
}

#[test]
fn flags_that_contradict_each_other_are_usage_errors() {
    for line in [
        "play c -t t --playback-rate 2 --records-per-second 5",
        "play c -t t --number-of-runs 2 --duration 5s",
        "play c -t t --topic-map a=b",
        "play c -t t --partitions 3",
        "record -t t --cassette c --data-directory d",
        "send -t t --key k --key-separator :",
        "send -t t --cassette c",
        "cat -t t c",
        "record",
        "cat",
    ] {
        assert_eq!(ktape(line).fails(2, &["--"]).text(), "");
    }
}

#[test]
fn windows_that_make_no_sense_for_the_source_are_refused() {
    let kafka = kafka();
    let topic = kafka.awkward("null-vs-empty");
    let cassette = kafka.record(&topic);
    for source in [format!("-t {topic}"), cassette.to_string()] {
        let cat = |window| kafka.ktape(format!("cat {source} {window}"));
        cat("--from offset:1").fails(2, &["--partition"]);
        cat("--partition 3").fails(2, &["partition 3"]);
        cat("--from 2024-02-01T00:00Z --until 2024-01-01T00:00Z").fails(2, &["--from", "--until"]);
    }
    kafka.ktape(format!("play {cassette} --topic-map typo=x")).fails(2, &["typo"]);
}

#[test]
fn a_bad_json_line_is_named_by_its_number() {
    let (kafka, folder) = (kafka(), Folder::new());
    for (bad, cause) in [
        (r#"{"value":"cut"#, ""),
        (r#"{"vaule":"typo"}"#, "vaule"),
        (r#"{"key":"no value"}"#, "value"),
        (r#"{"value":{"base64":"!"}}"#, "base64"),
        (r#"{"value":"a","headers":["a"]}"#, "[name, value]"),
        (r#"{"value":"a","partition":-2}"#, ""),
    ] {
        let topic = kafka.topic("json", 1, &[]);
        let file = folder.write("in.jsonl", format!("{{\"value\":\"good\"}}\n\n{bad}\n{{\"value\":\"after\"}}\n"));
        kafka.ktape(format!("send -t {topic} {file}")).fails(1, &[&file, "line 3", cause]);
        assert_eq!(texts(&kafka.dump(&topic)), ["good"]);
    }
}

#[test]
fn an_endless_line_is_refused_at_the_limit() {
    ktape(format!("send --cassette {} /dev/zero", Cassette::blank())).fails(1, &["line 1", "256 MiB"]);
}

#[test]
fn every_verbs_help_has_an_example() {
    let help = ktape("--help").succeeds();
    let listed = help.lines().into_iter().skip_while(|line| *line != "Commands:").skip(1);
    let rows = listed.take_while(|line| !line.is_empty()).filter(|line| !line.starts_with("   "));
    let verbs: Vec<_> = rows.filter_map(|row| row.split_whitespace().next()).filter(|verb| *verb != "help").collect();
    assert!(verbs.contains(&"record"), "{}", help.text());
    for verb in verbs {
        assert!(ktape(format!("{verb} --help")).succeeds().text().contains("Example"), "{verb}");
    }
}
