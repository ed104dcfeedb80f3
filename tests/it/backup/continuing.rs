//! Recording that goes on, and what the source loses meanwhile.

use kafka_protocol::messages::FetchRequest;
use serde_json::{Value, json};

use super::*;

fn loss(topic: &str, from: i64, until: i64, cause: &str) -> Value {
    json!([{"topic": topic, "partition": 0, "from": from, "until": until, "cause": cause}])
}

fn night(topics: &str, cassette: &str, status: i32) -> Value {
    back_up(topics, cassette).args(["--json"]).run().exited(status).json()
}

fn create(topic: &str, records: &[Record]) {
    kafka().judge(format!("create {topic} 1 retention.ms=-1"));
    kafka().produce(topic, records);
}

#[test]
fn each_run_adds_only_what_is_new_and_an_idle_one_adds_no_segment() {
    let (kafka, folder, records) = (kafka(), Folder::new(), numbered(40, 2));
    let (topic, cassette) = (kafka.topic_with("orders", 2, &records[..30]), folder.path("cassette"));
    assert_eq!(night(&topic, &cassette, 0)["records"], 30);
    kafka.produce(&topic, &records[30..]);
    assert_eq!(night(&topic, &cassette, 0)["records"], 10);
    let before = snapshot(&format!("{cassette}/topics"));
    assert_eq!(night(&topic, &cassette, 0)["records"], 0);
    assert_eq!(snapshot(&format!("{cassette}/topics")), before);
    assert_same(&restored(&cassette, &topic, 0), &records);
}

#[test]
fn a_running_recorder_picks_up_topics_partitions_and_groups() {
    let (kafka, cassette, family, group) = (kafka(), s3().url("live"), unique("live"), unique("readers"));
    let [old, new, unwanted] = ["old", "new", "dlq"].map(|name| format!("{family}.{name}"));
    create(&old, &[Record::new("before the start")]);
    let flags = format!("--include {family}.* --exclude .*dlq --seal-interval 500ms --cassette {cassette}");
    let recorder = listening(run(format!("record {flags}")));
    kafka.judge(format!("grow {old} 2"));
    kafka.produce(&old, &numbered(10, 2));
    create(&unwanted, &numbered(3, 1));
    create(&new, &numbered(5, 1));
    kafka.judge(format!("commit {group} {new} 0 2"));
    let plan = || run(format!("restore {cassette} --topic-map *=x.* --all-groups --dry-run --json")).run();
    wait_for_cassette(&cassette, 15);
    wait_until("the group's offset", || plan().text().contains(&group));
    recorder.stop(Signal::KILL);

    assert_eq!(records_on(&cassette), 15);
    assert_same(&restored(&cassette, &old, 0), &numbered(10, 2));
    assert_same(&restored(&cassette, &new, 0), &numbered(5, 1));
}

#[test]
fn records_deleted_between_two_runs_are_named_and_the_rest_carries_on() {
    let (kafka, folder, records) = (kafka(), Folder::new(), numbered(30, 1));
    let [topic, other] = ["orders", "other"].map(|label| kafka.topic_with(label, 1, &records[..10]));
    let (both, cassette) = (format!("{topic}|{other}"), folder.path("cassette"));
    night(&both, &cassette, 0);
    [&topic, &other].iter().for_each(|topic| kafka.produce(topic, &records[10..]));
    kafka.judge(format!("trim {topic} 0 25"));
    back_up(&both, &cassette).fails(3, &[&format!("{topic}/0, offsets 10 to 24")]);
    night(&both, &cassette, 0);

    assert_eq!(
        run(format!("verify {cassette} --json")).run().exited(3).json()["losses"],
        loss(&topic, 10, 25, "deleted")
    );
    assert_same(&restored(&cassette, &topic, 3), &[&records[..10], &records[25..]].concat());
    assert_same(&restored(&cassette, &other, 0), &records);
}

#[test]
fn what_a_crash_left_unsealed_is_kept_though_the_source_has_lost_it() {
    let (kafka, folder, records) = (kafka(), Folder::new(), numbered(20, 1));
    let (topic, cassette) = (kafka.topic_with("orders", 1, &records[..10]), folder.path("cassette"));
    let recorder =
        listening(run(format!("record -t {topic} --from beginning --seal-interval 1h --cassette {cassette}")));
    wait_for_cassette(&cassette, 10);
    recorder.stop(Signal::KILL);
    kafka.produce(&topic, &records[10..]);
    kafka.judge(format!("trim {topic} 0 10"));
    night(&topic, &cassette, 0);
    assert_same(&restored(&cassette, &topic, 0), &records);
}

#[test]
fn a_recreated_topic_gets_a_cassette_of_its_own() {
    let (kafka, folder, records) = (kafka(), Folder::new(), numbered(40, 1));
    let (topic, cassette) = (kafka.topic_with("orders", 1, &records[..10]), folder.path("cassette"));
    night(&topic, &cassette, 0);
    kafka.judge(format!("delete {topic}"));
    create(&topic, &records[10..30]);
    assert_eq!(night(&topic, &cassette, 3)["losses"], loss(&topic, 10, 10, "topic-gone"));
    kafka.produce(&topic, &records[30..]);
    back_up(&topic, &cassette).succeeds().said(&["was re-created", &format!("{topic}.recreated-")]);

    let info = run(format!("info {cassette} --json")).succeeds().json();
    assert_same(&restored(&cassette, &topic, 3), &records[..10]);
    assert_same(&restored(&cassette, info["topics"][1]["name"].as_str().unwrap(), 0), &records[10..]);
}

#[test]
fn a_topic_recreated_under_a_running_recorder_is_not_mixed_into_the_old_one() {
    for sharing in [String::new(), format!("--share {}", unique("recorders"))] {
        let (kafka, folder, records) = (kafka(), Folder::new(), numbered(30, 1));
        let (topic, cassette) = (kafka.topic_with("orders", 1, &records[..10]), folder.path("cassette"));
        let recorder =
            listening(run(format!("record --include {topic} --from beginning --cassette {cassette} {sharing}")));
        wait_for_cassette(&cassette, 10);
        kafka.judge(format!("delete {topic}"));
        create(&topic, &records[10..]);
        wait_for_cassette(&cassette, 30);
        recorder.stop(Signal::INT).exited(3).said(&["deleted or re-created"]);
        assert_same(&restored(&cassette, &topic, 3), &records[..10]);
    }
}

#[test]
fn a_deleted_topic_is_reported_once_and_keeps_its_groups() {
    let (kafka, folder, group) = (kafka(), Folder::new(), unique("readers"));
    let [topic, other] = ["orders", "other"].map(|label| kafka.topic_with(label, 1, &numbered(10, 1)));
    let (both, cassette, copy) = (format!("{topic}|{other}"), folder.path("cassette"), unique("copy"));
    kafka.judge(format!("commit {group} {topic} 0 7"));
    night(&both, &cassette, 0);
    kafka.judge(format!("delete {topic}"));
    assert_eq!(night(&both, &cassette, 3)["losses"], loss(&topic, 10, 10, "topic-gone"));
    night(&both, &cassette, 0);
    run(format!("restore {cassette} --include {topic} --topic-map *={copy} --all-groups")).run().exited(3);
    assert_eq!(kafka.committed(&group, &copy), [(0, 7)].into());
}

#[test]
fn compaction_is_a_loss_only_once_tombstones_may_have_gone() {
    for (tombstones_kept_ms, status) in [(86_400_000, 0), (1, 3)] {
        let (kafka, folder) = (kafka(), Folder::new());
        let kept = format!("delete.retention.ms={tombstones_kept_ms}");
        let settings = ["cleanup.policy=compact", "min.cleanable.dirty.ratio=0", "segment.ms=1000", &kept];
        let (topic, cassette) = (kafka.topic("table", 1, &settings), folder.path("cassette"));
        let write =
            |key: &str, second: i64| kafka.produce(&topic, &[Record::new("v").keyed(key).at(EPOCH_MS + second * 2000)]);
        write("first", 0);
        night(&topic, &cassette, 0);
        write("second", 1);
        night(&topic, &cassette, 0);
        [("twice", 2), ("twice", 3), ("last", 4)].into_iter().for_each(|(key, second)| write(key, second));
        wait_until("the cleaner", || kafka.dump(&topic).len() == 4);
        let expected = if status == 0 { json!([]) } else { loss(&topic, 2, 5, "tombstones-expired") };
        assert_eq!(night(&topic, &cassette, status)["losses"], expected);
        night(&topic, &folder.path("fresh"), 0);
    }
}

#[test]
fn the_next_run_asks_the_leader_whether_its_log_has_diverged() {
    let (kafka, folder, records) = (kafka(), Folder::new(), numbered(20, 1));
    let (topic, cassette) = (kafka.topic_with("orders", 1, &records[..10]), folder.path("cassette"));
    night(&topic, &cassette, 0);
    kafka.produce(&topic, &records[10..]);
    let (proxy, mut is_first) = (kafka.proxy(), true);
    let names_epoch = |fetch: FetchRequest| fetch.topics[0].partitions[0].last_fetched_epoch == 0;
    proxy.rule(move |request| {
        (request.key == ApiKey::Fetch && !names_epoch(request.decode())).then_some(Fault::Delay(Default::default()))
    });
    proxy.edit::<FetchRequest>(move |answer| {
        let epoch = &mut answer.responses[0].partitions[0].diverging_epoch;
        if std::mem::take(&mut is_first) {
            (epoch.epoch, epoch.end_offset) = (0, 7);
        }
    });
    let found =
        proxy.ktape(format!("record -t {topic} --until now --cassette {cassette} --json")).run().exited(3).json();
    assert_eq!(found["losses"], loss(&topic, 7, 10, "truncated"));
    assert_eq!(proxy.faults(), 1, "only the fetch after the truncation has no epoch");
    assert_same(&restored(&cassette, &topic, 3), &records);
}

#[test]
fn a_group_id_gives_the_start_and_gets_only_what_is_durable() {
    let (kafka, folder, records, group) = (kafka(), Folder::new(), numbered(20, 1), unique("kcr"));
    let topic = kafka.topic_with("orders", 1, &records);
    kafka.judge(format!("commit {group} {topic} 0 5"));
    let record =
        |cassette: &str| run(format!("record -t {topic} --group-id {group} --seal-interval 1h --cassette {cassette}"));
    for (signal, committed) in [(Signal::KILL, 5), (Signal::INT, 20)] {
        let cassette = folder.path(&committed.to_string());
        let recorder = listening(record(&cassette));
        wait_for_cassette(&cassette, 15);
        recorder.stop(signal);
        assert_eq!(kafka.committed(&group, &topic), [(0, committed)].into());
        assert_same(&restored(&cassette, &topic, 0), &records[5..]);
    }

    let _member = kafka.join(&group, &topic);
    record(&folder.path("refused")).fails(1, &["live members", "another group"]);
    assert_eq!(snapshot(&folder.path("refused")), []);
}
