//! What is refused before anything is written, with the way out.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::{DescribeConfigsRequest, OffsetFetchRequest};

use super::*;

fn recorded(folder: &Folder) -> (String, String) {
    let (topic, cassette) = (kafka().topic_with("orders", 2, &numbered(10, 2)), folder.path("cassette"));
    back_up(&topic, &cassette).succeeds();
    (topic, cassette)
}

#[test]
fn a_missing_bucket_wrong_keys_or_a_dead_endpoint_is_named() {
    let (topic, cassette) = (kafka().topic("orders", 1, &[]), s3().url("refused"));
    for verb in [format!("record -t {topic} --until now --cassette"), "verify".into()] {
        run(format!("{verb} s3://no-such-bucket/cassette")).fails(1, &["no such bucket"]);
        let wrong = run(format!("{verb} {cassette}")).env("AWS_SECRET_ACCESS_KEY", "wrong-secret");
        assert!(!wrong.fails(1, &["403", "credentials", "AWS_"]).stderr.contains("wrong-secret"));
    }
    ktape(format!("verify {cassette}")).fails(1, &["cannot reach the store", "endpoint"]);
    run(format!("verify {cassette}")).fails(1, &["nothing there"]);
    run("verify ftp://bucket/cassette").fails(2, &["s3://"]);
    assert!(!run("verify s3://key:hidden@bucket/cassette").fails(2, &["environment"]).stderr.contains("hidden"));
}

#[test]
fn a_newer_format_is_refused_by_every_verb() {
    let folder = Folder::new();
    let (topic, cassette) = recorded(&folder);
    folder.write("cassette/cassette.json", r#"{"format_version":3}"#);
    let before = snapshot(&cassette);
    for verb in [&format!("record -t {topic} --cassette"), "restore", "verify", "prune --before end"] {
        run(format!("{verb} {cassette}")).fails(1, &["format version 3", "upgrade"]);
    }
    assert_eq!(snapshot(&cassette), before);
}

#[test]
fn an_unfit_target_stops_the_whole_restore() {
    let (kafka, folder) = (kafka(), Folder::new());
    let ((first, cassette), (second, _)) = (recorded(&folder), recorded(&folder));
    let (fresh, full, narrow) =
        (unique("fresh"), kafka.topic_with("full", 2, &numbered(1, 1)), kafka.topic("narrow", 1, &[]));
    let restore =
        |target: &str| run(format!("restore {cassette} --topic-map {first}={fresh} --topic-map {second}={target}"));
    restore(&full).fails(1, &[&full, "--resume"]);
    restore(&full).args(["--resume"]).args(["--until", "beginning"]).fails(1, &[&full]);
    restore(&narrow).fails(1, &[&narrow, "partition"]);
    restore(&fresh).fails(2, &[&first, &second]);
    assert!(!kafka.has_topic(&fresh));
    assert_eq!((kafka.written(&full), kafka.written(&narrow)), (1, 0));
}

#[test]
fn a_restore_that_retention_would_wipe_out_is_refused() {
    let (kafka, folder, copy) = (kafka(), Folder::new(), unique("copy"));
    let (_, cassette) = recorded(&folder);
    let restore = format!("restore {cassette} --topic-map *={copy} --topic-config retention.ms=86400000");
    run(restore).fails(1, &["retention", "--topic-config"]);
    assert!(!kafka.has_topic(&copy));
}

#[test]
fn a_live_group_is_refused() {
    let (kafka, folder, group, copy) = (kafka(), Folder::new(), unique("readers"), unique("copy"));
    let (topic, cassette) = recorded(&folder);
    kafka.judge(format!("commit {group} {topic} 0 3"));
    back_up(&topic, &cassette).succeeds();
    let _member = kafka.join(&group, &topic);
    run(format!("restore {cassette} --topic-map *={copy} --all-groups")).fails(1, &[&group, "stop"]);
    assert!(!kafka.has_topic(&copy));
}

#[test]
fn settings_that_the_backup_could_not_read_are_not_guessed() {
    let (kafka, folder, copy, records) = (kafka(), Folder::new(), unique("copy"), numbered(4, 1));
    let (topic, cassette, proxy) = (kafka.topic_with("orders", 1, &records), folder.path("cassette"), kafka.proxy());
    proxy.edit::<DescribeConfigsRequest>(|answer| {
        answer.results[0].error_code = ResponseError::TopicAuthorizationFailed.code();
    });
    proxy.ktape(format!("record -t {topic} --until now --cassette {cassette}")).run().said(&["DescribeConfigs"]);
    let (restore, advice) =
        (format!("restore {cassette} --topic-map *={copy}"), format!("--topic-config {copy}:retention.ms=-1"));
    kafka.ktape(&restore).fails(1, &[&topic, &advice]);
    assert!(!kafka.has_topic(&copy));
    kafka.ktape(format!("{restore} {advice}")).succeeds();
    assert_same(&kafka.dump(&copy), &records);
}

#[test]
fn offsets_that_the_last_backup_could_not_update_are_restored_only_on_request() {
    let (kafka, folder, group, copy) = (kafka(), Folder::new(), unique("readers"), unique("copy"));
    let (topic, cassette) = (kafka.topic_with("orders", 1, &numbered(10, 1)), folder.path("cassette"));
    let record = format!("record -t {topic} --until now --cassette {cassette}");
    kafka.judge(format!("commit {group} {topic} 0 3"));
    kafka.ktape(&record).succeeds();
    kafka.judge(format!("commit {group} {topic} 0 8"));
    let proxy = kafka.proxy();
    proxy.edit::<OffsetFetchRequest>(|answer| answer.error_code = ResponseError::GroupAuthorizationFailed.code());
    proxy.ktape(&record).run();

    let restore = |flags: &str| kafka.ktape(format!("restore {cassette} --topic-map *={copy} {flags}"));
    for flags in ["--all-groups", &format!("--group {group}")] {
        restore(flags).fails(1, &[&topic, "out of date", "--allow-stale-groups"]);
    }
    restore("--dry-run").succeeds();
    restore("--all-groups --allow-stale-groups").succeeds().said(&["out of date"]);
    assert_eq!(kafka.committed(&group, &copy), [(0, 3)].into());
}

#[test]
fn a_time_that_compaction_has_erased_is_refused_for_the_exact_ones() {
    let (kafka, folder) = (kafka(), Folder::new());
    let topic = kafka.topic("prices", 1, &["cleanup.policy=compact", "min.cleanable.dirty.ratio=0", "segment.ms=1"]);
    let cassette = folder.path("cassette");
    let write = |key: &str, value: &str| {
        // Two milliseconds after the last, which closes that one's segment.
        let time_ms = now_ms() + 2;
        wait_until("a later time", || now_ms() > time_ms);
        kafka.produce(&topic, &[Record::new(value).keyed(key).at(time_ms)]);
        time_ms
    };
    let night = || kafka.ktape(format!("record -t {topic} --until now --cassette {cassette}")).succeeds();
    write("tea", "first");
    night();
    write("tea", "second");
    let between_ms = write("milk", "only") + 1;
    write("tea", "third");
    write("last", "only");
    wait_until("the cleaner", || kafka.dump(&topic).len() == 3);
    night();

    let restore =
        |until: &str, copy: &str| kafka.ktape(format!("restore {cassette} --until {until} --topic-map *={copy}"));
    let refusal = restore(&between_ms.to_string(), "never").fails(1, &[&topic, "stale values"]).stderr;
    let times: Vec<_> = refusal.split_whitespace().filter(|word| word.ends_with('Z')).collect();
    assert_eq!(times.len(), 2, "{refusal}");
    for (time, expected) in times.into_iter().zip([&["first"][..], &["first", "only", "third", "only"]]) {
        let copy = kafka.topic("copy", 1, &[]);
        restore(time, &copy).succeeds();
        assert_eq!(texts(&kafka.dump(&copy)), expected);
    }
}
