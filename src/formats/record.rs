//! A record as a user's file gives it.

use crate::batch::OwnedRecord;

/// A record whose topic, partition and time may be left open.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct InputRecord {
    /// The topic that it says it is from.
    pub topic: Option<String>,
    /// Its partition.
    pub partition: Option<i32>,
    /// Its time. The one inside `record` is ignored.
    pub timestamp_ms: Option<i64>,
    /// Its key, value and headers.
    pub record: OwnedRecord,
}

impl InputRecord {
    pub(super) fn new(key: Option<Vec<u8>>, value: Vec<u8>) -> Self {
        Self { record: OwnedRecord { key, value: Some(value), ..OwnedRecord::default() }, ..Self::default() }
    }
}
