//! What every verb reports: notes, losses, failures and the exit status.

use serde_json::json;

use crate::support::*;

/// A kcr cassette whose last line is cut off, which is a loss.
fn cut_off() -> String {
    project_path("tests/samples/kcr/constructed/cut-off/kcr-weather-20231114-221320")
}

#[test]
fn a_note_is_printed_and_is_in_the_json() {
    let verified = ktape(format!("verify {} --json", cut_off())).fails(3, &["note: kcr's format has no checksums"]);
    let notes = verified.json()["notes"].to_string();
    assert_eq!(notes.matches("no checksums").count(), 1, "{notes}");
}

#[test]
fn a_failure_is_a_json_object() {
    let folder = Folder::new();
    let taken = folder.write("taken.avro", "");
    let failed = ktape(format!("export {} --format avro -o {taken} --json", cut_off())).fails(1, &["exists"]);
    let error = &failed.json()["error"];
    assert_eq!((&error["kind"], &error["hints"]), (&json!("failed"), &json!(["remove it, or choose another name"])));
    assert_eq!(error["message"], format!("{taken} exists; remove it, or choose another name"));

    let refused = ktape("export --json --no-such-flag").fails(2, &["--no-such-flag"]).json();
    assert_eq!(refused["error"]["kind"], "usage");
    assert_eq!(refused["error"]["cause"], "unexpected argument '--no-such-flag' found");
}

#[test]
fn a_closed_stdout_does_not_hide_a_loss() {
    for verb in ["cat", "verify --json", "export --format avro -o -"] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output = ktape(format!("{verb} {}", cut_off())).into_command().stdout(writer).output().unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(3) && stderr.contains("lost: weather/"), "{verb}: {stderr}");
    }
}

#[test]
fn a_failed_run_still_names_its_losses() {
    ktape(format!("cat {} --value-format long", cut_off())).fails(1, &["lost: weather/", "a long has 8"]);
}

#[test]
fn too_many_partitions_for_a_cassette_are_refused_by_line() {
    let lines = ["a", "b"].map(|topic| json!({"topic": topic, "partition": 5000, "value": "x"}).to_string());
    let sending = ktape(format!("send --cassette {} --format json", Cassette::blank()));
    sending.stdin(lines.join("\n")).fails(1, &["line 2", "10000"]);
}
