//! `ktape cat`.

use crate::support::*;

#[test]
fn text_is_one_value_a_line_with_the_key_if_asked() {
    let kafka = kafka();
    let records = [Record::new("één").keyed("a"), Record::new("").keyed("b"), Record::new("tab\there").keyed("c")];
    let topic = kafka.topic_with("text", 1, &records);
    let cat = |flags: &[&str]| kafka.ktape(format!("cat --topic {topic}")).args(flags).succeeds();
    assert_eq!(cat(&[]).text(), "één\n\ntab\there\n");
    assert_eq!(cat(&["--print-key"]).text(), "a\téén\nb\t\nc\ttab\there\n");
    assert_eq!(cat(&["--print-key", "--key-separator", " : ", "--max-records", "1"]).text(), "a : één\n");
    assert_eq!(cat(&["--key-separator", r"\t\x3d\n", "--max-records", "1"]).text(), "a\t=\néén\n");
    assert_eq!(cat(&["--format", "raw"]).text(), "ééntab\there");
}

#[test]
fn values_can_be_shown_as_longs_or_in_hex() {
    let kafka = kafka();
    let cassette = kafka.cassette_of(1, &[258_i64, -1].map(|number| Record::new(number.to_be_bytes())));
    assert_eq!(ktape(format!("cat {cassette} --value-format long")).succeeds().lines(), ["258", "-1"]);
    let hex = ktape(format!("cat {cassette} --value-format hex")).succeeds();
    assert_eq!(hex.lines(), ["0000000000000102", "ffffffffffffffff"]);
}

#[test]
fn json_has_the_documented_form() {
    let kafka = kafka();
    let mut record = Record::new([0, 1, 2, 255]).keyed("k1").at(1_700_000_000_000).with_header("a", "1");
    record.headers.push(("a".to_owned(), None));
    let topic = kafka.topic_with("json", 1, &[record]);
    let rest = r#""partition":0,"offset":0,"timestamp":1700000000000,"key":"k1","value":{"base64":"AAEC/w=="},"headers":[["a","1"],["a",null]]"#;
    let printed = kafka.ktape(format!("cat -t {topic} --format json")).succeeds();
    assert_eq!(printed.text(), format!("{{\"topic\":\"{topic}\",{rest}}}\n"));
}

#[test]
fn grep_keeps_the_records_that_match() {
    let cassette = kafka().cassette_of(1, &numbered(30, 1));
    let cat = |flags| ktape(format!("cat {cassette} --grep record.*7$ {flags}")).succeeds();
    assert_eq!(cat("").lines(), ["record 7", "record 17", "record 27"]);
    assert_eq!(cat("--max-records 2").lines(), ["record 7", "record 17"]);
}

#[test]
fn following_prints_new_records_until_a_signal() {
    let (kafka, records) = (kafka(), numbered(2, 1));
    let topic = kafka.topic_with("follow", 1, &records[..1]);
    let mut cat = kafka.ktape(format!("cat -t {topic} --follow")).spawn();
    cat.wait_for_stdout("record 0\n");
    kafka.produce(&topic, &records[1..]);
    cat.wait_for_stdout("record 1\n");
    assert_eq!(cat.stop(Signal::INT).exited(0).lines(), texts(&records));
}

#[test]
fn following_ends_at_max_records_or_after_a_silence() {
    let kafka = kafka();
    let follow = |flags| kafka.ktape(format!("cat -t {} --follow {flags}", kafka.awkward("manifest"))).succeeds();
    assert_eq!(follow("--max-records 10").lines().len(), 10);
    assert_eq!(follow("--from end --timeout 300ms").text(), "");
}

#[test]
fn a_closed_pipe_ends_quietly() {
    let kafka = kafka();
    let cat = kafka.ktape(format!("cat -t {} --follow", kafka.awkward("tiny-batches")));
    let run = cat.in_shell("\"$@\" | head -n 1").succeeds();
    assert_eq!((run.lines().len(), run.stderr.as_str()), (1, ""));
}

#[test]
fn output_that_cannot_be_written_is_a_failure() {
    let kafka = kafka();
    let cat = kafka.ktape(format!("cat -t {}", kafka.awkward("manifest")));
    cat.in_shell("\"$@\" >/dev/full").fails(1, &["no space"]);
}

#[test]
fn control_characters_are_escaped_on_a_terminal_only() {
    let text = "red\x1b[31m bell\x07 csi\u{9b}";
    let cassette = kafka().cassette_of(1, &[Record::new(text).keyed(text)]);
    let cat = |flags| ktape(format!("cat {cassette} {flags}"));
    assert_eq!(cat("").succeeds().lines(), [text]);
    for flags in ["--print-key", "--format json", "--format raw"] {
        let shown = cat(flags).in_shell("script --quiet --return --command \"${*@Q}\" /dev/null").succeeds();
        assert!(shown.text().contains("bell"), "{}", shown.text());
        assert!(!shown.text().contains(['\x07', '\u{9b}']) && !shown.text().contains("red\x1b"), "{:?}", shown.text());
    }
}
