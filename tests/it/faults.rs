//! Recording and playing while things break: no record is lost, doubled or reordered.

use std::time::Duration;

use kafka_protocol::messages::{ApiVersionsRequest, FetchRequest, ProduceRequest};

use crate::support::*;

/// Small fetches, so that a job has many requests, and a short wait for answers that never come.
const MANY_REQUESTS: &str = "-X fetch.max.bytes=4000 -X request.timeout.ms=2000";
/// A target that takes only small batches, for the same reason.
const NARROW: &str = "max.message.bytes=2000";

fn breakages() -> [Fault; 4] {
    [Fault::Cut, Fault::DropAnswer, Fault::HalfAnswer, Fault::Delay(Duration::from_millis(20))]
}

/// A topic of 3,000 records in many small batches.
fn source(kafka: &Kafka) -> (String, Vec<Record>) {
    let (topic, records) = (kafka.topic("source", 3, &[]), numbered(3000, 3));
    kafka.writer(&topic, &["batch.size=1000"]).batch(&records);
    (topic, records)
}

#[test]
fn connections_break_at_random() {
    let kafka = kafka();
    let (topic, records) = source(kafka);
    for seed in 1..=4 {
        let (proxy, cassette, target) = (kafka.proxy(), Cassette::blank(), kafka.topic("target", 3, &[NARROW]));
        proxy.at_random(seed, 7, &breakages());
        proxy.ktape(format!("record -t {topic} --until now --cassette {cassette} {MANY_REQUESTS}")).succeeds();
        proxy.ktape(format!("play {cassette} -t {target} {EXACTLY}")).succeeds();
        assert!(proxy.faults() >= 3);
        assert_same(&kafka.dump(&target), &records);
    }
}

#[test]
fn the_first_answer_of_every_kind_is_lost() {
    let kafka = kafka();
    let (topic, proxy, cassette, target) =
        (kafka.awkward("transactions"), kafka.proxy(), Cassette::blank(), unique("target"));
    let lose_firsts = || ApiKey::iter().for_each(|key| proxy.once(key, 0, Fault::DropAnswer));
    lose_firsts();
    proxy.ktape(format!("record -t {topic} --until now --cassette {cassette}")).succeeds();
    proxy.heal();
    lose_firsts();
    proxy
        .ktape(format!("play {cassette} -t {target} {EXACTLY} --create-topic --topic-config retention.ms=-1"))
        .succeeds();
    assert!(proxy.faults() >= 8);
    assert_same(&kafka.dump(&target), &kafka.dump(&topic));
}

#[test]
fn a_stalled_connection_is_given_up_and_replaced() {
    let kafka = kafka();
    let ((topic, records), proxy, cassette) = (source(kafka), kafka.proxy(), Cassette::blank());
    let target = kafka.topic("target", 3, &[NARROW]);
    proxy.once(ApiKey::Fetch, 3, Fault::Stall);
    proxy.once(ApiKey::Produce, 3, Fault::Stall);
    proxy.ktape(format!("record -t {topic} --until now --cassette {cassette} {MANY_REQUESTS}")).succeeds();
    proxy.ktape(format!("play {cassette} -t {target} {EXACTLY} {MANY_REQUESTS}")).succeeds();
    assert_eq!(proxy.faults(), 2);
    assert_same(&kafka.dump(&target), &records);
}

#[test]
fn a_stray_copy_of_a_request_arrives_late() {
    let kafka = kafka();
    let (topic, records) = source(kafka);
    let cassette = kafka.record(&topic);
    for skip in [0, 4] {
        let (proxy, gate, target) = (kafka.proxy(), Gate::default(), kafka.topic("target", 3, &[NARROW]));
        proxy.once(ApiKey::Produce, skip, Fault::CutAndHold(gate.clone()));
        proxy.ktape(format!("play {cassette} -t {target} {EXACTLY}")).succeeds();
        assert_eq!(gate.arrived(), 1);
        gate.release();
        assert_same(&kafka.dump(&target), &records);
    }
}

#[test]
fn a_recorder_outlasts_an_outage_and_can_be_stopped_during_one() {
    let (kafka, cassette, records) = (kafka(), Cassette::blank(), numbered(60, 3));
    let (topic, proxy) = (kafka.topic("outage", 3, &[]), kafka.proxy());
    let mut recorder = proxy.ktape(format!("record -t {topic} --cassette {cassette}")).spawn();
    recorder.wait_for_stderr("listening");
    proxy.go_dark();
    kafka.produce(&topic, &records);
    recorder.wait_until("it has tried again", |_| proxy.faults() >= 5);
    proxy.heal();
    recorder.wait_until("the records are on disk", |_| cassette.records("").len() == 60);
    proxy.go_dark();
    recorder.stop(Signal::INT).exited(0);
    assert_same(&cassette.records(""), &records);
}

#[test]
fn retries_are_bounded() {
    let kafka = kafka();
    let (topic, proxy, target) = (kafka.awkward("manifest"), kafka.proxy(), kafka.topic("target", 1, &[]));
    proxy.always(ApiKey::Produce, Fault::Cut);
    proxy.always(ApiKey::Fetch, Fault::Cut);
    for line in [format!("play {} -t {target}", kafka.record(&topic)), format!("cat -t {topic}")] {
        proxy.ktape(format!("{line} -X delivery.timeout.ms=1500")).fails(1, &["gave up"]);
    }
}

#[test]
fn a_batch_damaged_on_the_way_is_never_recorded() {
    let kafka = kafka();
    let (topic, proxy, cassette) = (kafka.awkward("manifest"), kafka.proxy(), Cassette::blank());
    proxy.edit::<FetchRequest>(|answer| {
        let partitions = answer.responses.iter_mut().flat_map(|topic| &mut topic.partitions);
        for records in partitions.filter_map(|partition| partition.records.as_mut()).filter(|bytes| !bytes.is_empty()) {
            let mut damaged = records.to_vec();
            damaged[100] ^= 1;
            *records = damaged.into();
        }
    });
    let line = format!("record -t {topic} --until now --cassette {cassette} -X delivery.timeout.ms=1500");
    proxy.ktape(line).fails(1, &[&topic, "offset 0", "checksum"]);
    assert_eq!(cassette.records(""), []);
}

#[test]
fn a_throttled_producer_waits() {
    let kafka = kafka();
    let (topic, proxy, target) =
        (kafka.awkward("manifest"), kafka.proxy(), kafka.topic("target", 1, &["max.message.bytes=400"]));
    let (cassette, mut throttles) = (kafka.record(&topic), [1500].into_iter());
    proxy.edit::<ProduceRequest>(move |answer| answer.throttle_time_ms = throttles.next().unwrap_or(0));
    let start = now_ms();
    proxy.ktape(format!("play {cassette} -t {target} {EXACTLY}")).succeeds();
    assert!(now_ms() - start >= 1500);
    assert_same(&kafka.dump(&target), &kafka.dump(&topic));
}

#[test]
fn older_brokers_get_older_requests() {
    // The newest versions of Kafka 2.1, the first release with zstd.
    let newest = |key: i16| match ApiKey::try_from(key) {
        Ok(ApiKey::Produce | ApiKey::Metadata) => 7,
        Ok(ApiKey::Fetch) => 10,
        Ok(ApiKey::ListOffsets) => 4,
        Ok(ApiKey::CreateTopics) => 3,
        Ok(ApiKey::DescribeConfigs | ApiKey::FindCoordinator) => 2,
        Ok(ApiKey::InitProducerId) => 1,
        _ => i16::MAX,
    };
    let kafka = kafka();
    let (topic, proxy, cassette, target) =
        (kafka.awkward("groups"), kafka.proxy(), Cassette::blank(), unique("target"));
    proxy.edit::<ApiVersionsRequest>(move |answer| {
        answer.api_keys.iter_mut().for_each(|api| api.max_version = api.max_version.min(newest(api.api_key)));
    });
    proxy.rule(move |request| (request.version > newest(request.key as i16)).then_some(Fault::Cut));
    proxy.ktape(format!("record -t {topic} --until now --cassette {cassette}")).succeeds();
    let create = "--create-topic --replication-factor 1 --topic-config retention.ms=-1";
    proxy.ktape(format!("play {cassette} -t {target} {EXACTLY} {create}")).succeeds();
    assert_eq!(proxy.faults(), 0);
    assert_same(&kafka.dump(&target), &kafka.dump(&topic));
}

#[test]
fn a_topic_deleted_under_a_player_stops_it() {
    let kafka = kafka();
    let (cassette, target) = (kafka.cassette_of(1, &numbered(10, 1)), kafka.topic("doomed", 1, &[]));
    let line = format!("play {cassette} -t {target} --number-of-runs 0 -X delivery.timeout.ms=3000");
    let mut player = kafka.ktape(line).spawn();
    player.wait_until("the first record", |_| kafka.written(&target) > 0);
    kafka.judge(format!("delete {target}"));
    player.wait().exited(1).said(&[&target]);
    assert!(!kafka.has_topic(&target));
}

#[test]
fn leaders_move_and_a_broker_dies_under_a_player_and_a_recorder() {
    let records = numbered(600, 6);
    let (looped, cassette, cluster) = (kafka().cassette_of(6, &records), Cassette::blank(), three_brokers());
    let topic = cluster.topic("moving", 6, &["min.insync.replicas=2"]);
    let mut recorder = cluster.ktape(format!("record -t {topic} --cassette {cassette}")).spawn();
    recorder.wait_for_stderr("listening");
    let line = format!("play {looped} -t {topic} --number-of-runs 0 --timestamps original --playback-rate 0.3 --json");
    let mut player = cluster.ktape(line).spawn();
    // Not by the topic's end offsets: Java's admin client of 3.9 keeps asking a dead leader for those.
    let mut wait_for_more = || {
        let before = cassette.records("").len();
        player.wait_until("more records", |_| cassette.records("").len() > before + 100);
    };
    wait_for_more();
    for broker in [2, 3] {
        cluster.judge(format!("lead {topic} {broker}"));
        wait_for_more();
    }
    cluster.kill(3);
    wait_for_more();
    let sent = player.stop(Signal::INT).exited(0).json()["records"].as_u64().unwrap() as usize;

    let expected: Vec<_> = records.into_iter().cycle().take(sent).collect();
    assert_same(&cluster.dump(&topic), &expected);
    recorder.wait_until("the records are on disk", |_| cassette.records("").len() >= sent);
    recorder.stop(Signal::INT).exited(0);
    assert_same(&cassette.records(""), &expected);
}
