//! Encrypted cassettes, with keys from the real `age-keygen`.

use std::fs;
use std::process::Command;

use super::*;

pub struct Key {
    pub file: String,
    pub public: String,
    secret: String,
}

pub fn new_key(folder: &Folder, name: &str) -> Key {
    let file = folder.path(name);
    output_of(Command::new("age-keygen").args(["-o", &file]));
    let public = String::from_utf8(output_of(Command::new("age-keygen").args(["-y", &file]))).unwrap();
    let secret = fs::read_to_string(&file).unwrap().lines().last().unwrap().to_owned();
    Key { file, public: public.trim().to_owned(), secret }
}

#[test]
fn no_record_is_readable_in_an_encrypted_cassette_and_only_reading_records_needs_the_key() {
    let (kafka, folder) = (kafka(), Folder::new());
    let (key, cassette, topic) = (new_key(&folder, "key"), folder.path("cassette"), kafka.topic("orders", 2, &[]));
    // Random bytes would survive compression as they are.
    let secret = |seed| hex::encode(noise(seed, 40));
    let record =
        |seed: u64| Record::new(noise(seed, 2000)).keyed(noise(seed + 100, 2000)).with_header(&secret(0)[..60], "v");
    let records: Vec<_> =
        (0..12).map(|seed| record(seed).at(EPOCH_MS + seed as i64).in_partition(seed as i32 % 2)).collect();
    kafka.produce(&topic, &records[..4]);
    back_up(&topic, &cassette).args(["--encrypt-to", &key.public]).succeeds();

    // With no flag and no secret: a run that crashes, and one that takes over what it left.
    kafka.produce(&topic, &records[4..8]);
    let recorder = listening(run(format!("record -t {topic} --cassette {cassette}")));
    wait_for_cassette(&cassette, 8);
    recorder.stop(Signal::KILL);
    kafka.produce(&topic, &records[8..]);
    back_up(&topic, &cassette).succeeds();
    for (path, stored) in snapshot(&cassette) {
        let unpacked = zstd::decode_all(&stored[..]).unwrap_or_default();
        let parts = records
            .iter()
            .flat_map(|record| [&record.key.as_ref().unwrap()[..16], &record.value.as_ref().unwrap()[..16]]);
        for part in parts.chain([&secret(0).as_bytes()[..16]]) {
            assert!([&stored, &unpacked].iter().all(|bytes| memchr::memmem::find(bytes, part).is_none()), "{path:?}");
        }
    }
    ktape(format!("verify {cassette}")).succeeds().said(&["checksums were checked"]);
    assert_eq!(
        ktape(format!("prune {cassette} --before 2024-01-01T00:00:00.004Z --json")).succeeds().json()["records"],
        4
    );
    assert!(ktape(format!("info {cassette}")).succeeds().text().contains(&key.public));

    let copy = unique("copy");
    run(format!("restore {cassette} --topic-map *={copy} --identity {}", key.file)).succeeds();
    assert_same(&kafka.dump(&copy), &records[4..]);
    run(format!("verify {cassette} --against-cluster --topic-map *={copy}"))
        .env("KTAPE_IDENTITY", &key.secret)
        .succeeds();
}

#[test]
fn each_run_s_recipients_decide_who_reads_its_records() {
    let (kafka, folder, records) = (kafka(), Folder::new(), numbered(30, 1));
    let [old, new, spare] = ["old", "new", "spare"].map(|name| new_key(&folder, name));
    let (cassette, topic) = (folder.path("cassette"), kafka.topic("orders", 1, &[]));
    let list = folder.write(
        "recipients",
        format!("\u{feff}# the team\r\n{}\r\n\r\n {} \r\n", new.public, spare.public.to_uppercase()),
    );
    for (night, flags) in
        records.chunks(10).zip([vec!["--encrypt-to", &old.public], vec!["--encrypt-to", &list], vec![]])
    {
        kafka.produce(&topic, night);
        back_up(&topic, &cassette).args(flags).succeeds();
    }
    let cat = |flags: String| ktape(format!("cat {cassette} {flags}"));
    assert_eq!(cat(format!("--identity {} --identity {}", old.file, new.file)).succeeds().lines(), texts(&records));
    assert_eq!(cat(format!("--identity {} --from offset:10", spare.file)).succeeds().lines(), texts(&records[10..]));
    assert_eq!(cat(format!("--identity {}", old.file)).fails(1, &["another key"]).stdout, b"");
}

#[test]
fn a_wrong_key_is_refused_before_anything_is_written_and_is_never_shown() {
    let (kafka, folder, copy) = (kafka(), Folder::new(), unique("copy"));
    let [key, other] = ["key", "other"].map(|name| new_key(&folder, name));
    let topic = kafka.topic_with("table", 1, &[Record::new("v").keyed("k")]);
    kafka.judge(format!("configure {topic} cleanup.policy=compact"));
    let [encrypted, plain, new] = ["encrypted", "plain", "new"].map(|name| folder.path(name));
    back_up(&topic, &encrypted).args(["--encrypt-to", &key.public]).succeeds();
    back_up(&topic, &plain).succeeds();
    let (before, restore) = (snapshot(folder.root()), format!("restore {encrypted} --topic-map *={copy}"));
    let record =
        |cassette: &str, recipient: &str| format!("record -t {topic} --cassette {cassette} --encrypt-to {recipient}");
    for (line, status, phrase) in [
        (restore.clone(), 1, "--identity"),
        (format!("{restore} --identity {}", other.file), 1, "another key"),
        (format!("{restore} --identity {}", key.public), 2, "a public key"),
        (format!("{restore} --identity {}", &key.secret[..50]), 2, "not a secret key"),
        (format!("{restore} --identity {}", &key.secret[5..]), 2, "neither a key nor a file"),
        (format!("prune {encrypted} --before end --compact"), 1, "--identity"),
        (record(&new, &key.secret), 2, "a secret key"),
        (record(&new, &key.file), 2, "a secret key"),
        (record(&new, &key.public[..40]), 2, "not a public key"),
        (record(&plain, &key.public), 1, "not encrypted"),
    ] {
        let refused = run(format!("{line} --json")).fails(status, &[phrase]);
        let said = format!("{}{}", refused.stderr, refused.text()).to_uppercase();
        assert!(![&key, &other].iter().any(|key| said.contains(&key.secret[20..40])), "{line}");
    }
    assert_eq!(snapshot(folder.root()), before);
    assert!(!kafka.has_topic(&copy));
}

#[test]
fn the_manual_s_recipe_reads_a_partition_with_common_tools_alone() {
    let (kafka, folder, records) = (kafka(), Folder::new(), numbered(400, 2));
    let manual = fs::read_to_string(project_path("docs/cassette.md")).unwrap();
    let recipe = manual.split_once("```bash\n").unwrap().1.split_once("```").unwrap().0;
    let (key, topic) = (new_key(&folder, "backup.key"), kafka.topic("orders", 2, &[]));
    let cassettes = [("plain", String::new()), ("encrypted", format!("--encrypt-to {}", key.public))];
    let recorders = cassettes.each_ref().map(|(name, flags)| {
        listening(run(format!("record -t {topic} --seal-interval 20ms --cassette {} {flags}", folder.path(name))))
    });
    for (count, some) in (1..).zip(records.chunks(20)) {
        kafka.writer(&topic, &[["compression.type=none", "compression.type=gzip"][count % 2]]).batch(some);
        cassettes.iter().for_each(|(name, _)| wait_for_cassette(&folder.path(name), 20 * count));
    }
    for ((name, _), recorder) in cassettes.iter().zip(recorders) {
        recorder.stop(Signal::INT).exited(0);
        let pruned = ktape(format!("prune {} -p 1 --before offset:15 --json", folder.path(name))).succeeds().json();
        let script = recipe.replace(
            "cassette=my-cassette topic=orders partition=0",
            &format!("cassette={name} topic={topic} partition=1"),
        );
        let script = script.replace("kafka-dump-log.sh", &format!("{} tool dump-log", project_path("tools/kafka")));
        let dump = output_of(Command::new("bash").args(["-euo", "pipefail", "-c", &script]).current_dir(folder.root()));
        let dump = String::from_utf8(dump).unwrap();
        let values: Vec<_> = dump.lines().filter_map(|line| Some(line.split_once(" payload: ")?.1)).collect();
        let expected: Vec<_> = records.iter().filter(|record| record.partition == 1).map(Record::text).collect();
        assert_eq!(values, expected[pruned["records"].as_u64().unwrap() as usize..]);
    }
}
