//! Beside Kafka Streams itself, and after it.

use super::*;

/// Seeded sentences with stray spaces, repeated and null headers, and times in no order.
fn awkward_sentences(count: usize) -> Vec<Record> {
    const WORDS: [&str; 10] = ["The", "tape", "TAPE", "", "café", "ΟΔΟΣ", "a\tb", "stop,", "日本語", "İ"];
    let mut random = fastrand::Rng::with_seed(11);
    let sentence = |_| {
        let words: Vec<_> = (0..random.usize(..8)).map(|_| WORDS[random.usize(..WORDS.len())]).collect();
        let header = |_| (["a", "b"][random.usize(..2)].to_owned(), random.bool().then(|| vec![random.u8(..)]));
        let headers = (0..words.len() % 3).map(header).collect();
        Record { headers, ..Record::new(words.join(" ")).at(EPOCH_MS + random.i64(0..100_000)) }
    };
    (0..count).map(sentence).collect()
}

#[test]
fn the_output_equals_that_of_streams_and_taking_over_carries_it_on() {
    let (kafka, sentences) = (kafka(), awkward_sentences(400));
    let theirs = App::new(kafka, 1, 3);
    let ours = App { input: theirs.input.clone(), ..App::new(kafka, 1, 3) };
    kafka.produce(&theirs.input, &sentences[..300]);
    let streams = Streams::start(kafka, &theirs.id, &theirs.input, &theirs.output);
    ours.count("--split space --until now").succeeds();
    let expected = kafka.dump(&ours.output);
    kafka.wait_for_records(&theirs.output, expected.len());
    theirs.count("--take-over").fails(1, &["is running"]);
    drop(streams);
    assert_same(&expected, &kafka.dump(&theirs.output));

    kafka.produce(&theirs.input, &sentences[300..]);
    theirs.wait_for_shares(&[]);
    theirs.count("--until now").fails(1, &["Kafka Streams", "--take-over"]);
    theirs.count("--until now --take-over").succeeds();
    ours.count("--split space --until now").succeeds();
    assert_same(&kafka.dump(&theirs.output), &kafka.dump(&ours.output));
    // The flag may stay in a service's command line.
    assert_eq!(theirs.count("--until now --take-over --json").succeeds().json()["words"], 0);
}

#[test]
fn words_that_streams_has_not_yet_counted_forbid_taking_over() {
    let app = App::new(kafka(), 1, 1);
    let store = format!("{}-KSTREAM-AGGREGATE-STATE-STORE-0000000004", app.id);
    kafka().judge(format!("create {store}-changelog 1 cleanup.policy=compact"));
    kafka().judge(format!("create {store}-repartition 1 retention.ms=-1"));
    app.write(&["cassette"]);
    kafka().produce(&format!("{store}-repartition"), &[Record::new("cassette").keyed("cassette")]);
    kafka().judge(format!("commit {} {} 0 1", app.id, app.input));
    app.count("--until now --take-over").fails(1, &["not yet counted", "drained"]);
    app.assert_counts(&[]);
}
