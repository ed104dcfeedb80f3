//! `ktape record`.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::support::*;

#[test]
fn by_default_it_records_from_the_end_until_a_signal() {
    let (kafka, records) = (kafka(), numbered(60, 3));
    for signal in [Signal::INT, Signal::TERM] {
        let (topic, cassette) = (kafka.topic_with("live", 3, &records[..30]), Cassette::blank());
        let mut recorder = kafka.ktape(format!("record --topic {topic} --cassette {cassette}")).spawn();
        recorder.wait_for_stderr("listening");
        kafka.produce(&topic, &records[30..]);
        recorder.wait_until("the records are on disk", |_| cassette.records("").len() == 30);
        assert_eq!(recorder.stop(signal).exited(0).lines(), [cassette.to_string()]);
        assert_same(&cassette.records(""), &records[30..]);
    }
}

#[test]
fn the_default_cassette_is_named_after_the_topic_and_the_time() {
    let (kafka, folder) = (kafka(), Folder::new());
    let topic = kafka.topic_with("named", 1, &numbered(3, 1));
    for (flags, parent) in [("", "cassettes"), ("--data-directory a/b", "a/b")] {
        let run = kafka.ktape(format!("record -t {topic} --until now {flags}")).in_folder(folder.root()).succeeds();
        let pattern = regex::Regex::new(&format!(r"^{parent}/{topic}-\d{{8}}-\d{{6}}\n$")).unwrap();
        assert!(pattern.is_match(run.text()), "{}", run.text());
        assert!(fs::exists(folder.path(&format!("{}/cassette.json", run.lines()[0]))).unwrap());
    }
}

#[test]
fn recordings_that_start_in_the_same_second_get_their_own_cassettes() {
    let (kafka, folder) = (kafka(), Folder::new());
    let topic = kafka.topic_with("twins", 1, &numbered(10, 1));
    let start = |count| kafka.ktape(format!("record -t {topic} --until offset:{count}")).in_folder(folder.root());
    for (count, recorder) in [3, 5, 7].map(|count| (count, start(count).spawn())) {
        let path = folder.path(recorder.wait().exited(0).lines()[0]);
        assert_eq!(ktape(format!("cat {path}")).succeeds().lines().len(), count);
    }
}

#[test]
fn a_duration_ends_the_recording_after_that_much_wall_time() {
    let (kafka, cassette) = (kafka(), Cassette::blank());
    let (topic, start) = (kafka.topic("idle", 2, &[]), now_ms());
    kafka.ktape(format!("record -t {topic} --duration 0h0m1.2s --cassette {cassette}")).succeeds();
    assert!(now_ms() - start >= 1200);
    assert_eq!(cassette.records(""), []);
}

#[test]
fn several_topics_share_a_cassette() {
    let (kafka, cassette, records) = (kafka(), Cassette::blank(), numbered(30, 2));
    let (first, second) = (kafka.topic_with("first", 2, &records[..10]), kafka.topic_with("second", 3, &records[10..]));
    let line = format!("record -t {first} -t {second} -t {first} --until now --cassette {cassette} --json");
    assert_eq!(kafka.ktape(line).succeeds().json()["records"], 30);
    assert_same(&cassette.records(&format!("--include {first}")), &records[..10]);
    assert_same(&cassette.records(&format!("--exclude {first}")), &records[10..]);
}

#[test]
fn what_lies_behind_an_open_transaction_is_left_for_the_next_run() {
    let (kafka, cassette, records) = (kafka(), Cassette::blank(), numbered(30, 1));
    let topic = kafka.topic_with("open", 1, &records[..10]);
    let mut writer = kafka.writer(&topic, &[&format!("transactional.id={topic}"), "transaction.timeout.ms=600000"]);
    writer.batch(&records[10..20]);
    kafka.produce(&topic, &records[20..]);
    let line = format!("record -t {topic} --until now --cassette {cassette}");
    kafka.ktape(&line).succeeds().said(&["transaction"]);
    assert_same(&cassette.records(""), &records[..10]);
    writer.commit();
    kafka.ktape(&line).succeeds();
    assert_same(&cassette.records(""), &records);
}

#[test]
fn an_idle_partition_remembers_where_it_started_across_a_crash() {
    let (kafka, cassette, records) = (kafka(), Cassette::blank(), numbered(20, 2));
    let topic = kafka.topic_with("idle", 2, &records[..10]);
    let mut recorder = kafka.ktape(format!("record -t {topic} --cassette {cassette}")).spawn();
    recorder.wait_for_stderr("listening");
    recorder.stop(Signal::KILL);
    kafka.produce(&topic, &records[10..]);
    kafka.ktape(format!("record -t {topic} --until now --cassette {cassette}")).succeeds();
    assert_same(&cassette.records(""), &records[10..]);
}

#[test]
fn a_killed_recorder_leaves_a_cassette_that_plays_and_says_it_was_not_closed() {
    let (kafka, cassette, records) = (kafka(), Cassette::blank(), numbered(300, 3));
    let topic = kafka.topic_with("killed", 3, &records);
    let mut recorder = kafka.ktape(format!("record -t {topic} --from beginning --cassette {cassette}")).spawn();
    recorder.wait_for_stderr("listening");
    recorder.wait_until("the records are on disk", |_| cassette.records("").len() == 300);
    recorder.stop(Signal::KILL);
    assert_eq!(ktape(format!("info {cassette} --json")).succeeds().json()["closed"], false);
    ktape(format!("cat {cassette}")).succeeds().said(&["not closed"]);
    assert_same(&kafka.played(&cassette, 3, EXACTLY), &records);
}

#[test]
fn an_interrupted_bounded_recording_exits_130_and_can_be_finished() {
    let (kafka, cassette) = (kafka(), Cassette::blank());
    let (topic, proxy) = (kafka.awkward("codec-lz4"), kafka.proxy());
    proxy.once(ApiKey::Fetch, 2, Fault::Stall);
    let line = format!("record -t {topic} --until now --cassette {cassette} -X fetch.max.bytes=1");
    let mut recorder = proxy.ktape(&line).spawn();
    recorder.wait_until("the stall", |_| proxy.faults() == 1);
    recorder.stop(Signal::INT).exited(130);
    assert!(cassette.records("").len() < 1500);
    kafka.ktape(&line).succeeds();
    assert_same(&cassette.records(""), &kafka.dump(&topic));
}

#[test]
fn files_are_for_their_owner_only() {
    let (kafka, cassette) = (kafka(), Cassette::blank());
    let line = format!("record -t {} --until now --cassette {cassette}", kafka.awkward("mixed-codecs"));
    kafka.ktape(line).in_shell("umask 0; \"$@\"").succeeds();
    let files = files_under(cassette.to_string(), "");
    assert!(files.len() >= 4);
    for path in files.iter().flat_map(|file| file.ancestors()).filter(|path| path.starts_with(cassette.to_string())) {
        assert_eq!(fs::metadata(path).unwrap().permissions().mode() & 0o077, 0, "{}", path.display());
    }
}

#[test]
fn compressed_batches_are_stored_as_the_broker_holds_them() {
    let kafka = kafka();
    let topic = kafka.topic("whole", 1, &[]);
    let records = numbered(6000, 1);
    kafka.writer(&topic, &["compression.type=lz4"]).batch(&records[..3000]).batch(&records[3000..]);
    let at_the_broker = format!("{}/1/data/{topic}-0/{:020}.log", variable("KAFKA_DIR"), 0);
    let cassette = kafka.record(&topic);
    assert!(fs::read(&cassette.packs()[0]).unwrap()[8..].starts_with(&fs::read(at_the_broker).unwrap()));
}

#[test]
fn many_partitions_need_few_open_files() {
    let (kafka, cassette) = (kafka(), Cassette::blank());
    let (topic, few_files) = (kafka.awkward("many-partitions"), "ulimit -n 150; \"$@\"");
    kafka.ktape(format!("record -t {topic} --until now --cassette {cassette}")).in_shell(few_files).succeeds();
    let printed = ktape(format!("cat {cassette} --format json")).in_shell(few_files).succeeds();
    assert_same(&printed.records(), &kafka.dump(&topic));
}
