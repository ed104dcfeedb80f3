//! Any bytes as a partition of a kcr cassette, of either version. All that the scan counts must be readable.
#![no_main]

use std::fs;

libfuzzer_sys::fuzz_target!(|lines: &[u8]| {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("t-0"), lines).unwrap();
    let version = if lines.len().is_multiple_of(2) { "2.0" } else { "0.1" };
    fs::write(folder.path().join("t.manifest"), format!("topic:t\nversion:{version}")).unwrap();
    if let Ok((promised, found)) = ktape_fuzz::read(folder.path()) {
        assert_eq!(found, promised);
    }
});
