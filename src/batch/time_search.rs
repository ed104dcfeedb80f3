//! Finds the first offset at or after a time, where producers' clocks may be wrong.

use super::{Batch, is_time};
use crate::Result;

/// How far ahead of our own clock a timestamp may be and still be believed. Kafka's brokers allow as much.
pub(crate) const MAX_CLOCK_SKEW_MS: i64 = 3_600_000;

/// A record from the future counts as written when it was read, or with the next record that has a time if that is
/// earlier. So one such record does not end a window early.
pub(crate) struct TimeSearch {
    time_ms: i64,
    /// The first of the records from the future since the last one that was too early.
    candidate: Option<i64>,
}

impl TimeSearch {
    pub fn new(time_ms: i64) -> Self {
        Self { time_ms, candidate: None }
    }

    /// Looks at the next batch, which was read at `read_ms`. Gives the offset once it is certain.
    pub fn see(&mut self, batch: &Batch, read_ms: i64) -> Result<Option<i64>> {
        if is_time(batch.max_timestamp()) && batch.max_timestamp() < self.time_ms {
            self.skip_earlier();
            return Ok(None);
        }
        for record in batch.unpack()?.records() {
            let record = record?;
            if record.timestamp_ms > read_ms.saturating_add(MAX_CLOCK_SKEW_MS) {
                self.candidate = self.candidate.or(Some(record.offset)).filter(|_| read_ms >= self.time_ms);
            } else if record.timestamp_ms >= self.time_ms {
                return Ok(Some(self.candidate.unwrap_or(record.offset)));
            } else if is_time(record.timestamp_ms) {
                self.skip_earlier();
            }
        }
        Ok(None)
    }

    /// Hears that records from before the time were skipped.
    pub fn skip_earlier(&mut self) {
        self.candidate = None;
    }

    /// The offset, if any, when there are no more batches.
    pub fn finish(self) -> Option<i64> {
        self.candidate
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::batch::testing::{batch_of, numbered};
    use crate::batch::{Codec, OwnedRecord};

    fn first_at(time_ms: i64, times: &[i64]) -> Option<i64> {
        let records = (0..).zip(times).map(|(offset, time)| OwnedRecord { timestamp_ms: *time, ..numbered(offset) });
        let mut search = TimeSearch::new(time_ms);
        search.see(&batch_of(&records.collect::<Vec<_>>(), Codec::None), 1000).unwrap().or(search.finish())
    }

    #[test]
    fn a_record_from_the_future_counts_with_the_next_one_or_as_written_when_it_was_read() {
        const FUTURE: i64 = 1 << 50;
        assert_eq!(first_at(30, &[10, FUTURE, 20, 30]), Some(3));
        assert_eq!(first_at(15, &[10, FUTURE, -1, 20]), Some(1));
        assert_eq!(first_at(1000, &[10, FUTURE]), Some(1));
        assert_eq!(first_at(1001, &[10, FUTURE]), None);
    }
}
