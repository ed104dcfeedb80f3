//! What is refused before anything is written, with the way out.

use std::fs;

use serde_json::Value;

use super::*;

fn recorded(folder: &Folder) -> (String, String) {
    let (topic, cassette) = (kafka().topic_with("orders", 2, &numbered(10, 2)), folder.path("cassette"));
    back_up(&topic, &cassette).succeeds();
    (topic, cassette)
}

/// Changes a document, and gives it the checksum that `docs/cassette.md` describes.
fn rewrite(path: &std::path::Path, from: &str, to: &str) {
    let mut fields: Value = serde_json::from_str(&fs::read_to_string(path).unwrap().replace(from, to)).unwrap();
    fields.as_object_mut().unwrap().remove("checksum");
    fields.sort_all_objects();
    fields["checksum"] = crc_fast::checksum(crc_fast::CrcAlgorithm::Crc32Iscsi, fields.to_string().as_bytes()).into();
    fs::write(path, fields.to_string()).unwrap();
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
    folder.write("cassette/cassette.json", r#"{"format_version":2}"#);
    let before = snapshot(&cassette);
    for verb in [&format!("record -t {topic} --cassette"), "restore", "verify", "prune --before end"] {
        run(format!("{verb} {cassette}")).fails(1, &["format version 2", "upgrade"]);
    }
    assert_eq!(snapshot(&cassette), before);
}

#[test]
fn a_name_that_points_outside_the_cassette_is_refused() {
    for (files, suffix) in [("runs", ".json"), ("topics", "topic.json"), ("topics", ".start.json")] {
        let (folder, copy) = (Folder::new(), unique("copy"));
        let (topic, cassette) = recorded(&folder);
        let file = &files_under(format!("{cassette}/{files}"), suffix)[0];
        rewrite(file, &topic, &topic);
        run(format!("verify {cassette}")).succeeds();
        rewrite(file, &topic, "../../outside");
        let before = snapshot(folder.root());
        for verb in
            [&format!("record -t {topic} --cassette"), &format!("restore --topic-map *={copy}"), "prune --before end"]
        {
            run(format!("{verb} {cassette}")).fails(1, &[file.to_str().unwrap()]);
        }
        assert_eq!(snapshot(folder.root()), before);
        assert!(!kafka().has_topic(&copy));
    }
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
