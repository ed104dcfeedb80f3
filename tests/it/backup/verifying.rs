//! `verify`, and what can be done about damage.

use std::fs;

use super::*;

#[test]
fn verify_finds_a_flipped_bit_in_any_file_and_any_file_that_is_missing() {
    let (kafka, folder, mut random) = (kafka(), Folder::new(), fastrand::Rng::with_seed(7));
    let (topic, cassette) = (kafka.topic("orders", 2, &[]), folder.path("cassette"));
    three_nights(&topic, &cassette);
    assert_eq!(ktape(format!("verify {cassette} --json")).succeeds().json()["records"], 60);
    let files = snapshot(&cassette);
    assert!(files.len() >= 13);
    for (path, whole) in files {
        let mut flipped = whole.clone();
        flipped[random.usize(..whole.len())] ^= 1 << random.u8(..8);
        fs::write(&path, flipped).unwrap();
        ktape(format!("verify {cassette}")).fails(1, &[&cassette]);
        fs::remove_file(&path).unwrap();
        ktape(format!("verify {cassette}")).fails(1, &["missing", path.file_name().unwrap().to_str().unwrap()]);
        fs::write(&path, whole).unwrap();
    }
}

#[test]
fn damage_is_listed_in_full_and_fails_each_night_until_it_is_repaired_and_the_rest_restores() {
    let (kafka, folder, group) = (kafka(), Folder::new(), unique("readers"));
    let (topic, healthy, cassette) =
        (kafka.topic("orders", 2, &[]), kafka.topic("healthy", 2, &[]), folder.path("cassette"));
    let records = three_nights(&topic, &cassette);
    three_nights(&healthy, &cassette);
    fs::remove_file(&files_under(&cassette, ".pack")[1]).unwrap();
    let ranges = [0, 1].map(|partition| format!("{topic}/{partition}, offsets 10 to 19"));
    let ranges = ranges.each_ref().map(String::as_str);
    ktape(format!("verify {cassette}")).fails(1, &ranges);
    kafka.judge(format!("commit {group} {topic} 0 25"));
    for _ in 0..2 {
        back_up(&topic, &cassette).fails(1, &["0000000001.pack", "missing"]);
    }
    assert_same(&restored(&cassette, &healthy, 0), &records);

    let (copy, left) = (unique("copy"), [&records[..20], &records[40..]].concat());
    let restore = format!("restore {cassette} --include {topic} --topic-map *={copy} --group {group}");
    run(&restore).fails(1, &["missing", "--skip-damaged"]);
    assert!(!kafka.has_topic(&copy));
    run(format!("{restore} --skip-damaged")).fails(3, &ranges);
    assert_same(&kafka.dump(&copy), &left);
    assert_eq!(kafka.committed(&group, &copy), [(0, 15)].into());

    ktape(format!("repair {cassette}")).fails(3, &ranges);
    back_up(&topic, &cassette).succeeds();
    ktape(format!("verify {cassette}")).succeeds().said(&ranges);
    assert_same(&restored(&cassette, &topic, 3), &left);
}

#[test]
fn a_lost_index_is_rebuilt_from_the_packs_and_recording_goes_on() {
    let (kafka, folder) = (kafka(), Folder::new());
    let (topic, cassette) = (kafka.topic("orders", 2, &[]), folder.path("cassette"));
    let records = three_nights(&topic, &cassette);
    fs::remove_dir_all(format!("{cassette}/index")).unwrap();
    back_up(&topic, &cassette).fails(1, &["index is missing", "repair"]);
    ktape(format!("repair {cassette}")).succeeds();
    kafka.produce(&topic, &records[..2]);
    assert_eq!(back_up(&topic, &cassette).args(["--json"]).succeeds().json()["records"], 2);
    ktape(format!("verify {cassette}")).succeeds();
    assert_same(&restored(&cassette, &topic, 0), &[&records[..], &records[..2]].concat());
}

#[test]
fn a_window_reads_only_its_own_blocks() {
    let (kafka, folder) = (kafka(), Folder::new());
    let (topic, cassette) = (kafka.topic("orders", 2, &[]), folder.path("cassette"));
    three_nights(&topic, &cassette);
    let packs = files_under(&cassette, ".pack");
    [&packs[0], &packs[2]].into_iter().for_each(|pack| fs::write(pack, "overwritten").unwrap());
    let window = "--from 2024-01-01T00:00:00.025Z --until 2024-01-01T00:00:00.035Z";
    assert_eq!(ktape(format!("verify {cassette} {window} --json")).succeeds().json()["records"], 20);
    ktape(format!("verify {cassette} --from -1ms")).fails(1, &["offsets 20 to 29"]);
}

#[test]
fn a_cassette_is_stale_if_any_partition_has_not_been_recorded_to_its_end_lately() {
    let (kafka, folder) = (kafka(), Folder::new());
    let [idle, behind] = [0, 10].map(|count| kafka.topic_with("orders", 1, &numbered(count, 1)));
    let cassette = folder.path("cassette");
    back_up(&idle, &cassette).succeeds();
    ktape(format!("verify {cassette} --max-age 1h")).succeeds();
    ktape(format!("verify {cassette} --max-age 0s")).fails(1, &["stale", &idle]);
    back_up(&behind, &cassette).args(["--max-records", "5"]).succeeds();
    ktape(format!("verify {cassette} --max-age 1h")).fails(1, &["stale", &behind, "never"]);
    ktape(format!("verify {cassette} --max-age 1h --exclude {behind}")).succeeds();
}

#[test]
fn a_fresh_volume_takes_a_cassette() {
    let folder = Folder::new();
    fs::create_dir(folder.path("lost+found")).unwrap();
    back_up(&kafka().topic_with("orders", 1, &numbered(3, 1)), folder.root()).succeeds();
    assert_eq!(records_on(folder.root()), 3);
}

#[test]
fn a_repair_names_a_pack_that_has_gone_with_its_index_piece() {
    let (kafka, folder) = (kafka(), Folder::new());
    let (topic, cassette) = (kafka.topic("orders", 2, &[]), folder.path("cassette"));
    three_nights(&topic, &cassette);
    fs::remove_file(&files_under(&cassette, ".pack")[2]).unwrap();
    fs::remove_file(&files_under(&cassette, ".zst")[1]).unwrap();
    ktape(format!("repair {cassette}")).fails(1, &["0000000002.pack", "record again"]);
    assert_eq!(back_up(&topic, &cassette).args(["--json"]).succeeds().json()["records"], 20);
}

#[test]
fn a_repair_brings_back_no_record_that_compacting_has_dropped() {
    let (kafka, folder) = (kafka(), Folder::new());
    let settings = ["cleanup.policy=compact", "min.compaction.lag.ms=9223372036854775807", "retention.ms=-1"];
    let (table, other) = (kafka.topic("table", 1, &settings), kafka.topic_with("other", 1, &bulky(100, 1)));
    let cassette = folder.path("cassette");
    for value in ["old", "new"] {
        kafka.produce(&table, &[Record::new(value).keyed("key")]);
        back_up(&format!("{table}|{other}"), &cassette).succeeds();
    }
    ktape(format!("prune {cassette} --include {table} --before end --compact")).succeeds();
    fs::remove_dir_all(format!("{cassette}/index")).unwrap();
    ktape(format!("repair {cassette}")).succeeds();
    assert_eq!(ktape(format!("cat {cassette} --include {table}")).succeeds().lines(), ["new"]);
}
