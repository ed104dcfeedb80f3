//! What is counted, and what the output looks like.

use std::process::Command;

use serde_json::{Value, json};

use super::*;

#[test]
fn kafkas_console_consumer_prints_the_example() {
    let app = App { output: unique("word-count"), ..App::new(kafka(), 1, 1) };
    let mut counter = app.count("").spawn();
    counter.wait_for_stderr("counting the words");
    kafka().ktape(format!("send -t {}", app.input)).stdin("Hello kafka streams\nHello world\n").succeeds();
    let flags = "--from-beginning --max-messages 5 --isolation-level read_committed --property print.key=true";
    let printed = output_of(
        Command::new(project_path("tools/kafka"))
            .args(["tool", "console-consumer", "--bootstrap-server", &kafka().bootstrap, "--topic", &app.output])
            .args(flags.split(' '))
            .args(["--property", "key.separator= : "])
            .args(["--value-deserializer", "org.apache.kafka.common.serialization.LongDeserializer"]),
    );
    let expected = "hello : 1\nkafka : 1\nstreams : 1\nhello : 2\nworld : 1\n";
    assert!(printed.ends_with(expected.as_bytes()), "{}", printed.escape_ascii());
    let cat = kafka().ktape(format!("cat -t {} --print-key --value-format long", app.output));
    assert_eq!(cat.args(["--key-separator", " : "]).succeeds().text(), expected);
    counter.stop(Signal::INT).exited(0).said(&["counted 5 words"]);
    assert_eq!(kafka().committed(&app.id, &app.input), [(0, 2)].into());
}

#[test]
fn the_quickstart_works_when_the_reader_is_there_before_the_output() {
    let app = App { output: unique("word-count"), ..App::new(kafka(), 1, 1) };
    app.write(&["Hello hello"]);
    let mut cat = kafka().ktape(format!("cat -t {} --follow --print-key --value-format long", app.output)).spawn();
    cat.wait_for_stderr("waiting");
    app.count("--until now").succeeds();
    cat.wait_for_stdout("hello\t1\nhello\t2\n");
}

#[test]
fn the_sample_comes_out_as_from_kafka_streams() {
    let lines = |name| {
        let text = std::fs::read_to_string(project_path(&format!("tests/samples/word-count/{name}.jsonl"))).unwrap();
        text.split_terminator('\n').map(|line| serde_json::from_str(line).unwrap()).collect::<Vec<Value>>()
    };
    let app = App::new(kafka(), 1, 7);
    app.write(&lines("sentences").iter().map(|line| line.as_str().unwrap()).collect::<Vec<_>>());
    app.count("--split space --until now").succeeds();
    let record = |line: &Value| {
        let count = Record::new(line["count"].as_i64().unwrap().to_be_bytes());
        count.keyed(line["word"].as_str().unwrap()).in_partition(line["partition"].as_i64().unwrap() as i32)
    };
    assert_same(&kafka().dump(&app.output), &lines("streams-output").iter().map(record).collect::<Vec<_>>());
}

#[test]
fn words_are_unicode_words_in_lower_case_and_a_later_run_carries_on() {
    let app = App::new(kafka(), 1, 1);
    app.write(&["Hello, world!", "", "CAFÉ don't"]);
    app.count("--until now").succeeds();
    app.write(&["«hello»"]);
    assert_eq!(app.count("--until now --json").succeeds().json()["words"], 1);
    app.assert_counts(&[("hello", 1), ("world", 1), ("café", 1), ("don't", 1), ("hello", 2)]);
}

#[test]
fn latest_gives_one_record_for_each_changed_word_with_its_last_headers() {
    let app = App::new(kafka(), 1, 1);
    let sentence = Record::new("b a b b").with_header("from", "first");
    kafka().produce(&app.input, &[sentence]);
    app.count("--until now --emit latest").succeeds();
    let count = |word: &str, count: i64| Record::new(count.to_be_bytes()).keyed(word).with_header("from", "first");
    assert_same(&kafka().dump(&app.output), &[count("b", 3), count("a", 1)]);
}

#[test]
fn no_record_stops_it() {
    let input = kafka().topic("sentences", 1, &["max.message.bytes=8388608"]);
    let app = App { input, ..App::new(kafka(), 1, 1) };
    let records = [
        Record { value: None, ..Record::new("") },
        Record::new(b"bad\xffbyte".as_slice()),
        Record::new(format!("before {} after", "x".repeat(2 << 20))),
        Record::new("drowned").with_header("bulk", vec![0; 2 << 20]),
        Record::new("ab ".repeat(30_000)),
        Record::new("last"),
    ];
    kafka().produce(&app.input, &records);
    let run = app.count("--split space --until now --json").fails(3, &["offset 2", "offset 3", "1 null value"]).json();
    assert_eq!([&run["null_values"], &run["passed_over"], &run["words"]], [1, 2, 30_004]);
    let mut expected = vec![("bad\u{fffd}byte", 1), ("before", 1), ("after", 1)];
    expected.extend((1..=30_000).map(|count| ("ab", count)).chain([("last", 1)]));
    app.assert_counts(&expected);
    app.count("--split space --until now").succeeds();
}

#[test]
fn added_partitions_are_picked_up() {
    let mut app = App::new(kafka(), 2, 3);
    let counter = app.count("").spawn();
    app.say(50);
    app.assert_exact();
    kafka().judge(format!("grow {} 4", app.input));
    app.say(200);
    app.assert_exact();
    counter.stop(Signal::TERM).exited(0);
    assert_eq!(kafka().committed(&app.id, &app.input).len(), 4);
    assert_eq!(kafka().partitions(&format!("{}-changelog", app.id)).len(), 2);
    let lists = kafka().partitions(&format!("{}-repartition", app.id));
    assert!(lists.iter().all(|partition| partition.start > 0), "counted lists were not purged: {lists:?}");
}

#[test]
fn it_counts_over_tls_with_a_login() {
    let mut app = App::new(kafka(), 2, 1);
    let (user, password, folder) = (variable("KAFKA_USER"), variable("KAFKA_PASSWORD"), variable("KAFKA_DIR"));
    let login = format!("--sasl-mechanism SCRAM-SHA-512 --sasl-username {user} --sasl-password {password}");
    let flags = format!("--security-protocol SASL_SSL {login} -X ssl.ca.location={folder}/ca.pem");
    let counter = Ktape::at(&variable("KAFKA_SASL_SSL"), app.line(&flags)).spawn();
    app.wait_for_shares(&["4"]);
    app.say(50);
    app.assert_exact();
    counter.stop(Signal::INT).exited(0);
}

#[test]
fn top_is_the_same_from_the_changelog_and_from_a_cassette() {
    let app = App::new(kafka(), 2, 1);
    app.write(&["tape deck tape", "Reel tape deck"]);
    app.action("top").fails(1, &["no counts", "run the word count"]);
    app.count("--until now").succeeds();
    let top = json!([{"word": "tape", "count": 3}, {"word": "deck", "count": 2}]);
    let expected = json!({"top": top, "words": 6, "vocabulary": 3, "notes": []});
    assert_eq!(app.action("top -n 2 --json").succeeds().json(), expected);
    let cassette = kafka().record(&app.input);
    assert_eq!(ktape(format!("count top --cassette {cassette} -n 2 --json")).succeeds().json(), expected);
    assert_eq!(app.action("top -n 1").succeeds().lines(), [format!("3 {} tape", "█".repeat(40))]);
}

#[test]
fn reset_needs_a_yes_and_a_stopped_application() {
    let (app, kafka) = (App::new(kafka(), 1, 1), kafka());
    let changelog = format!("{}-changelog", app.id);
    app.write(&["again"]);
    let counter = app.count("").spawn();
    app.wait_for_shares(&["2"]);
    wait_until("the count", || !app.counts().is_empty());
    app.action("reset --yes").fails(1, &["is running", "stop it"]);
    counter.stop(Signal::INT).exited(0);
    app.action("reset").fails(2, &[&changelog, "nothing was deleted", "--yes"]);
    assert!(kafka.has_topic(&changelog));

    app.action("reset --yes").succeeds();
    assert!(!kafka.has_topic(&changelog));
    app.count("--until now").succeeds();
    app.assert_counts(&[("again", 1), ("again", 1)]);
}
