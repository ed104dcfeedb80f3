//! No record is lost, doubled or reordered, whatever fails.

use std::time::Duration;

use super::*;

const SEED: u64 = 7;
const CUTS: [Fault; 3] = [Fault::Cut, Fault::DropAnswer, Fault::HalfAnswer];

#[test]
fn a_recorder_killed_after_any_number_of_uploads_goes_on_from_there() {
    let (kafka, records) = (kafka(), numbered(40, 2));
    let topic = kafka.topic_with("orders", 2, &records);
    for uploads in 0.. {
        let (cassette, proxy) = (s3().url("killed"), s3().proxy());
        let gate = freeze_after(&proxy, uploads, Fault::Hold, |request| request.method == "PUT");
        if !kill_at(&gate, back_up(&topic, &cassette).with_s3(&proxy.endpoint())) {
            return assert!(uploads >= 7);
        }
        back_up(&topic, &cassette).succeeds();
        // What the dead recorder had on its way arrives late.
        gate.release();
        run(format!("verify {cassette} --against-cluster")).succeeds();
        if uploads == 4 {
            assert_same(&restored(&cassette, &topic, 0), &records);
        }
    }
}

#[test]
fn a_recorder_killed_again_and_again_on_a_disk_loses_nothing() {
    let (kafka, folder, records) = (kafka(), Folder::new(), bulky(2400, 3));
    let (topic, cassette, mut random) =
        (kafka.topic("orders", 3, &[]), folder.path("cassette"), fastrand::Rng::with_seed(SEED));
    for some in records.chunks(300) {
        let recorder = listening(run(format!("record -t {topic} --seal-interval 30ms --cassette {cassette}")));
        kafka.produce(&topic, some);
        // Picks the moment of death; nothing is waited for.
        std::thread::sleep(Duration::from_millis(random.u64(..40)));
        recorder.stop(Signal::KILL);
        run(format!("verify {cassette}")).succeeds().said(&["not closed"]);
    }
    back_up(&topic, &cassette).succeeds();
    assert_same(&restored(&cassette, &topic, 0), &records);
}

#[test]
fn a_restore_killed_again_and_again_resumes_exactly() {
    let (kafka, folder, records) = (kafka(), Folder::new(), bulky(3000, 3));
    let (topic, cassette) = (kafka.topic("orders", 3, &["max.message.bytes=70000"]), folder.path("cassette"));
    let (group, copy, mut random) = (unique("readers"), unique("copy"), fastrand::Rng::with_seed(SEED));
    kafka.produce(&topic, &records);
    kafka.judge(format!("commit {group} {topic} 2 123"));
    back_up(&topic, &cassette).succeeds();
    let restore = format!("restore {cassette} --topic-map *={copy} --all-groups --resume");
    for _ in 0..3 {
        let proxy = kafka.proxy();
        let gate = freeze_after(&proxy, random.usize(..3), Fault::HoldAnswer, |request| request.key == ApiKey::Produce);
        assert!(kill_at(&gate, proxy.ktape(&restore)));
        gate.release();
    }
    run(&restore).succeeds().said(&["resuming after"]);
    assert_same(&kafka.dump(&copy), &records);
    assert_eq!(kafka.committed(&group, &copy), [(2, 123)].into());
}

#[test]
fn cut_and_stalled_connections_and_s3_errors_change_nothing() {
    let (kafka, cassette, records, copy) = (kafka(), s3().url("stormy"), bulky(3000, 6), unique("copy"));
    let topic = kafka.topic("orders", 6, &["max.message.bytes=70000"]);
    kafka.produce(&topic, &records);
    let (brokers, store) = (kafka.proxy(), s3().proxy());
    [ApiKey::Fetch, ApiKey::Produce].into_iter().for_each(|key| brokers.once(key, 1, Fault::Stall));
    brokers.once(ApiKey::Produce, 3, Fault::DropAnswer);
    brokers.at_random(SEED, 12, &CUTS);
    for method in ["PUT", "GET"] {
        let mut is_first = true;
        let is_hit = move |request: &HttpRequest| request.method == method && request.path.contains(".pack");
        store.rule(move |request| (is_hit(request) && std::mem::take(&mut is_first)).then_some(Fault::Stall));
    }
    store.at_random(SEED, 5, &[&CUTS[..], &[Fault::Status(500), Fault::Status(503), Fault::Status(429)]].concat());
    let stormy = |line: String| {
        let command = brokers.ktape(format!("{line} -X request.timeout.ms=3000"));
        command.with_s3(&store.endpoint()).env("AWS_TIMEOUT", "3s").succeeds()
    };
    stormy(format!("record -t {topic} --until now --cassette {cassette}"));
    stormy(format!("restore {cassette} --topic-map *={copy}"));
    assert!(brokers.faults() >= 3 && store.faults() >= 8);
    assert_same(&kafka.dump(&copy), &records);
}

#[test]
fn a_full_disk_fails_the_run_and_the_next_one_completes_the_cassette() {
    let (kafka, folder, records) = (kafka(), Folder::new(), bulky(2000, 1));
    let (topic, cassette) = (kafka.topic_with("orders", 1, &records), folder.path("cassette"));
    back_up(&topic, &cassette).with_file_limit(800).fails(1, &[&cassette, "too large"]);
    run(format!("verify {cassette}")).succeeds().said(&["not closed"]);
    assert!((1..2000).contains(&records_on(&cassette)));
    back_up(&topic, &cassette).succeeds();
    assert_same(&restored(&cassette, &topic, 0), &records);
}

#[test]
fn a_killed_broker_and_moving_leaders_change_nothing() {
    let (cluster, folder, records) = (three_brokers(), Folder::new(), bulky(3000, 3));
    let (topic, cassette, copy) =
        (cluster.topic("orders", 3, &["max.message.bytes=70000"]), folder.path("cassette"), unique("copy"));
    let recorder = listening(cluster.ktape(format!("record -t {topic} --seal-interval 200ms --cassette {cassette}")));
    for (some, leader) in records[..2000].chunks(1000).zip([3, 2]) {
        cluster.produce(&topic, some);
        cluster.judge(format!("lead {topic} {leader}"));
    }

    // The restore takes what is there so far, and loses its leader with requests in flight.
    wait_for_cassette(&cassette, 2000);
    let proxy = cluster.proxy();
    let gate = freeze_after(&proxy, 4, Fault::HoldAnswer, |request| request.key == ApiKey::Produce);
    let mut restore = proxy.ktape(format!("restore {cassette} --topic-map *={copy}")).spawn();
    restore.wait_until("some records", |_| gate.arrived() > 0);
    cluster.kill(2);
    gate.open();
    restore.wait().exited(0);
    assert_same(&cluster.dump(&copy), &records[..2000]);

    cluster.produce(&topic, &records[2000..]);
    wait_for_cassette(&cassette, 3000);
    recorder.stop(Signal::INT).exited(0);
    assert_same(&restored(&cassette, &topic, 0), &records);
}

#[test]
fn a_restore_notices_a_record_that_was_stored_after_its_last() {
    let kafka = kafka();
    let (cassette, copy, proxy) = (kafka.cassette_of(1, &numbered(1, 1)), kafka.topic("copy", 1, &[]), kafka.proxy());
    let gate = freeze_after(&proxy, 0, Fault::HoldAnswer, |request| request.key == ApiKey::Produce);
    let mut restoring = proxy.ktape(format!("restore {cassette} --topic-map *={copy}")).spawn();
    restoring.wait_until("the record", |_| kafka.partitions(&copy)[0].end == 1);
    kafka.produce(&copy, &numbered(1, 1));
    gate.open();
    restoring.wait().exited(1).said(&["ends at offset 2"]);
}
