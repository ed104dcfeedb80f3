//! Cassettes for tests.

use std::cell::RefCell;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::Value;

use super::{Folder, Kafka, Record, files_under, ktape};

/// The flags with which `play` makes an exact copy, at once.
pub const EXACTLY: &str = "--playback-rate 0 --timestamps original";

/// The place of a cassette, in a folder of its own. It displays as its path.
pub struct Cassette(Arc<Folder>);

impl Cassette {
    /// A place where there is no cassette yet.
    pub fn blank() -> Self {
        // The folder lasts until the test ends, so that a cassette may be a temporary in a `format!`.
        thread_local!(static KEPT: RefCell<Vec<Arc<Folder>>> = RefCell::default());
        let folder = Arc::new(Folder::new());
        KEPT.with_borrow_mut(|kept| kept.push(folder.clone()));
        Self(folder)
    }

    /// What `ktape cat` reads from it, with the flags in `window`.
    #[track_caller]
    pub fn records(&self, window: &str) -> Vec<Record> {
        ktape(format!("cat {self} --format json {window}")).succeeds().records()
    }

    pub fn packs(&self) -> Vec<PathBuf> {
        files_under(self.to_string(), ".pack")
    }
}

impl fmt::Display for Cassette {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.0.path("cassette"))
    }
}

impl Kafka {
    /// Records all that the topic holds.
    #[track_caller]
    pub fn record(&self, topic: &str) -> Cassette {
        let cassette = Cassette::blank();
        self.ktape(format!("record -t {topic} --until now --cassette {cassette}")).succeeds();
        cassette
    }

    /// A cassette of these records, from a new topic.
    #[track_caller]
    pub fn cassette_of(&self, partitions: usize, records: &[Record]) -> Cassette {
        self.record(&self.topic_with("source", partitions, records))
    }

    /// Plays the cassette into a new topic with these flags, and gives what the judge finds there.
    #[track_caller]
    pub fn played(&self, cassette: &Cassette, partitions: usize, flags: &str) -> Vec<Record> {
        let target = self.topic("target", partitions, &["max.message.bytes=8388608"]);
        self.ktape(format!("play {cassette} -t {target} {flags}")).succeeds();
        self.dump(&target)
    }
}

impl super::Finished {
    /// Stdout, as the JSON Lines of `cat --format json`.
    #[track_caller]
    pub fn records(&self) -> Vec<Record> {
        self.json_lines().iter().map(from_json_line).collect()
    }
}

fn from_json_line(line: &Value) -> Record {
    let bytes = |field: &Value| match field {
        Value::Null => None,
        Value::String(text) => Some(text.clone().into_bytes()),
        other => Some(BASE64_STANDARD.decode(other["base64"].as_str().unwrap()).unwrap()),
    };
    // Java reads a name that is not UTF-8 in the same lossy way.
    let header = |pair: &Value| (String::from_utf8_lossy(&bytes(&pair[0]).unwrap()).into_owned(), bytes(&pair[1]));
    Record {
        partition: line["partition"].as_i64().unwrap() as i32,
        timestamp: line["timestamp"].as_i64().unwrap(),
        key: bytes(&line["key"]),
        value: bytes(&line["value"]),
        headers: line["headers"].as_array().unwrap().iter().map(header).collect(),
    }
}
