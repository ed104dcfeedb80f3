//! Records as the judge sees them.

use std::fmt;

use serde_json::{Value, json};

/// 2024-01-01T00:00:00Z, from which test timestamps count.
pub const EPOCH_MS: i64 = 1_704_067_200_000;

/// A record without its offset, so that a copy equals its source.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Record {
    pub partition: i32,
    pub timestamp: i64,
    pub key: Option<Vec<u8>>,
    pub value: Option<Vec<u8>>,
    pub headers: Vec<(String, Option<Vec<u8>>)>,
}

impl Record {
    /// As a partition to write to: the one that Java's partitioner picks.
    pub const BY_KEY: i32 = -1;

    /// In partition 0, at [`EPOCH_MS`], with no key.
    pub fn new(value: impl Into<Vec<u8>>) -> Self {
        Self { timestamp: EPOCH_MS, value: Some(value.into()), ..Self::default() }
    }

    pub fn keyed(self, key: impl Into<Vec<u8>>) -> Self {
        Self { key: Some(key.into()), ..self }
    }

    pub fn at(self, timestamp: i64) -> Self {
        Self { timestamp, ..self }
    }

    pub fn in_partition(self, partition: i32) -> Self {
        Self { partition, ..self }
    }

    pub fn with_header(mut self, name: &str, value: impl Into<Vec<u8>>) -> Self {
        self.headers.push((name.to_owned(), Some(value.into())));
        self
    }

    pub fn key_text(&self) -> &str {
        str::from_utf8(self.key.as_ref().expect("a key")).unwrap()
    }

    pub fn text(&self) -> &str {
        str::from_utf8(self.value.as_ref().expect("a value")).unwrap()
    }

    /// Reads a line of `topics dump`.
    pub fn from_dump(line: &Value) -> Self {
        let bytes = |field: &Value| field.as_str().map(|text| hex::decode(text).unwrap());
        let header = |pair: &Value| (pair[0].as_str().unwrap().to_owned(), bytes(&pair[1]));
        Self {
            partition: line["partition"].as_i64().unwrap() as i32,
            timestamp: line["timestamp"].as_i64().unwrap(),
            key: bytes(&line["key"]),
            value: bytes(&line["value"]),
            headers: line["headers"].as_array().unwrap().iter().map(header).collect(),
        }
    }

    pub(super) fn to_dump(&self) -> Value {
        let hex = |bytes: &Option<Vec<u8>>| bytes.as_ref().map(hex::encode);
        json!({
            "partition": (self.partition != Self::BY_KEY).then_some(self.partition),
            "timestamp": self.timestamp,
            "key": hex(&self.key),
            "value": hex(&self.value),
            "headers": self.headers.iter().map(|(name, value)| (name, hex(value))).collect::<Vec<_>>(),
        })
    }
}

impl fmt::Debug for Record {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let show = |bytes: &Option<Vec<u8>>| match bytes {
            None => "null".to_owned(),
            Some(bytes) if bytes.len() > 80 => format!("'{}'… ({} bytes)", bytes[..80].escape_ascii(), bytes.len()),
            Some(bytes) => format!("'{}'", bytes.escape_ascii()),
        };
        write!(out, "[{}] at {}: {} = {}", self.partition, self.timestamp, show(&self.key), show(&self.value))?;
        self.headers.iter().try_for_each(|(name, value)| write!(out, ", {name}: {}", show(value)))
    }
}

/// Records `key-N` = `record N`, a millisecond apart from [`EPOCH_MS`], dealt round the partitions.
pub fn numbered(count: usize, partitions: usize) -> Vec<Record> {
    let record = |n: usize| Record::new(format!("record {n}")).keyed(format!("key-{n}")).at(EPOCH_MS + n as i64);
    (0..count).map(|n| record(n).in_partition((n % partitions) as i32)).collect()
}

/// Seeded bytes that do not compress.
pub fn noise(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// In the order of a dump: by partition, and within it as given.
pub fn by_partition(records: &[Record]) -> Vec<Record> {
    let mut records = records.to_vec();
    records.sort_by_key(|record| record.partition);
    records
}

pub fn without_timestamps(records: &[Record]) -> Vec<Record> {
    records.iter().map(|record| record.clone().at(0)).collect()
}

/// The values, as text.
pub fn texts(records: &[Record]) -> Vec<&str> {
    records.iter().map(Record::text).collect()
}

/// Asserts that each partition has the same records in the same order, and shows only the first difference.
#[track_caller]
pub fn assert_same(actual: &[Record], expected: &[Record]) {
    let (actual, expected) = (by_partition(actual), by_partition(expected));
    let (found, wanted) = (actual.len(), expected.len());
    if let Some(n) = (0..found.max(wanted)).find(|&n| actual.get(n) != expected.get(n)) {
        panic!(
            "{found} records, {wanted} expected; number {n} is\n  {:?}, not\n  {:?}",
            actual.get(n),
            expected.get(n)
        );
    }
}
