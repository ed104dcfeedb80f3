//! `ktape audio`: files, streams and devices.

mod devices;
mod files;
mod layouts;
mod streams;
pub mod virtual_devices;

use std::fs;

use crate::support::{Record, project_path};

/// Seeded bytes, none of them 0, so that they stand out from silence.
pub fn noise(seed: u64, bytes: usize) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..bytes).map(|_| random.u8(1..)).collect()
}

/// The values, end to end.
pub fn joined(records: &[Record]) -> Vec<u8> {
    records.iter().flat_map(|record| record.value.clone().unwrap_or_default()).collect()
}

pub fn sample_path(name: &str) -> String {
    project_path(&format!("tests/samples/{name}"))
}

pub fn sample(name: &str) -> Vec<u8> {
    fs::read(sample_path(name)).unwrap()
}

/// The records of one run of the real connector.
pub fn connector_records(name: &str) -> Vec<Record> {
    let lines = String::from_utf8(sample(&format!("connect/{name}.jsonl"))).unwrap();
    lines.lines().map(|line| Record::from_dump(&serde_json::from_str(line).unwrap())).collect()
}

pub fn has_run(recording: &[u8], sound: &[u8]) -> bool {
    memchr::memmem::find(recording, sound).is_some()
}

/// Asserts that the recording is silence, then `sound` unbroken, then silence.
#[track_caller]
pub fn assert_only(recording: &[u8], sound: &[u8]) {
    let start = recording.iter().position(|byte| *byte != 0).expect("only silence");
    let heard = &recording[start..=recording.iter().rposition(|byte| *byte != 0).unwrap()];
    let same = heard.iter().zip(sound).take_while(|(heard, sent)| heard == sent).count();
    assert!(heard == sound, "{} bytes for {}, the same up to {same}", heard.len(), sound.len());
}
