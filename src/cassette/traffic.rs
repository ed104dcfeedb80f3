//! Records over time, in a bounded number of buckets.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

const MAX_BUCKETS: usize = 128;
const MAX_SHIFT: u32 = 62;

/// A histogram of timestamps. Only buckets with records are kept, so a stray time costs no detail.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Traffic {
    /// A bucket is 2 to this power milliseconds wide.
    shift: u32,
    /// Records, by their time shifted right.
    counts: BTreeMap<i64, u64>,
}

impl Traffic {
    /// Adds records, spread evenly from one time to another.
    pub fn add(&mut self, first_ms: i64, last_ms: i64, records: u64) {
        let (first_ms, last_ms) = (first_ms.max(0), last_ms.max(first_ms).max(0));
        while (last_ms >> self.shift()) - (first_ms >> self.shift()) >= MAX_BUCKETS as i64 {
            self.widen();
        }
        let shift = self.shift();
        let (span, mut placed) = (u128::from(last_ms.abs_diff(first_ms)) + 1, 0);
        for bucket in first_ms >> shift..=last_ms >> shift {
            let bucket_last_ms = (bucket << shift | ((1 << shift) - 1)).min(last_ms);
            let so_far = (u128::from(records) * (u128::from(bucket_last_ms.abs_diff(first_ms)) + 1) / span) as u64;
            if so_far > placed {
                let count = self.counts.entry(bucket).or_default();
                *count = count.saturating_add(so_far - placed);
            }
            placed = so_far;
        }
        while self.counts.len() > MAX_BUCKETS {
            self.widen();
        }
    }

    /// Adds all of another's records.
    pub fn merge(&mut self, other: &Self) {
        for (first_ms, last_ms, records) in other.buckets() {
            self.add(first_ms, last_ms, records);
        }
    }

    /// Forgets the buckets that end before a time.
    pub(super) fn drop_before(&mut self, time_ms: i64) {
        self.counts = self.counts.split_off(&(time_ms >> self.shift()));
    }

    /// The records in each of `count` equal stretches from one time to another.
    pub fn columns(&self, first_ms: i64, last_ms: i64, count: usize) -> Vec<f64> {
        let column_of =
            |time_ms: f64| (time_ms - first_ms as f64) / ((last_ms as f64 - first_ms as f64) + 1.0) * count as f64;
        let mut columns = vec![0.0; count];
        for (from_ms, to_ms, records) in self.buckets() {
            let (from, to) = (column_of(from_ms.max(first_ms) as f64), column_of(to_ms.min(last_ms) as f64 + 1.0));
            for (index, column) in columns.iter_mut().enumerate() {
                let overlap = to.min(index as f64 + 1.0) - from.max(index as f64);
                if overlap > 0.0 {
                    *column += records as f64 * overlap / (to - from);
                }
            }
        }
        columns
    }

    fn buckets(&self) -> impl Iterator<Item = (i64, i64, u64)> + '_ {
        let width_ms = 1_i64 << self.shift();
        self.counts.iter().map(move |(bucket, records)| {
            let first_ms = bucket.saturating_mul(width_ms);
            (first_ms, first_ms.saturating_add(width_ms - 1), *records)
        })
    }

    fn shift(&self) -> u32 {
        self.shift.min(MAX_SHIFT)
    }

    fn widen(&mut self) {
        self.shift = self.shift() + 1;
        for (bucket, records) in std::mem::take(&mut self.counts) {
            let count = self.counts.entry(bucket >> 1).or_default();
            *count = count.saturating_add(records);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_and_a_lull_keep_their_shape_through_merging() {
        let (mut burst, mut whole) = (Traffic::default(), Traffic::default());
        (0..1024).for_each(|ms| burst.add(ms, ms, 3));
        whole.add(3072, 4095, 100);
        whole.merge(&burst);
        assert!(whole.counts.len() <= MAX_BUCKETS);
        assert_eq!(whole.columns(0, 4095, 4), [3072.0, 0.0, 0.0, 100.0]);
    }

    #[test]
    fn the_widest_span_loses_no_record() {
        let mut traffic = Traffic::default();
        traffic.add(1, i64::MAX, 1000);
        traffic.merge(&traffic.clone());
        assert_eq!(traffic.counts.values().sum::<u64>(), 2000);
    }
}
