//! A window picks the same records from a topic and from a cassette, in every verb.

use crate::support::*;

/// Checks `record` and `cat` on the topic, and `cat` and `play` on a whole recording of it.
struct Subject {
    topic: String,
    cassette: Cassette,
    partitions: usize,
    records: Vec<(i64, Record)>,
}

impl Subject {
    fn new(topic: String) -> Self {
        let kafka = kafka();
        let (cassette, partitions) = (kafka.record(&topic), kafka.partitions(&topic).len());
        Self { records: kafka.dump_with_offsets(&topic), topic, cassette, partitions }
    }

    fn picked(&self, window: &str) -> [Vec<Record>; 4] {
        eprintln!("{} {window}", self.topic);
        let (kafka, part) = (kafka(), Cassette::blank());
        let bound = if window.contains("--until") { "" } else { "--until now" };
        kafka.ktape(format!("record -t {} --cassette {part} {window} {bound}", self.topic)).succeeds();
        [
            part.records(""),
            kafka.ktape(format!("cat -t {} --format json {window}", self.topic)).succeeds().records(),
            self.cassette.records(window),
            kafka.played(&self.cassette, self.partitions, &format!("{EXACTLY} {window}")),
        ]
    }

    #[track_caller]
    fn assert_picks(&self, window: &str, wanted: impl Fn(i64, &Record) -> bool) {
        let wanted = self.records.iter().filter(|(offset, record)| wanted(*offset, record));
        let expected: Vec<_> = wanted.map(|(_, record)| record.clone()).collect();
        for picked in self.picked(window) {
            assert_same(&picked, &expected);
        }
    }
}

#[test]
fn times_cut_inside_compressed_batches() {
    let subject = Subject::new(kafka().awkward("codec-zstd"));
    let between =
        |from: i64, until: i64| move |_, record: &Record| (from..until).contains(&(record.timestamp - EPOCH_MS));
    subject.assert_picks("--from 2024-01-01T00:00:05Z --until 2024-01-01T00:00:12.500Z", between(5000, 12_500));
    subject.assert_picks("--from 2024-01-01T01:00:14.001+01:00", between(14_001, i64::MAX));
    subject.assert_picks("--from 2023-01-01T00:00Z --until 2023-06-01T00:00Z", |_, _| false);
    subject.assert_picks("--from 2024-06-01T00:00Z", |_, _| false);
}

#[test]
fn a_time_stands_for_the_first_offset_at_or_after_it() {
    // Partition 1's times, in milliseconds: 500 900 100 700, 300 0 300, 1000.
    let subject = Subject::new(kafka().awkward("timestamps"));
    let offsets =
        |range: std::ops::Range<i64>| move |offset, record: &Record| record.partition == 1 && range.contains(&offset);
    subject.assert_picks("-p 1 --from 2024-01-01T00:00:00.600Z", offsets(1..8));
    subject.assert_picks("-p 1 --until 2024-01-01T00:00:00.950Z", offsets(0..7));
    subject.assert_picks("-p 1 --until 2024-01-01T00:00:00.200Z", offsets(0..0));
}

#[test]
fn offsets_may_fall_in_gaps() {
    let groups = Subject::new(kafka().awkward("groups"));
    let window = "--partition 1 --from offset:15 --until offset:36";
    groups.assert_picks(window, |offset, record| record.partition == 1 && (15..36).contains(&offset));
    let compacted = Subject::new(kafka().awkward("compacted"));
    compacted.assert_picks("--from offset:13 --until offset:28", |offset, _| (13..28).contains(&offset));
    compacted.assert_picks("--from offset:28 --until offset:45", |offset, _| (28..45).contains(&offset));
}

#[test]
fn partitions_and_ends_can_be_named() {
    let subject = Subject::new(kafka().awkward("transactions"));
    subject.assert_picks("--partition 1 --partition 2 --from-beginning", |_, record| record.partition > 0);
    subject.assert_picks("--from beginning --until end", |_, _| true);
    subject.assert_picks("--from end", |_, _| false);
}

#[test]
fn max_records_takes_that_many_from_the_fronts_of_the_partitions() {
    let subject = Subject::new(kafka().awkward("codec-gzip"));
    for picked in subject.picked("--max-records 1203") {
        assert_eq!(picked.len(), 1203);
        let front = |partition| {
            let count = picked.iter().filter(|record| record.partition == partition).count();
            subject
                .records
                .iter()
                .map(|(_, record)| record.clone())
                .filter(move |r| r.partition == partition)
                .take(count)
        };
        assert_same(&picked, &front(0).chain(front(1)).collect::<Vec<_>>());
    }
}

#[test]
fn a_relative_time_counts_from_now_on_a_topic_and_from_the_end_of_a_cassette() {
    let kafka = kafka();
    let records = [300, 200, 130, 100].map(|ago| Record::new(ago.to_string()).at(now_ms() - ago * 60_000));
    let topic = kafka.topic_with("recent", 1, &records);
    assert_eq!(kafka.ktape(format!("cat -t {topic} --from -2h")).succeeds().lines(), ["100"]);
    assert_eq!(texts(&kafka.record(&topic).records("--from -2h --until -10m")), ["200", "130"]);
}

#[test]
fn a_time_without_a_zone_is_local() {
    let kafka = kafka();
    let line = format!("cat -t {} --until 2024-01-01T09:00:00.020", kafka.awkward("manifest"));
    assert_eq!(kafka.ktape(line).env("TZ", "JST-9").succeeds().lines().len(), 2);
}
