//! Any bytes as one seal of a real cassette of format 1.
#![no_main]

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use serde_json::Value;
use tempfile::TempDir;

const SAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/samples/cassette-v1/cassette/.");

/// A copy of the sample, and the first seal of its first partition.
static COPY: LazyLock<(TempDir, PathBuf)> = LazyLock::new(|| {
    let folder = tempfile::tempdir().unwrap();
    assert!(Command::new("cp").args(["-R", SAMPLE]).arg(folder.path()).status().unwrap().success());
    let entries = |path: PathBuf| fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path());
    let topic = entries(folder.path().join("topics")).min().unwrap();
    let seal = entries(topic.join("0")).filter(|path| path.to_string_lossy().ends_with(".json")).min().unwrap();
    (folder, seal)
});

libfuzzer_sys::fuzz_target!(|seal: &[u8]| {
    fs::write(&COPY.1, with_right_checksum(seal).unwrap_or(seal.to_vec())).unwrap();
    let _ = ktape_fuzz::read(COPY.0.path());
});

fn with_right_checksum(seal: &[u8]) -> Option<Vec<u8>> {
    let mut fields: Value = serde_json::from_slice(seal).ok()?;
    fields.as_object_mut()?.remove("checksum");
    fields.sort_all_objects();
    fields["checksum"] = crc_fast::crc32_iscsi(fields.to_string().as_bytes()).into();
    Some(fields.to_string().into())
}
