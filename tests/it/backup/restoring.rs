//! A cluster comes back as it was.

use super::*;

#[test]
fn every_awkward_topic_and_its_readers_come_back_from_s3() {
    let (kafka, cassette, prefix) = (kafka(), s3().url("awkward"), unique("back"));
    let topics = kafka.all_awkward();
    back_up(&topics.join("|"), &cassette).succeeds();
    run(format!("verify {cassette}")).succeeds();
    run(format!("restore {cassette} --topic-map *={prefix}.* --group awkward-readers")).succeeds();
    for topic in &topics {
        assert_eq!(kafka.digest(&format!("{prefix}.{topic}")), kafka.digest(topic), "{topic}");
    }
    let offsets = kafka.committed("awkward-readers", &format!("{prefix}.awkward.groups"));
    assert_eq!(offsets, [(0, 15), (1, 10), (2, 30)].into());
    run(format!("verify {cassette} --against-cluster --topic-map *={prefix}.*")).succeeds();
}

#[test]
fn the_latest_settings_and_offsets_come_back_on_another_cluster() {
    let (kafka, cassette, records) = (kafka(), s3().url("drill"), numbered(60, 3));
    let (topic, group) = (kafka.topic_with("orders", 3, &records[..30]), unique("../readers/é"));
    kafka.judge(format!("trim {topic} 1 4"));
    kafka.judge(format!("commit {group} {topic} 1 6"));
    back_up(&topic, &cassette).succeeds();
    kafka.produce(&topic, &records[30..]);
    kafka.judge(format!("commit {group} {topic} 1 17"));
    kafka.judge(format!("configure {topic} max.message.bytes=77777"));
    back_up(&topic, &cassette).succeeds();

    let other = three_brokers();
    let restore = |flags| other.ktape(format!("restore {cassette} --all-groups {flags}")).with_s3(&s3().endpoint);
    assert!(restore("--dry-run").succeeds().text().contains("max.message.bytes=77777"));
    assert!(!other.has_topic(&topic));
    restore("").succeeds();
    assert_same(&other.dump(&topic), &kafka.dump(&topic));
    assert_eq!(other.settings(&topic)["max.message.bytes"], "77777");
    assert_eq!(other.committed(&group, &topic), [(1, 13)].into());

    let record = other.ktape(format!("record -t {topic} --until now --cassette {cassette}"));
    record.with_s3(&s3().endpoint).fails(1, &["another cluster", "choose another cassette"]);
}

#[test]
fn a_point_in_time_comes_back_with_groups_no_further_than_its_end() {
    let (kafka, folder, records) = (kafka(), Folder::new(), numbered(2000, 2));
    let (topic, cassette) = (kafka.topic_with("orders", 2, &records), folder.path("cassette"));
    let (group, copy) = (unique("readers"), unique("copy"));
    kafka.judge(format!("commit {group} {topic} 0 900"));
    back_up(&topic, &cassette).succeeds();
    run(format!("restore {cassette} --topic-map *={copy} --until 2024-01-01T00:00:01Z --all-groups")).succeeds();
    assert_same(&kafka.dump(&copy), &records[..1000]);
    assert_eq!(kafka.committed(&group, &copy), [(0, 500)].into());
}

#[test]
fn the_live_topic_has_the_name_and_deleted_ones_come_back_only_when_asked_for() {
    let (kafka, folder, records) = (kafka(), Folder::new(), numbered(6, 1));
    let (again, gone) = (kafka.topic_with("again", 1, &records[..2]), kafka.topic_with("gone", 1, &records[2..4]));
    let (cassette, both) = (folder.path("cassette"), format!("({again}|{gone})"));
    back_up(&both, &cassette).succeeds();
    kafka.judge(format!("delete {again} {gone}"));
    kafka.judge(format!("create {again} 1 retention.ms=-1"));
    kafka.produce(&again, &records[4..]);
    back_up(&both, &cassette).succeeds();

    let restore = |flags: &str| {
        let prefix = unique("new");
        run(format!("restore {cassette} --topic-map *={prefix}.* {flags}")).succeeds();
        let copies = kafka.judge("list").into_iter().filter(|name| name.starts_with(&prefix));
        copies.flat_map(|copy| kafka.dump(&copy)).collect::<Vec<_>>()
    };
    assert_same(&restore(""), &records[4..]);
    assert_same(&restore(&format!("--include {gone}")), &records[2..4]);
    assert_same(&restore("--include-deleted"), &[&records[4..], &records[..4]].concat());
    let earlier = format!("{again}.deleted-");
    run(format!("restore {cassette} --include gone.*|.*deleted.*")).fails(1, &[&gone, &earlier, "--include-deleted"]);
}

#[test]
fn the_replication_factor_comes_back_where_there_are_the_brokers() {
    let (one, three, folder, records) = (kafka(), three_brokers(), Folder::new(), numbered(2, 1));
    let replicas = |cluster: &Kafka, topic: &str| cluster.partitions(topic)[0].replicas_in_sync;
    for (source, target) in [(one, &*three), (&*three, one)] {
        let topic = source.topic_with("orders", 1, &records);
        let cassette = folder.path(&topic);
        source.ktape(format!("record -t {topic} --until now --cassette {cassette}")).succeeds();
        let finished = target.ktape(format!("restore {cassette}")).succeeds();
        assert_eq!(finished.stderr.contains("default replication factor"), replicas(source, &topic) == 3);
        assert_eq!(replicas(target, &topic), 1);
    }
}

#[test]
fn a_copy_that_differs_fails_the_comparison() {
    let (kafka, folder, mut records) = (kafka(), Folder::new(), numbered(20, 2));
    let (topic, cassette) = (kafka.topic_with("orders", 2, &records), folder.path("cassette"));
    back_up(&topic, &cassette).succeeds();
    let short = kafka.topic_with("short", 2, &records[..19]);
    records[11].value = Some(b"altered".into());
    for copy in [short, kafka.topic_with("altered", 2, &records)] {
        run(format!("verify {cassette} --against-cluster --topic-map *={copy}")).fails(1, &[&format!("{copy}/1")]);
    }
}

#[test]
fn info_and_a_window_fetch_only_the_packs_that_they_need() {
    let (kafka, cassette, records) = (kafka(), s3().url("window"), numbered(30, 1));
    let topic = kafka.topic("orders", 1, &[]);
    for night in records.chunks(10) {
        kafka.produce(&topic, night);
        back_up(&topic, &cassette).succeeds();
    }
    let proxy = s3().proxy();
    let is_elsewhere = |path: &str| path.contains(".pack") && !path.contains("/0000000001.pack");
    proxy.rule(move |request| is_elsewhere(&request.path).then_some(Fault::Status(403)));
    assert_eq!(ktape(format!("info {cassette} --json")).with_s3(&proxy.endpoint()).succeeds().json()["records"], 30);
    let window = ktape(format!("cat {cassette} --from offset:12 --until offset:15")).with_s3(&proxy.endpoint());
    assert_eq!(window.succeeds().lines(), texts(&records[12..15]));
    assert_eq!(proxy.faults(), 0);
}
