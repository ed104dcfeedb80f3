//! One partition's tape.

use std::ops::Range;

use super::Stats;
use super::segment::{Place, Segment};
use crate::batch::{Batch, Loss, TopicPartition, first_records};
use crate::{At, Result};

/// The recorded stretch of one partition, or a window on it.
#[derive(Clone, Debug)]
pub struct RecordedPartition {
    pub(super) place: Place,
    /// In order, and without overlap.
    pub(super) segments: Vec<Segment>,
    /// The offsets that it covers, holes and all.
    pub offsets: Range<i64>,
    /// What the source had lost by the time that it was recorded.
    pub losses: Vec<Loss>,
    pub(crate) sealed: Sealed,
    /// Some of its first record's, as the seals have them.
    pub(crate) header_names: Vec<String>,
}

/// The end of a partition's chain of seals, from where recording goes on.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Sealed {
    pub until: i64,
    pub leader_epoch: Option<i32>,
    /// When the chain was begun.
    pub started_ms: i64,
}

impl RecordedPartition {
    /// Whose tape it is.
    pub fn partition(&self) -> &TopicPartition {
        &self.place.partition
    }

    /// What it holds.
    pub fn stats(&self) -> Stats {
        self.segments.iter().map(|segment| segment.stats).sum()
    }

    /// The part within `offsets`.
    pub async fn narrowed(&self, offsets: Range<i64>) -> Result<Self> {
        let start = offsets.start.clamp(self.offsets.start, self.offsets.end);
        let within = start..offsets.end.clamp(start, self.offsets.end);
        let mut segments = Vec::new();
        for segment in &self.segments {
            segments.extend(segment.narrowed(&self.place, &within).await?);
        }
        let touches =
            |loss: &&Loss| loss.from < offsets.end && offsets.start < loss.until.max(loss.from.saturating_add(1));
        let losses = self.losses.iter().filter(touches).cloned().collect();
        let (place, header_names) = (self.place.clone(), self.header_names.clone());
        Ok(Self { place, segments, offsets: within, losses, sealed: self.sealed, header_names })
    }

    /// The offset of the record that has `count` others before it, or else the end.
    pub async fn offset_after_records(&self, mut count: u64) -> Result<i64> {
        let mut holds_it = |stats: &Stats| count.checked_sub(stats.records).map(|left| count = left).is_none();
        let Some(segment) = self.segments.iter().find(|segment| holds_it(&segment.stats)) else {
            return Ok(self.offsets.end);
        };
        let block = segment.blocks(&self.place).await?.iter().copied().find(|block| holds_it(&block.stats));
        let batches = segment.read(&self.place, block.as_slice(), &segment.offsets).await?;
        let up_to_it = first_records(batches, count + 1).at(self.partition())?;
        let last = up_to_it.last().map(Batch::unpack).transpose()?.unwrap_or_default();
        Ok(last.records().last().transpose()?.map_or(self.offsets.end, |record| record.offset))
    }

    /// The first offset whose record is from `time_ms` or later, or else the end.
    pub async fn offset_at_time(&self, time_ms: i64) -> Result<i64> {
        let reaches = |stats: &Stats| stats.latest_ms.unwrap_or(0) >= time_ms;
        for segment in self.segments.iter().filter(|segment| reaches(&segment.stats)) {
            for block in segment.blocks(&self.place).await?.iter().filter(|block| reaches(&block.stats)) {
                let batches = segment.read(&self.place, &[*block], &segment.offsets).await?;
                for batch in batches.iter().filter(|batch| batch.max_timestamp() >= time_ms) {
                    for record in batch.unpack().at(self.partition())?.records() {
                        let record = record.at(self.partition())?;
                        if record.timestamp_ms >= time_ms {
                            return Ok(record.offset);
                        }
                    }
                }
            }
        }
        Ok(self.offsets.end)
    }
}
