//! `ktape connect`: kafka-connect-sound's own files, against real Kafka and PulseAudio.

use crate::audio::virtual_devices::VirtualDevices;
use crate::audio::{assert_only, connector_records, has_run, joined, noise, sample, sample_path};
use crate::support::{Folder, Ktape, Record, Running, Signal, kafka, nowhere, project_path, unique, wait_until};

const JSON_CONVERTER: &str = "org.apache.kafka.connect.json.JsonConverter";

fn text_of(path: &str) -> String {
    std::fs::read_to_string(path).unwrap()
}

/// A sample file with more lines, which beat its own.
fn sample_with(name: &str, lines: &str) -> String {
    format!("{}\n{lines}", text_of(&sample_path(&format!("connect/{name}.properties"))))
}

fn worker(lines: &str) -> String {
    sample_with("worker", &format!("bootstrap.servers={}\n{lines}", kafka().bootstrap))
}

fn connect(folder: &Folder, worker: &str, connectors: &[&str]) -> Ktape {
    let files = connectors.iter().enumerate().map(|(number, text)| folder.write(&format!("connector-{number}"), text));
    Ktape::without_broker_flag(format!("connect {}", folder.write("worker", worker))).args(files)
}

fn start(devices: &VirtualDevices, worker: &str, connectors: &[&str], phrase: &str) -> Running {
    let folder = Folder::new();
    let mut running = devices.wire(connect(&folder, worker, connectors)).spawn();
    running.wait_for_stderr(phrase);
    running
}

#[test]
fn a_source_writes_what_the_real_connector_writes() {
    let devices = VirtualDevices::new();
    let runs = [
        ("microphone", "bytes"),
        ("microphone-json", "json-schema"),
        ("microphone-json-schemaless", "json-schemaless"),
        ("microphone-stereo", "stereo-big-endian"),
    ];
    for (file, records) in runs {
        let topic = kafka().topic(file, 2, &[]);
        let source = start(&devices, &worker(""), &[&sample_with(file, &format!("topic={topic}"))], "recording");
        kafka().wait_for_records(&topic, 2);
        source.stop(Signal::TERM);

        let (ours, real) = (kafka().dump(&topic).remove(0), connector_records(records).remove(0));
        assert_eq!((ours.partition, &ours.key), (real.partition, &real.key));
        let [ours, real] = [ours, real].map(|record| record.value.unwrap());
        assert_eq!(ours.len(), real.len(), "{file}");
        if records.starts_with("json") {
            let payload = real.len() - 1368 - if records == "json-schema" { 2 } else { 1 };
            assert_eq!((&ours[..payload], &ours[payload + 1366..]), (&real[..payload], &real[payload + 1366..]));
        }
    }
}

#[test]
fn a_source_honours_partition_signed_and_endian() {
    let (devices, topic, sound) = (VirtualDevices::new(), kafka().topic("honoured", 3, &[]), noise(1, 20_000));
    let lines = format!("topic={topic}\npartition=2\nsigned=false\nendian=BIG\nbuffer.size=8821\ntasks.max=4");
    let source = start(&devices, &worker(""), &[&sample_with("microphone", &lines)], "recording");
    devices.speak(&sound);
    let signed = |records: &[Record]| -> Vec<u8> {
        joined(records).as_chunks().0.iter().flat_map(|[high, low]| [*low, high ^ 0x80]).collect()
    };
    wait_until("the sound's end", || has_run(&signed(&kafka().dump(&topic)), &sound[19_900..]));
    source.stop(Signal::INT).exited(0);

    let records = kafka().dump(&topic);
    assert!(records.iter().all(|record| record.partition == 2));
    assert_eq!(records[0].value.as_ref().unwrap().len(), 8820, "whole frames");
    assert_only(&signed(&records), &sound);
}

#[test]
fn a_sink_plays_the_real_connectors_records_and_commits_nothing() {
    let devices = VirtualDevices::new();
    let json = format!("value.converter={JSON_CONVERTER}");
    let schemaless = "value.converter=JsonConverter\nvalue.converter.schemas.enable=false";
    for (name, lines) in [("bytes", ""), ("json-schema", &json), ("json-schemaless", schemaless)] {
        let mut records = connector_records(name);
        records.insert(1, Record { value: None, ..Record::new("") });
        records[2].key = Some("not JSON".into());
        let (topic, ear) = (kafka().topic_with(name, 1, &records), devices.listen());
        let connector = sample_with("speakers", &format!("name={topic}\ntopics={topic}\n{lines}"));
        let sink = start(&devices, &worker(""), &[&connector], "playing");
        ear.wait_for(&sample(&format!("connect/{name}.raw")));
        sink.stop(Signal::INT).exited(0);
        assert!(kafka().committed(&format!("connect-{topic}"), &topic).is_empty());
    }
}

#[test]
fn either_file_can_start_a_sink_at_the_end_and_the_connectors_wins() {
    let (latest, devices, old, new) =
        ("consumer.auto.offset.reset=latest", VirtualDevices::new(), noise(2, 2000), noise(3, 2000));
    let own = |value| format!("consumer.override.auto.offset.reset={value}");
    for (in_worker, in_connector, plays_old) in
        [(latest, String::new(), false), ("", own("latest"), false), (latest, own("earliest"), true)]
    {
        let (topic, ear) = (kafka().topic_with("reset", 1, &[Record::new(old.clone())]), devices.listen());
        let connector = sample_with("speakers", &format!("topics={topic}\n{in_connector}"));
        let _sink = start(&devices, &worker(in_worker), &[&connector], "playing");
        kafka().produce(&topic, &[Record::new(new.clone())]);
        ear.wait_for(&new);
        assert_eq!(has_run(&ear.heard(), &old), plays_old);
    }
}

#[test]
fn a_sink_in_json_plays_a_list_or_a_pattern_of_topics() {
    let (devices, label, sounds) = (VirtualDevices::new(), unique("band"), [noise(4, 2000), noise(5, 2000)]);
    let [first, second] = sounds.clone().map(|sound| kafka().topic_with(&label, 1, &[Record::new(sound)]));
    for topics in [format!(r#""topics": "{first}, {second}""#), format!(r#""topics.regex": "{label}-.*""#)] {
        let config = format!(r#""connector.class": "SpeakersSinkConnector", "sample.rate": 44100.0, {topics}"#);
        let ear = devices.listen();
        let _sink = start(
            &devices,
            &worker(""),
            &[&format!("\u{feff}{{\"name\": \"band\",\r\n\"config\": {{{config}}}}}")],
            "playing",
        );
        sounds.iter().for_each(|sound| ear.wait_for(sound));
    }
}

#[test]
fn a_connectors_connection_settings_beat_the_workers() {
    let (devices, topic) = (VirtualDevices::new(), kafka().topic("elsewhere", 1, &[]));
    let lines = format!("topic={topic}\nproducer.override.bootstrap.servers={}", kafka().bootstrap);
    let worker = worker(&format!("bootstrap.servers={}", nowhere()));
    let _source = start(&devices, &worker, &[&sample_with("microphone", &lines)], "recording");
    kafka().wait_for_records(&topic, 1);
}

#[test]
fn both_quickstarts_work_with_the_example_files() {
    let (devices, sound, suffix) = (VirtualDevices::new(), noise(6, 20_000), unique("quickstart"));
    let example = |name: &str| {
        let text = text_of(&project_path(&format!("examples/connect/{name}.properties")));
        let text =
            text.replace("=voice-wav", &format!("=voice-{suffix}")).replace("=queen", &format!("=queen-{suffix}"));
        text.replace("localhost:9092", &kafka().bootstrap) + "\nbuffer.size=8820"
    };
    let worker = example("connect-standalone");

    let source = start(&devices, &worker, &[&example("kafka-connect-microphone")], "recording");
    devices.speak(&[&sound[..], &[0; 44_100]].concat());
    source.stop(Signal::INT).exited(0);
    let ear = devices.listen();
    let sink = start(&devices, &worker, &[&example("kafka-connect-speakers")], "playing");
    ear.wait_for(&sound);
    drop((sink, ear));

    let (devices, song) = (VirtualDevices::with("s16le", 44_100, 2), noise(7, 40_000));
    kafka().ktape(format!("send --topic queen-{suffix} --create-topic --format chunks")).stdin(song.clone()).succeeds();
    let ear = devices.listen();
    let _sink = start(&devices, &worker, &[&example("kafka-connect-speakers-music")], "playing");
    ear.wait_for(&song);
}

#[test]
fn one_command_runs_several_connectors_and_one_failure_ends_them_all() {
    let (devices, topic, sound) = (VirtualDevices::new(), unique("loop"), noise(8, 20_000));
    let source =
        sample_with("microphone", &format!("topic={topic}\nbuffer.size=8820\ntopic.creation.default.partitions=1"));
    let ear = devices.listen();
    let both =
        start(&devices, &worker(""), &[&sample_with("speakers", &format!("topics={topic}")), &source], "playing");
    devices.speak(&sound);
    ear.wait_for(&sound[19_900..]);
    devices.unload("module-remap-source");
    both.wait().exited(1).said(&["desk-mic", "was lost"]);
}

#[test]
fn what_cannot_be_honoured_is_refused_by_name() {
    let refusals = [
        ("microphone", "connector.class=FileStreamSource"),
        ("microphone", "value.converter=io.confluent.connect.avro.AvroConverter"),
        ("microphone", "key.converter=io.confluent.connect.avro.AvroConverter"),
        ("microphone", "transforms=mask"),
        ("microphone", "endian=bigg"),
        ("microphone", "signed=yes"),
        ("microphone", "sample.size=12"),
        ("microphone", "sample.rate=44100.5"),
        ("microphone", "channels.count=0"),
        ("microphone", "buffer.size=0"),
        ("microphone", "partition=-1"),
        ("speakers", "encoding=mp3"),
        ("speakers", "topics.regex=desk-.*"),
        ("speakers", "consumer.override.auto.offset.reset=none"),
    ];
    let (folder, devices) = (Folder::new(), VirtualDevices::new());
    let run = |connector: &str| devices.wire(connect(&folder, &worker(""), &[connector]));
    for (file, line) in refusals {
        run(&sample_with(file, line)).fails(2, &["connector-0 line", line]);
    }
    run(&sample_with("microphone", "topic=")).fails(2, &["topic is missing"]);
    run("{\"name\": \"cut\",\n").fails(2, &["connector-0", "line 2"]);
}

#[test]
fn a_sink_waits_for_its_topic_and_a_source_does_not_create_one_unasked() {
    let (devices, topic, sound) = (VirtualDevices::new(), unique("late"), noise(9, 2000));
    let source = sample_with("microphone", &format!("topic={topic}"));
    devices.wire(connect(&Folder::new(), &worker(""), &[&source])).fails(1, &["no topic", "topic.creation.default"]);

    let (ear, lines) = (devices.listen(), format!("topics={topic}\nconsumer.override.auto.offset.reset=latest"));
    let sink = start(&devices, &worker(""), &[&sample_with("speakers", &lines)], "playing");
    kafka().ktape(format!("send --topic {topic} --create-topic --format chunks")).stdin(sound.clone()).succeeds();
    ear.wait_for(&sound);
    sink.stop(Signal::INT).exited(0).said(&["waiting for it"]);
}
