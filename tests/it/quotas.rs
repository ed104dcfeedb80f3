//! Clients that a broker throttles: they are slow, and still complete.

use kafka_protocol::messages::{FetchRequest, ProduceRequest};
use kafka_protocol::protocol::Request;

use crate::support::*;

/// Fetches that are small beside the quota, so that the first few pass and a later one is throttled.
const SMALL_FETCHES: &str = "-X fetch.max.bytes=50000";

/// 1.4 MB in small batches. A broker lets ten seconds' worth of a quota through at once.
fn source(kafka: &Kafka) -> (String, Vec<Record>) {
    let records: Vec<_> = (0..1400).map(|seed| Record::new(noise(seed, 1000)).in_partition(seed as i32 % 2)).collect();
    let topic = kafka.topic("throttled", 2, &[]);
    kafka.writer(&topic, &["batch.size=20000"]).batch(&records);
    (topic, records)
}

/// The flag that puts a client under this quota.
fn limited(kafka: &Kafka, quota: &str) -> String {
    let client = unique("client");
    kafka.judge(format!("quota {client} {quota}"));
    format!("-X client.id={client}")
}

/// A proxy that notes whether any answer to `R` was throttled.
fn watching<R: Request>(throttle_ms: fn(&R::Response) -> i32) -> (KafkaProxy, impl Fn() -> bool)
where
    R::Response: 'static,
{
    let (proxy, (sender, throttles)) = (kafka().proxy(), std::sync::mpsc::channel());
    proxy.edit::<R>(move |answer| _ = sender.send(throttle_ms(answer)));
    (proxy, move || throttles.try_iter().any(|time_ms| time_ms > 0))
}

#[test]
fn cat_does_not_time_out_while_it_is_throttled() {
    let kafka = kafka();
    let (topic, records) = source(kafka);
    let (proxy, was_throttled) = watching::<FetchRequest>(|answer| answer.throttle_time_ms);
    let client = limited(kafka, "consumer_byte_rate=100000");
    let line = format!("cat -t {topic} --follow --timeout 200ms --format json {client} {SMALL_FETCHES}");
    assert_same(&proxy.ktape(line).succeeds().records(), &records);
    assert!(was_throttled());
}

#[test]
fn a_throttled_backup_is_complete() {
    let (kafka, cassette) = (kafka(), Cassette::blank());
    let (topic, records) = source(kafka);
    let (proxy, was_throttled) = watching::<FetchRequest>(|answer| answer.throttle_time_ms);
    let client = limited(kafka, "consumer_byte_rate=100000");
    proxy.ktape(format!("record -t {topic} --until now --cassette {cassette} {client} {SMALL_FETCHES}")).succeeds();
    assert!(was_throttled());
    assert_same(&cassette.records(""), &records);
}

#[test]
fn a_throttled_restore_is_complete() {
    let (kafka, copy) = (kafka(), unique("copy"));
    let (topic, records) = source(kafka);
    let (proxy, was_throttled) = watching::<ProduceRequest>(|answer| answer.throttle_time_ms);
    let client = limited(kafka, "producer_byte_rate=100000");
    proxy.ktape(format!("restore {} --topic-map *={copy} {client}", kafka.record(&topic))).succeeds();
    assert!(was_throttled());
    assert_same(&kafka.dump(&copy), &records);
}
