//! State that cannot be trusted is refused, with advice, and nothing is counted on top of it.

use super::*;

/// One that has counted a sentence, and has another waiting.
fn begun() -> App<'static> {
    let app = App::new(kafka(), 1, 1);
    app.write(&["one"]);
    app.count("--until now").succeeds();
    app.write(&["one"]);
    app
}

#[track_caller]
fn assert_refused(app: &App<'_>, flags: &str, cause: &str) {
    app.count(&format!("--until now {flags}")).fails(1, &[cause, "ktape count reset"]);
    app.assert_counts(&[("one", 1)]);
}

#[test]
fn a_missing_input_is_named_and_nothing_is_created() {
    let app = App { input: unique("missing"), output: unique("word-count"), ..App::new(kafka(), 1, 1) };
    app.count("").fails(1, &[&app.input, "--create-topic"]);
    let topics = kafka().judge("list");
    assert!(!topics.iter().any(|topic| topic.starts_with(&app.id) || [&app.input, &app.output].contains(&topic)));
}

#[test]
fn internal_topics_of_the_wrong_shape_are_refused() {
    for (suffix, shape, cause) in [
        ("changelog", "1 cleanup.policy=delete", "cleanup.policy=compact"),
        ("repartition", "1 retention.ms=60000", "retention.ms=-1"),
        ("changelog", "3 cleanup.policy=compact", "partitions"),
    ] {
        let app = App::new(kafka(), 1, 1);
        kafka().judge(format!("create {}-{suffix} {shape}", app.id));
        app.count("--until now").fails(1, &[&format!("{}-{suffix}", app.id), cause]);
    }
}

#[test]
fn a_changed_split_is_refused() {
    assert_refused(&begun(), "--split space", "--split words");
}

#[test]
fn offsets_with_no_changelog_are_refused() {
    let app = begun();
    kafka().judge(format!("delete {}-changelog", app.id));
    assert_refused(&app, "", "is gone");
    kafka().judge(format!("create {}-changelog 1 cleanup.policy=compact", app.id));
    assert_refused(&app, "", "the changelog has 0");
}

#[test]
fn offsets_that_another_program_moved_are_refused() {
    let app = begun();
    kafka().judge(format!("commit {} {} 0 0", app.id, app.input));
    assert_refused(&app, "", "another program");
}
