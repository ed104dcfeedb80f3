//! Sound in topics, with Apache's Java client on the other side.

use std::fs;

use super::{connector_records, joined, noise, sample};
use crate::support::{Finished, Folder, Record, kafka, ktape, now_ms};

fn export(topic: &str, flags: &str) -> (Finished, Option<Vec<u8>>) {
    let folder = Folder::new();
    let run = kafka().ktape(format!("audio export out.raw --topic {topic} {flags}")).in_folder(folder.root()).run();
    (run, fs::read(folder.path("out.raw")).ok())
}

#[track_caller]
fn exported(topic: &str, flags: &str) -> Vec<u8> {
    let (run, pcm) = export(topic, flags);
    run.exited(0);
    pcm.unwrap()
}

fn import(topic: &str, sound: &[u8], flags: &str) {
    kafka().ktape(format!("audio import - --encoding s16le --topic {topic} {flags}")).stdin(sound).succeeds();
}

fn labelled(value: &[u8], format: &str, position: u64) -> Record {
    Record::new(value).with_header("audio.format", format).with_header("audio.position", position.to_string())
}

#[test]
fn records_are_plain_pcm_with_format_and_position_in_headers() {
    let (topic, sound) = (kafka().topic("sound", 3, &[]), noise(1, 700));
    import(&topic, &sound, "--sample-rate 8000 --chunk 20ms");
    let expected = [(0, 320), (320, 640), (640, 700)]
        .map(|(from, to)| labelled(&sound[from..to], "s16le/8000/1", from as u64 / 2));
    assert_eq!(
        kafka().dump(&topic).into_iter().map(|record| record.at(0)).collect::<Vec<_>>(),
        expected.map(|record| record.at(0))
    );
}

#[test]
fn real_time_import_sends_no_record_before_its_sound_has_passed() {
    let (topic, start_ms) = (kafka().topic("caller", 1, &[]), now_ms());
    import(&topic, &noise(2, 16_000), "--sample-rate 8000 --chunk 200ms --real-time");
    let sent_ms: Vec<_> = kafka().dump(&topic).iter().map(|record| record.timestamp - start_ms).collect();
    assert_eq!(sent_ms.len(), 5);
    assert!(sent_ms.iter().zip(1..).all(|(sent_ms, number)| *sent_ms >= number * 200), "{sent_ms:?}");
}

#[test]
fn the_real_connectors_records_decode() {
    for name in ["bytes", "json-schema", "json-schemaless", "stereo-big-endian"] {
        let topic = kafka().topic_with(name, 1, &connector_records(name));
        let flags = if name == "stereo-big-endian" { "--sample-rate 48000 --channels 2 --encoding s16be" } else { "" };
        assert_eq!(exported(&topic, flags), sample(&format!("connect/{name}.raw")), "{name}");
    }
}

#[test]
fn several_keys_are_listed_and_one_can_be_chosen() {
    let topic = kafka().topic("calls", 4, &[]);
    let calls = [("41", noise(3, 4000)), ("42", noise(4, 4000)), ("43", noise(5, 4000))];
    calls.iter().for_each(|(key, sound)| import(&topic, sound, &format!("--key {key}")));

    let (run, file) = export(&topic, "");
    run.exited(2).said(&["\"41\"", "\"42\"", "\"43\"", "--key"]);
    assert_eq!(file, None);
    assert_eq!(exported(&topic, "--key 42"), calls[1].1);
    export(&topic, "--key 44").0.exited(1).said(&["no sound", "\"44\""]);

    kafka().produce(&topic, &[Record::new([7, 7]).keyed("42").in_partition(Record::BY_KEY)]);
    assert_eq!(exported(&topic, "--key 42"), [&calls[1].1[..], &[7, 7]].concat(), "Java picks the same partition");
}

#[test]
fn a_limit_on_records_counts_only_those_of_the_chosen_stream() {
    let record = |key: &str, sample: u8| Record::new([sample, 0]).keyed(key);
    let cassette =
        kafka().cassette_of(1, &[record("a", 1), record("b", 2), record("a", 3), record("b", 4), record("b", 5)]);
    let folder = Folder::new();
    ktape(format!("audio export {} --cassette {cassette} --key b --max-records 2", folder.path("out.raw"))).succeeds();
    assert_eq!(std::fs::read(folder.path("out.raw")).unwrap(), [2, 0, 4, 0]);
}

#[test]
fn partitions_are_not_shuffled_together() {
    let topic = kafka().topic_with("two", 2, &[Record::new([1, 1]), Record::new([2, 2]).in_partition(1)]);
    export(&topic, "").0.exited(2).said(&[&format!("{topic}/0"), &format!("{topic}/1"), "--partition"]);
    assert_eq!(exported(&topic, "--partition 1"), [2, 2]);
}

#[test]
fn flags_that_contradict_the_headers_are_refused() {
    let topic = kafka().topic_with("stated", 1, &[labelled(&[1, 2, 3, 4], "s16le/48000/2", 0)]);
    export(&topic, "--channels 1").0.exited(2).said(&["offset 0", "48000 Hz stereo s16le", "48000 Hz mono s16le"]);
    assert_eq!(exported(&topic, "--channels 2"), [1, 2, 3, 4]);
}

#[test]
fn a_change_of_format_is_named_with_the_window_that_avoids_it() {
    let topic =
        kafka().topic_with("two-songs", 1, &[labelled(&[1, 2], "s16le/8000/1", 0), labelled(&[3], "u8/8000/1", 0)]);
    export(&topic, "").0.exited(1).said(&["8000 Hz mono u8", "--until offset:1"]);
    assert_eq!(exported(&topic, "--until offset:1"), [1, 2]);
    assert_eq!(exported(&topic, "--from offset:1"), [3]);
}

#[test]
fn missing_sound_is_reported_and_the_rest_is_kept() {
    let topic =
        kafka().topic_with("gap", 1, &[labelled(&[1, 2], "s16le/8000/1", 0), labelled(&[3, 4], "s16le/8000/1", 4001)]);
    let (run, file) = export(&topic, "");
    run.exited(3).said(&["0.500 s", "lost"]);
    assert_eq!(file.unwrap(), [1, 2, 3, 4]);
}

#[test]
fn records_that_are_plainly_not_samples_are_refused() {
    let orders = kafka().topic_with("orders", 1, &[Record::new(r#"{"order":7,"total":12.5}"#)]);
    export(&orders, "").0.exited(1).said(&["offset 0", "holds no sound"]);
    let old = kafka().topic_with("version-0", 1, &[Record::new(&sample("audio/sine.flac")[..1024])]);
    export(&old, "").0.exited(1).said(&["hold an audio file", "audio import"]);
}

#[test]
fn a_file_comes_back_identical_from_send_and_cat() {
    let (topic, content) = (kafka().topic("binary", 1, &[]), noise(6, 10_001));
    kafka().ktape(format!("send --topic {topic} --format chunks")).stdin(content.clone()).succeeds();
    assert_eq!(joined(&kafka().dump(&topic)), content);
    assert_eq!(kafka().ktape(format!("cat --topic {topic} --format raw")).succeeds().stdout, content);
}

#[test]
fn a_topic_of_sound_can_be_recorded_and_exported_with_no_broker() {
    let (topic, sound, folder) = (kafka().topic("voice", 1, &[]), noise(7, 30_000), Folder::new());
    import(&topic, &sound, "");
    kafka()
        .ktape(format!("record --topic {topic} --until now --cassette cassette"))
        .in_folder(folder.root())
        .succeeds();
    ktape("audio export out.raw --cassette cassette").in_folder(folder.root()).succeeds();
    assert_eq!(fs::read(folder.path("out.raw")).unwrap(), sound);
}

#[test]
fn a_compacted_topic_is_refused_and_one_that_stamps_records_is_not() {
    let compacted = kafka().topic("compacted", 1, &["cleanup.policy=compact"]);
    let import_to = |topic| kafka().ktape(format!("audio import - --encoding u8 --key 1 -t {topic}")).stdin([1, 2]);
    import_to(&compacted).fails(1, &["compacted", "cleanup.policy=delete"]);
    let stamping = kafka().topic("stamping", 1, &["message.timestamp.type=LogAppendTime"]);
    import_to(&stamping).succeeds();
    assert_eq!(joined(&kafka().dump(&stamping)), [1, 2]);
}

#[test]
fn the_demo_leaves_a_tune_in_a_wav_file() {
    let folder = Folder::new();
    let demo = ktape("demo --json").env("TMPDIR", folder.root()).succeeds().json();
    let import = format!("audio import {} --cassette cassette --json", demo["tune"].as_str().unwrap());
    let seconds = ktape(import).in_folder(folder.root()).succeeds().json()["sound_seconds"].as_f64().unwrap();
    assert!((seconds - 4.8).abs() < 0.01, "{seconds}");
}
