//! Whatever a topic holds, a recording played back equals it.

use std::io::Write;
use std::process::Command;

use crate::support::*;

/// Checks the three ways through a batch: passed on whole, rebuilt record by record for pacing, and decoded.
#[track_caller]
fn assert_survives(topic: &str) {
    eprintln!("{topic}");
    let kafka = kafka();
    let (source, partitions, cassette) = (kafka.dump(topic), kafka.partitions(topic).len(), kafka.record(topic));
    assert_same(&kafka.played(&cassette, partitions, EXACTLY), &source);
    let paced = kafka.played(&cassette, partitions, "--playback-rate 200 --max-gap 50ms");
    assert_same(&without_timestamps(&paced), &without_timestamps(&source));
    assert_same(&cassette.records(""), &source);
}

#[test]
fn every_awkward_topic_survives() {
    let topics = kafka().all_awkward();
    assert_eq!(topics.len(), 21);
    topics.iter().for_each(|topic| assert_survives(topic));
}

#[test]
fn kafkas_dump_log_reads_every_exported_segment() {
    let (kafka, cassette) = (kafka(), Cassette::blank());
    let topics = kafka.all_awkward();
    kafka.ktape(format!("record -t {} --until now --cassette {cassette}", topics.join(" -t "))).succeeds();
    let output = Folder::new();
    ktape(format!("export {cassette} --format segments --output {}", output.root())).succeeds();
    let segments: Vec<_> = files_under(output.root(), ".log").iter().map(|path| path.display().to_string()).collect();
    let mut dump_log = Command::new(project_path("tools/kafka"));
    dump_log.args(["tool", "dump-log", "--deep-iteration", "--files", &segments.join(",")]);
    let report = String::from_utf8(output_of(&mut dump_log)).unwrap();
    assert!(!report.contains("isvalid: false") && !report.contains("invalid bytes"));
    assert!(!report.contains("isControl: true"), "markers are left out");
    let committed: usize = topics.iter().map(|topic| kafka.dump(topic).len()).sum();
    assert_eq!(report.lines().filter(|line| line.starts_with("| ")).count(), committed);
}

#[test]
fn source_offsets_are_kept() {
    let kafka = kafka();
    for topic in ["groups", "compacted", "trimmed"].map(|case| kafka.awkward(case)) {
        let lines = ktape(format!("cat {} --format json", kafka.record(&topic))).succeeds().json_lines();
        let mut found: Vec<_> =
            lines.iter().map(|line| (line["partition"].as_i64(), line["offset"].as_i64())).collect();
        found.sort();
        let place = |(offset, record): (i64, Record)| (Some(record.partition.into()), Some(offset));
        assert_eq!(found, kafka.dump_with_offsets(&topic).into_iter().map(place).collect::<Vec<_>>());
    }
}

fn wordy_records() -> RawRecords {
    let mut records = RawRecords::default();
    (0..3000).for_each(|n| records.push(n / 100, format!("record {n} has some words to compress").as_bytes(), &[]));
    records
}

#[test]
fn other_clients_framings_of_each_codec_survive() {
    let (kafka, records) = (kafka(), wordy_records());
    let topic = kafka.topic("framings", 1, &[]);
    let (plain, (front, back)) = (&records.bytes[..], records.bytes.split_at(50_001));
    let gzip = |part: &[u8]| {
        let mut encoder = flate2::GzBuilder::new().filename("part").write(Vec::new(), flate2::Compression::fast());
        encoder.write_all(part).unwrap();
        encoder.finish().unwrap()
    };
    let frame = lz4_flex::frame::FrameInfo::new().content_size(Some(plain.len() as u64));
    let frame = frame.block_checksums(true).content_checksum(true);
    let mut lz4 = lz4_flex::frame::FrameEncoder::with_frame_info(frame, Vec::new());
    lz4.write_all(plain).unwrap();
    let payloads = [
        (1, gzip(plain)),
        (2, snap::raw::Encoder::new().compress_vec(plain).unwrap()),
        (3, lz4.finish().unwrap()),
        (4, zstd::bulk::compress(plain, 1).unwrap()),
        (4, [zstd::encode_all(front, 1).unwrap(), zstd::bulk::compress(back, 1).unwrap()].concat()),
    ];
    payloads.iter().for_each(|(codec, payload)| kafka.produce_raw(&topic, records.batch(*codec, payload)));
    assert_eq!(kafka.written(&topic), 15_000);
    assert_survives(&topic);
}

#[test]
fn header_names_that_are_not_utf8_survive() {
    let (kafka, mut records) = (kafka(), RawRecords::default());
    let (source, target) = (kafka.topic("names", 1, &[]), kafka.topic("target", 1, &[]));
    records.push(0, b"first", &[b"\xff\xfe name", b""]);
    records.push(5, b"second", &[b"\xc3\x28"]);
    kafka.produce_raw(&source, records.batch(0, &records.bytes));
    assert_survives(&source);

    // Java mends such names as it reads them, so the bytes are checked apart.
    kafka.ktape(format!("play {} -t {target}", kafka.record(&source))).succeeds();
    let lines = kafka.ktape(format!("cat -t {target} --format json")).succeeds().json_lines();
    assert_eq!(lines[0]["headers"], serde_json::json!([[{"base64": "//4gbmFtZQ=="}, null], ["", null]]));
    assert_eq!(lines[1]["headers"], serde_json::json!([[{"base64": "wyg="}, null]]));
}

#[test]
fn times_before_1970_and_far_apart_survive() {
    let (kafka, mut records) = (kafka(), RawRecords::default());
    let topic = kafka.topic("times", 1, &[]);
    for time in [EPOCH_MS, 1, -1, EPOCH_MS + 5, 0, 86_400_000] {
        records.push(time - EPOCH_MS, time.to_string().as_bytes(), &[]);
    }
    kafka.produce_raw(&topic, records.batch(0, &records.bytes));
    assert_survives(&topic);
}

#[test]
fn a_batch_of_very_many_empty_records_survives() {
    let (kafka, mut records) = (kafka(), RawRecords::default());
    let topic = kafka.topic("many", 1, &[]);
    (0..70_000).for_each(|_| records.push(0, b"", &[]));
    kafka.produce_raw(&topic, records.batch(4, &zstd::bulk::compress(&records.bytes, 1).unwrap()));
    let target = kafka.topic("target", 1, &[]);
    kafka.ktape(format!("play {} -t {target} {EXACTLY}", kafka.record(&topic))).succeeds();
    assert_eq!(kafka.digest(&target), kafka.digest(&topic));
}

#[test]
fn a_record_that_fits_its_topic_only_when_compressed_survives() {
    let kafka = kafka();
    let (source, large) = (kafka.topic("squeezed", 1, &[]), Record::new(vec![b'x'; 3_000_000]).at(EPOCH_MS + 5));
    let records = [Record::new("small"), large, Record::new("small").at(EPOCH_MS + 10)];
    kafka.writer(&source, &["compression.type=gzip", "batch.size=8000000"]).batch(&records);
    let cassette = kafka.record(&source);
    for flags in [EXACTLY, "--timestamps original", "--timestamps original --partitioning key"] {
        let target = kafka.topic("target", 1, &[]);
        kafka.ktape(format!("play {cassette} -t {target} {flags}")).succeeds();
        assert_same(&kafka.dump(&target), &records);
    }
}

#[test]
fn a_log_that_starts_inside_an_aborted_transaction_survives() {
    let (kafka, records) = (kafka(), numbered(40, 1));
    let topic = kafka.topic("aborted-start", 1, &["segment.ms=5"]);
    let mut writer = kafka.writer(&topic, &[&format!("transactional.id={topic}")]);
    writer.batch(&records[..10]).batch(&records[10..20]);
    kafka.produce(&topic, &records[20..30]);
    writer.abort().batch(&records[30..]).commit();
    kafka.judge(format!("trim {topic} 0 13"));
    assert_same(&kafka.dump(&topic), &records[20..]);
    assert_survives(&topic);
}

#[test]
fn a_partition_whose_records_were_all_deleted_survives() {
    let kafka = kafka();
    let topic = kafka.topic_with("emptied", 2, &numbered(20, 2));
    kafka.judge(format!("trim {topic} 0 10"));
    assert_survives(&topic);
}

#[test]
fn the_longest_and_oddest_topic_names_survive() {
    let kafka = kafka();
    for name in [format!("{:A<249}", unique("Long")), format!("..{}.log", unique("dots")), unique("_under")] {
        kafka.judge(format!("create {name} 1 retention.ms=-1"));
        kafka.produce(&name, &numbered(3, 1));
        assert_survives(&name);
        let folder = Folder::new();
        let path = kafka.ktape(format!("record -t {name} --until now")).in_folder(folder.root()).succeeds();
        assert_eq!(ktape(format!("cat {}", path.text())).in_folder(folder.root()).succeeds().lines().len(), 3);
    }
}
