//! Any text as the newest index piece of a real cassette.
#![no_main]

use std::fs;
use std::process::Command;
use std::sync::LazyLock;

use tempfile::TempDir;

const SAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/samples/cassette-v2/cassette/.");
const CHECKSUM_FRAME: [u8; 8] = [0x50, 0x2a, 0x4d, 0x18, 4, 0, 0, 0];

static COPY: LazyLock<TempDir> = LazyLock::new(|| {
    let folder = tempfile::tempdir().unwrap();
    assert!(Command::new("cp").args(["-R", SAMPLE]).arg(folder.path()).status().unwrap().success());
    folder
});

libfuzzer_sys::fuzz_target!(|lines: &[u8]| {
    let newest = fs::read_dir(COPY.path().join("index")).unwrap().map(|file| file.unwrap().path()).min().unwrap();
    let mut piece = [&zstd::bulk::compress(lines, 1).unwrap()[..], &CHECKSUM_FRAME].concat();
    piece.extend(crc_fast::crc32_iscsi(&piece).to_le_bytes());
    fs::write(newest, piece).unwrap();
    let _ = ktape_fuzz::read(COPY.path());
});
