//! `verify` and `prune`.

use std::fs;

use super::*;

/// Three runs of ten records a partition, with a group.
fn three_nights(topic: &str, cassette: &str) -> Vec<Record> {
    let records = numbered(60, 2);
    kafka().judge(format!("commit {topic}-readers {topic} 0 0"));
    for night in records.chunks(20) {
        kafka().produce(topic, night);
        back_up(topic, cassette).succeeds();
    }
    records
}

#[test]
fn verify_finds_a_flipped_bit_in_any_file_even_one_that_another_overlaps() {
    let (kafka, folder, mut random) = (kafka(), Folder::new(), fastrand::Rng::with_seed(7));
    let (topic, cassette) = (kafka.topic("orders", 2, &[]), folder.path("cassette"));
    three_nights(&topic, &cassette);
    back_up(&topic, &folder.path("twin")).succeeds();
    for (path, content) in snapshot(&folder.path("twin/topics")) {
        fs::write(path.to_str().unwrap().replace("/twin/", "/cassette/"), content).unwrap();
    }
    assert_eq!(ktape(format!("verify {cassette} --json")).succeeds().json()["records"], 60);
    let files = snapshot(&cassette);
    assert_eq!(files.len(), 26);
    for (path, whole) in files {
        for _ in 0..3 {
            let mut flipped = whole.clone();
            flipped[random.usize(..whole.len())] ^= 1 << random.u8(..8);
            fs::write(&path, flipped).unwrap();
            ktape(format!("verify {cassette}")).fails(1, &[&cassette]);
        }
        fs::write(&path, whole).unwrap();
    }
}

#[test]
fn verify_finds_a_missing_segment_seal_partition_or_topic() {
    let (kafka, folder) = (kafka(), Folder::new());
    let (topic, cassette) = (kafka.topic("orders", 2, &[]), folder.path("cassette"));
    three_nights(&topic, &cassette);
    let folders = [format!("{cassette}/topics/{topic}/1").into(), format!("{cassette}/topics/{topic}").into()];
    for path in files_under(format!("{cassette}/topics"), "").into_iter().chain(folders) {
        fs::rename(&path, folder.path("away")).unwrap();
        ktape(format!("verify {cassette}")).fails(1, &["missing", &topic]);
        fs::rename(folder.path("away"), &path).unwrap();
    }
    ktape(format!("verify {cassette}")).succeeds();
}

#[test]
fn prune_drops_whole_old_segments_and_recording_goes_on() {
    let (kafka, cassette) = (kafka(), s3().url("pruned"));
    let (topic, table) = (kafka.topic("orders", 2, &[]), kafka.topic("table", 2, &["cleanup.policy=compact"]));
    let records = three_nights(&topic, &cassette);
    three_nights(&table, &cassette);
    let prune = |flags: &str| run(format!("prune {cassette} --json {flags}")).succeeds().said(&["kept whole"]).json();
    assert_eq!(prune("--before 2024-01-01T00:00:00.030Z --dry-run")["records"], 20);
    assert_eq!(records_on(&cassette), 120);
    assert_eq!(prune("--before 2024-01-01T00:00:00.030Z")["segments"], 2);
    run(format!("verify {cassette}")).succeeds();
    assert_same(&restored(&cassette, &topic, 0), &records[20..]);

    assert_eq!(prune("--before end")["records"], 40);
    kafka.produce(&topic, &records[..2]);
    back_up(&topic, &cassette).succeeds();
    assert_same(&restored(&cassette, &topic, 0), &records[..2]);
    assert_same(&restored(&cassette, &table, 0), &records);
}

#[test]
fn a_prune_that_is_cut_off_anywhere_leaves_a_cassette_that_verifies() {
    let (kafka, cassette) = (kafka(), s3().url("pruned"));
    let topic = kafka.topic("orders", 2, &[]);
    three_nights(&topic, &cassette);
    let mut attempts = 0;
    wait_until("prune to finish", || {
        let (proxy, mut changes) = (s3().proxy(), 0..);
        let allowed = attempts.min(2);
        proxy.rule(move |request| {
            (request.method != "GET" && changes.next() >= Some(allowed)).then_some(Fault::Status(403))
        });
        let pruned = ktape(format!("prune {cassette} -p 0 --before offset:20")).with_s3(&proxy.endpoint()).run();
        run(format!("verify {cassette}")).succeeds();
        attempts += 1;
        pruned.status.success()
    });
    assert!(attempts >= 4);
    assert_eq!(records_on(&cassette), 40);
}

#[test]
fn prune_is_safe_beside_a_running_recorder() {
    let (kafka, folder, records) = (kafka(), Folder::new(), numbered(200, 1));
    let (topic, cassette) = (kafka.topic("orders", 1, &[]), folder.path("cassette"));
    let recorder = listening(run(format!("record -t {topic} --seal-interval 20ms --cassette {cassette}")));
    let mut dropped = 0;
    for some in records[..190].chunks(10) {
        kafka.produce(&topic, some);
        dropped += ktape(format!("prune {cassette} --before end --json")).succeeds().json()["records"].as_u64().unwrap()
            as usize;
        ktape(format!("verify {cassette}")).succeeds();
    }
    kafka.produce(&topic, &records[190..]);
    wait_for_cassette(&cassette, 200 - dropped);
    recorder.stop(Signal::INT).exited(0);
    assert!(dropped > 0);
    assert_same(&restored(&cassette, &topic, 0), &records[dropped..]);
}
