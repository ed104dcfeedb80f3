//! `ktape demo`, which needs no broker.

use crate::support::*;

#[test]
fn it_draws_both_rhythms_and_prints_the_real_commands() {
    let folder = Folder::new();
    let demo = ktape("demo").in_folder(folder.root()).env("TMPDIR", folder.root()).succeeds();
    assert!(demo.lines().iter().filter(|line| line.contains('█')).count() >= 2, "{}", demo.text());
    for words in ["identical", "ktape record", "ktape play"] {
        assert!(demo.text().contains(words), "no {words:?} in:\n{}", demo.text());
    }
}

#[test]
fn it_takes_its_traffic_from_a_file() {
    let folder = Folder::new();
    let file = folder.write("poem.txt", "\u{feff}zebras graze\r\n\r\nzebras doze");
    let demo = ktape(format!("demo {file}")).in_folder(folder.root()).env("TMPDIR", folder.root()).succeeds();
    assert!(demo.text().contains("zebras"), "{}", demo.text());
}

#[test]
fn a_missing_or_empty_file_is_named() {
    let folder = Folder::new();
    for file in [folder.path("missing.txt"), folder.write("empty.txt", "")] {
        ktape(format!("demo {file}")).in_folder(folder.root()).fails(1, &[&file]);
    }
}
