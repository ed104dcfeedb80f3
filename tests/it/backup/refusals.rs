//! What is refused before anything is written, with the way out.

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
