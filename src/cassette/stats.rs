//! How much some batches hold, and from when.

use serde::{Deserialize, Serialize};

use super::Traffic;
use crate::Result;
use crate::batch::{Batch, Codec, is_time};

/// Counts of a block, a partition or a whole cassette.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stats {
    /// How many records.
    pub records: u64,
    /// The size of their batches.
    pub bytes: u64,
    /// The size of the largest batch.
    pub largest_batch_bytes: u64,
    /// The earliest time. Inside a compressed batch, a record that is earlier than the first is not seen.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub earliest_ms: Option<i64>,
    /// The latest time.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub latest_ms: Option<i64>,
    /// Whether a timestamp of 0 was seen. It is no time to us, but 1970 to a broker's retention.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_zero_time: bool,
    /// Whether a record with no timestamp was seen.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_no_time: bool,
}

impl Stats {
    /// Counts the batches, and adds them to `traffic`. Compressed ones are judged by their headers where possible.
    pub(crate) fn of(batches: &[Batch], traffic: &mut Traffic) -> Self {
        let mut stats = Self::default();
        for batch in batches {
            stats.records += u64::from(batch.record_count());
            stats.bytes += batch.size() as u64;
            stats.largest_batch_bytes = stats.largest_batch_bytes.max(batch.size() as u64);
            let first_ms =
                batch.first_timestamp().filter(|first_ms| is_time(*first_ms) && batch.codec() != Codec::None);
            // A batch that we cannot unpack is still stored as it came.
            if first_ms.is_some() || stats.see_each(batch, traffic).is_err() {
                let last_ms = batch.max_timestamp();
                stats.see(first_ms.unwrap_or(last_ms), last_ms, batch.record_count().into(), traffic);
            }
        }
        stats
    }

    fn see_each(&mut self, batch: &Batch, traffic: &mut Traffic) -> Result<()> {
        for record in batch.unpack()?.records() {
            let time_ms = record?.timestamp_ms;
            self.see(time_ms, time_ms, 1, traffic);
        }
        Ok(())
    }

    fn see(&mut self, first_ms: i64, last_ms: i64, records: u64, traffic: &mut Traffic) {
        self.has_zero_time |= first_ms == 0;
        self.has_no_time |= first_ms < 0;
        if is_time(first_ms) {
            *self =
                *self + Self { earliest_ms: Some(first_ms), latest_ms: Some(last_ms.max(first_ms)), ..Self::default() };
            traffic.add(first_ms, last_ms, records);
        }
    }

    /// Its records, spread evenly over its times.
    pub(super) fn spread(&self) -> Traffic {
        let mut traffic = Traffic::default();
        if let Some((earliest_ms, latest_ms)) = self.earliest_ms.zip(self.latest_ms) {
            traffic.add(earliest_ms, latest_ms, self.records);
        }
        traffic
    }

    /// From the earliest time to the latest.
    pub fn length(&self) -> std::time::Duration {
        let span_ms = self.earliest_ms.zip(self.latest_ms).map_or(0, |(earliest, latest)| latest.abs_diff(earliest));
        std::time::Duration::from_millis(span_ms)
    }
}

impl std::ops::Add for Stats {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            records: self.records.saturating_add(other.records),
            bytes: self.bytes.saturating_add(other.bytes),
            largest_batch_bytes: self.largest_batch_bytes.max(other.largest_batch_bytes),
            earliest_ms: self.earliest_ms.into_iter().chain(other.earliest_ms).min(),
            latest_ms: self.latest_ms.max(other.latest_ms),
            has_zero_time: self.has_zero_time || other.has_zero_time,
            has_no_time: self.has_no_time || other.has_no_time,
        }
    }
}

impl std::iter::Sum for Stats {
    fn sum<I: Iterator<Item = Self>>(tallies: I) -> Self {
        tallies.fold(Self::default(), |sum, stats| sum + stats)
    }
}
