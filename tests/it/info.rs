//! `ktape info`.

use std::fs;

use crate::support::*;

/// A burst, then an hour of silence, then one record.
fn burst_and_lull() -> (String, Cassette) {
    let mut records = numbered(500, 3);
    records.push(Record::new("last").at(EPOCH_MS + 3_600_000));
    let topic = kafka().topic_with("rhythm", 4, &records);
    let cassette = kafka().record(&topic);
    (topic, cassette)
}

#[test]
fn it_shows_what_the_cassette_holds_and_when() {
    let (topic, cassette) = burst_and_lull();
    let info = ktape(format!("info {cassette}")).succeeds();
    for fact in [&topic, "501", "2024-01-01", "01:00:00"] {
        assert!(info.text().contains(fact), "no {fact} in:\n{}", info.text());
    }
    let bars: String = info.text().chars().filter(|letter| ('▁'..='█').contains(letter)).collect();
    assert!(bars.starts_with('█') && !bars.ends_with('█'), "{}", info.text());
}

#[test]
fn json_gives_the_same_facts() {
    let (topic, cassette) = burst_and_lull();
    let info = ktape(format!("info --cassette {cassette} --json")).succeeds().json();
    assert_eq!((&info["records"], &info["closed"]), (&501.into(), &true.into()));
    assert_eq!((&info["topics"][0]["name"], &info["partitions"]), (&topic.into(), &4.into()));
    assert_eq!(info["topics"][0]["partitions"][0]["until"], 168);
}

#[test]
fn it_reads_the_index_alone() {
    let (_, cassette) = burst_and_lull();
    let before = ktape(format!("info {cassette} --json")).succeeds();
    for pack in cassette.packs() {
        fs::write(&pack, vec![0; fs::metadata(&pack).unwrap().len() as usize]).unwrap();
    }
    assert_eq!(ktape(format!("info {cassette} --json")).succeeds().json(), before.json());
}

#[test]
fn cassettes_with_no_records_or_no_times_have_an_info() {
    let kafka = kafka();
    for (case, records) in [("empty", 0), ("sparse", 1), ("timestamps", 22)] {
        let cassette = kafka.record(&kafka.awkward(case));
        assert!(ktape(format!("info {cassette}")).succeeds().text().contains(case));
        assert_eq!(ktape(format!("info {cassette} --json")).succeeds().json()["records"], records);
    }
}

#[test]
fn it_says_how_fresh_the_cassette_is_and_what_it_holds_besides_records() {
    let (kafka, group, start) = (kafka(), unique("readers"), now_ms());
    let topic = kafka.topic_with("orders", 1, &numbered(3, 1));
    kafka.judge(format!("commit {group} {topic} 0 2"));
    let cassette = kafka.record(&topic);
    let info = ktape(format!("info {cassette} --json")).succeeds().json();
    assert!((start..=now_ms()).contains(&info["recorded_until_ms"].as_i64().unwrap()));
    assert_eq!((&info["groups"], &info["topics"][0]["replication_factor"]), (&vec![group].into(), &1.into()));
    let info = ktape(format!("info {cassette}")).succeeds();
    for fact in ["recorded   up to 20", "settings   saved for 1 of 1 topic", "groups     1, as of 20"] {
        assert!(info.text().contains(fact), "no {fact} in:\n{}", info.text());
    }
}
