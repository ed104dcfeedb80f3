//! A kcr user's cassettes and command lines.

use std::fs;

use serde_json::{Value, json};

use crate::support::*;

const WHOLE_SAMPLES: [(&str, usize); 8] = [
    ("orders", 4),
    ("header-timestamp", 2),
    ("empty", 3),
    ("lossy", 1),
    ("constructed/version-0.1", 2),
    ("constructed/java-fork", 2),
    ("constructed/crlf", 2),
    ("constructed/ds-store", 2),
];

/// The path of a sample's cassette.
pub fn sample(name: &str) -> String {
    let manifests = files_under(project_path(&format!("tests/samples/kcr/{name}")), ".manifest");
    manifests[0].parent().unwrap().to_str().unwrap().to_owned()
}

/// The records in a file beside a sample's cassette.
pub fn records_beside(name: &str, file: &str) -> Vec<Record> {
    let text = fs::read_to_string(project_path(&format!("tests/samples/kcr/{name}/{file}"))).unwrap();
    text.lines().map(|line| Record::from_dump(&serde_json::from_str(line).unwrap())).collect()
}

fn line(partition: i32, offset: i64, time_ms: i64, text: &str) -> String {
    let timestamp = EPOCH_MS + time_ms;
    format!(
        "{}\n",
        json!({"timestamp": timestamp, "partition": partition, "offset": offset, "value": hex::encode(text)})
    )
}

/// A version 2.0 cassette of the topic `t`, with these partition files.
fn kcr_cassette(files: &[String]) -> Folder {
    let folder = Folder::new();
    folder.write("t.manifest", format!("---\npartitions:{}\ntopic:t\nversion:2.0", files.len()));
    for (index, file) in files.iter().enumerate() {
        folder.write(&format!("t-{index}"), file);
    }
    folder
}

fn column(finished: &Finished, field: &str) -> Vec<Value> {
    finished.json_lines().iter().map(|line| line[field].clone()).collect()
}

#[test]
fn every_sample_plays_to_its_expected_records() {
    for (name, partitions) in WHOLE_SAMPLES {
        let (cassette, expected) = (sample(name), records_beside(name, "expected.jsonl"));
        for pace in ["--playback-rate -1.0", "--playback-rate=50"] {
            let topic = kafka().topic("kcr", partitions, &[]);
            kafka()
                .ktape(format!("play --cassette {cassette} --topic {topic} {pace} --timestamps original"))
                .succeeds();
            assert_same(&kafka().dump(&topic), &expected);
        }
    }
}

#[test]
fn a_cut_off_cassette_plays_its_whole_records_and_exits_3() {
    let (name, topic) = ("constructed/cut-off", kafka().topic("kcr", 2, &[]));
    let play = kafka().ktape(format!("play --cassette {} --topic {topic} --timestamps original", sample(name)));
    play.fails(3, &["weather-1, line 4", "ends in the middle of a record"]);
    assert_same(&kafka().dump(&topic), &records_beside(name, "expected.jsonl"));
}

#[test]
fn info_needs_no_broker_and_gives_an_empty_cassette_no_dates() {
    let info = |name| ktape(format!("play --cassette {} --topic none --info --json", sample(name))).succeeds().json();
    let (orders, empty) = (info("orders"), info("empty"));
    assert_eq!((&orders["records"], &orders["partitions"]), (&json!(120), &json!(4)));
    assert_eq!(orders["latest_ms"].as_i64().unwrap() - orders["earliest_ms"].as_i64().unwrap(), 2388);
    assert_eq!((&empty["records"], &empty["partitions"], &empty["earliest_ms"]), (&json!(0), &json!(3), &Value::Null));
}

#[test]
fn a_bad_line_is_named_and_the_rest_are_read() {
    let lines = [line(0, 5, 0, "a"), "\n{oops}\n".into(), line(0, 7, 1, "b").replace("62", "6g"), line(0, 8, 2, "c")];
    let cassette = kcr_cassette(&[lines.concat()]);
    let printed =
        ktape(format!("cat {}", cassette.root())).fails(3, &["t-0, line 3", "t-0, line 4: the value is not hex"]);
    assert_eq!(printed.lines(), ["a", "c"]);
    assert_eq!(ktape(format!("cat {} --from offset:8", cassette.root())).succeeds().lines(), ["c"]);

    let junk = kcr_cassette(&["not kcr's\n".into()]);
    ktape(format!("cat {}", junk.root())).fails(1, &["t-0, line 1", "expected a JSON object"]);
}

#[test]
fn lines_keep_their_numbers_and_offsets_across_blocks() {
    let long = "x".repeat(3 << 20);
    let text = |n| if n == 50 { long.clone() } else { format!("{n:3000}") };
    let mut lines: Vec<_> = (0..400).map(|n| line(0, 2 * n, n, &text(n))).collect();
    lines[300] = "{\n".into();
    let cassette = kcr_cassette(&[lines.concat()]);
    let printed = ktape(format!("cat {} --json", cassette.root())).fails(3, &["from offset 599", "t-0, line 301"]);
    let kept = || (0..400).filter(|n| *n != 300);
    assert_eq!(column(&printed, "offset"), Vec::from_iter(kept().map(|n| json!(2 * n))));
    assert!(column(&printed, "value") == Vec::from_iter(kept().map(|n| json!(text(n)))));
    let window = ktape(format!("cat {} --json --from offset:401 --until offset:405", cassette.root())).succeeds();
    assert_eq!(column(&window, "offset"), [402, 404]);
}

#[test]
fn offsets_that_repeat_or_go_back_cost_no_record() {
    let once: String = (0..100).map(|n| line(0, 900 - n % 50, n, &format!("{n:3000}"))).collect();
    let wide = line(1, 1, 0, "near") + &line(1, 1 << 40, 1, "far");
    let cassette = kcr_cassette(&[once.repeat(2), wide]);
    let printed = ktape(format!("cat {} --json", cassette.root())).succeeds().said(&["counted from 0 in t-0"]);
    assert_eq!(column(&printed, "offset"), Vec::from_iter((0..200_i64).chain([1, 1 << 40])));
    assert!(column(&printed, "value")[..200] == Vec::from_iter((0..200).map(|n| format!("{:3000}", n % 100))));
}

#[test]
fn a_line_goes_to_the_partition_that_it_names_at_its_own_time() {
    let first = [line(0, 0, 0, "a"), line(1, 9, 20, "y"), line(5, 0, 25, "five"), line(0, 1, 40, "b")].concat();
    let cassette = kcr_cassette(&[first, line(1, 0, 10, "x") + &line(1, 1, 30, "z")]);
    let topic = kafka().topic("kcr", 3, &[]);
    kafka().ktape(format!("play --cassette {} --topic {topic}", cassette.root())).succeeds();
    let played = kafka().dump(&topic);
    assert_eq!(texts(&played), ["a", "b", "x", "y", "z", "five"]);
    assert_eq!(Vec::from_iter(played.iter().map(|record| record.partition)), [0, 0, 1, 1, 1, 2]);
}

#[test]
fn a_missing_manifest_is_never_made_up_for_in_silence() {
    let folder = Folder::new();
    folder.write("t-0", line(0, 0, 0, "hi"));
    let cat = || ktape(format!("cat {}", folder.root()));
    assert_eq!(cat().succeeds().said(&["no manifest", "2.0"]).lines(), ["hi"]);

    folder.write("t-1", line(1, 0, 0, "hi").replace("6869", "plain"));
    assert!(cat().fails(1, &["t-1, line 1", "version:0.1", "t.manifest"]).stdout.is_empty());
    folder.write("t.manifest", "\u{feff}Version: 0.1\r\n");
    assert_eq!(cat().succeeds().lines(), ["6869", "plain"]);
}

#[test]
fn stray_and_missing_files_are_named_and_do_no_harm() {
    let cassette = kcr_cassette(&[line(0, 0, 0, "kept"), String::new()]);
    fs::remove_file(cassette.path("t-1")).unwrap();
    for stray in ["README", "notes-2024", "._t-0", "._t.manifest", "old/t-1"] {
        cassette.write(stray, "version:0.1\n");
    }
    let printed = ktape(format!("cat {}", cassette.root())).succeeds();
    assert_eq!(printed.said(&["README, notes-2024", "no file for partition 1"]).lines(), ["kept"]);
}

#[test]
fn one_timestamp_of_zero_delays_nothing() {
    let cassette = kcr_cassette(&[line(0, 0, -EPOCH_MS, "stray") + &line(0, 1, 0, "next")]);
    let topic = kafka().topic("kcr", 1, &[]);
    kafka().ktape(format!("play --cassette {} --topic {topic}", cassette.root())).succeeds();
    assert_eq!(texts(&kafka().dump(&topic)), ["stray", "next"]);
}

#[test]
fn both_spellings_count_plays_and_a_negative_count_plays_nothing() {
    let (cassette, topic) = (sample("lossy"), kafka().topic("kcr", 1, &[]));
    let play =
        |flags| kafka().ktape(format!("play --cassette={cassette} --topic={topic} --playback-rate -1.0 {flags}"));
    for (flags, total) in [("--number-of-plays 2", 12), ("--number-of-runs=3", 30), ("--number-of-plays -1", 30)] {
        play(flags).succeeds();
        assert_eq!(kafka().written(&topic), total, "{flags}");
    }
    play("--number-of-plays 1 --duration 0h0m1s").fails(2, &["--duration"]);
    assert_eq!(kafka().written(&topic), 30);
}

#[test]
fn a_duration_loops_and_pause_stays_until_ctrl_c() {
    let (cassette, topic) = (sample("lossy"), kafka().topic("kcr", 1, &[]));
    let line = format!("play --cassette {cassette} --topic {topic} --duration 0h0.02m0s --pause");
    let mut playing = kafka().ktape(line).spawn();
    playing.wait_for_stderr("press Ctrl-C");
    assert!(!playing.has_ended());
    playing.stop(Signal::INT).exited(0).said(&["played"]);
    assert!(kafka().written(&topic) > 6);
}

#[test]
fn the_protocol_in_kcrs_readme_gets_the_two_real_ones() {
    let line =
        "--security-protocol SASL_PLAIN --sasl-mechanism PLAIN --sasl-username u --sasl-password p record --topic t";
    ktape(line).in_folder(Folder::new().root()).fails(2, &["SASL_PLAINTEXT", "SASL_SSL"]);
}

#[test]
fn recording_keeps_what_kcr_mangles_and_sums_up_at_sigterm() {
    let (folder, topic) = (Folder::new(), kafka().topic("kcr", 70, &[]));
    let mut records = records_beside("lossy", "source.jsonl");
    records.push(Record::new("past the 64th partition").in_partition(69).with_header("event-time", "not a time"));
    let flags = format!("--data-directory {} --timestamp-header-name event-time", folder.path("new/kcr"));
    let mut recording = kafka().ktape(format!("record --topic {topic} {flags} --max-records 9")).spawn();
    recording.wait_for_stderr("listening");
    kafka().produce(&topic, &records);
    let cassette = recording.wait().exited(0).text().trim().to_owned();

    let copy = kafka().topic("copy", 70, &[]);
    kafka()
        .ktape(format!("play --cassette {cassette} --topic {copy} --playback-rate 0 --timestamps original"))
        .succeeds();
    assert_same(&kafka().dump(&copy), &records);

    let mut idle = kafka().ktape(format!("record --topic {topic} {flags}")).spawn();
    idle.wait_for_stderr("listening");
    idle.stop(Signal::TERM).exited(0).said(&["recorded 0 records"]);
}

#[test]
fn completions_know_kcrs_flags() {
    for shell in ["bash", "zsh", "fish"] {
        assert!(ktape(format!("completions {shell}")).succeeds().text().contains("number-of-plays"), "{shell}");
    }
}
