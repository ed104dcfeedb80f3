//! Gathers a task's records for one topic into large batches.

use std::ops::RangeInclusive;
use std::sync::Arc;

use super::Writer;
use crate::Result;
use crate::batch::{BatchBuilder, Codec, Record, TopicPartition, partition_for_key, room_for};
use crate::kafka::{Outgoing, Settings};
use crate::pipeline::{Target, Timestamps};

/// Kafka's default `max.message.bytes`, for a broker that does not tell.
const USUAL_BATCH_BYTES: usize = 1 << 20;
/// How much is gathered before it goes: little enough to be still in the cache when it is sent.
const SHIPMENT_BYTES: usize = 256 << 10;
/// What a batch of one record needs beside that record's key, value and headers.
const FRAMING_BYTES: usize = 128;
/// Allows for a broker's clock, and for the time that a record takes to get there.
const TIME_MARGIN_MS: i64 = 30_000;

/// A topic to write to, and what it takes.
#[derive(Clone, Debug)]
pub(in crate::count) struct Outlet {
    pub topic: Arc<str>,
    pub partitions: i32,
    max_batch_bytes: usize,
    codec: Codec,
    max_age_ms: i64,
    max_lead_ms: i64,
}

impl Outlet {
    pub fn new(target: &Target, settings: &Settings) -> Self {
        let requirements = target.requirements(settings, Timestamps::Original);
        let ceiling = if target.config.is_known() { usize::MAX } else { USUAL_BATCH_BYTES };
        let limit_ms = |name| {
            let limits = [name, "message.timestamp.difference.max.ms"].map(|name| target.config.number(name));
            let limit_ms = limits.into_iter().flatten().min().unwrap_or(i64::MAX);
            limit_ms - TIME_MARGIN_MS.min(limit_ms / 2)
        };
        Self {
            topic: Arc::clone(&target.name),
            partitions: target.partitions,
            max_batch_bytes: requirements.max_batch_bytes.min(ceiling),
            codec: requirements.codec.unwrap_or_default(),
            max_age_ms: limit_ms("message.timestamp.before.max.ms"),
            max_lead_ms: limit_ms("message.timestamp.after.max.ms"),
        }
    }

    pub fn partition(&self, index: i32) -> TopicPartition {
        TopicPartition::new(Arc::clone(&self.topic), index)
    }

    pub fn all_partitions(&self) -> Vec<TopicPartition> {
        (0..self.partitions).map(|index| self.partition(index)).collect()
    }

    /// Where Java's producer would put a key.
    #[inline]
    pub fn partition_of(&self, key: &[u8]) -> i32 {
        if self.partitions == 1 { 0 } else { partition_for_key(key, self.partitions) }
    }

    /// The most that a record's key, value and headers may hold together.
    pub fn max_record_bytes(&self) -> usize {
        room_for(self.max_batch_bytes).saturating_sub(FRAMING_BYTES)
    }

    /// The timestamps that it takes at present.
    pub fn times(&self, now_ms: i64) -> RangeInclusive<i64> {
        now_ms.saturating_sub(self.max_age_ms).max(-1)..=now_ms.saturating_add(self.max_lead_ms)
    }
}

/// Records that have not yet gone to the [`Writer`].
#[derive(Debug)]
pub(in crate::count) struct Outbox {
    pub outlet: Outlet,
    room_bytes: usize,
    /// By partition, up to the last that has records.
    open: Vec<BatchBuilder>,
    full: Vec<(i32, BatchBuilder)>,
    bytes: usize,
}

impl Outbox {
    pub fn new(outlet: &Outlet) -> Self {
        let room_bytes = room_for(outlet.max_batch_bytes);
        Self { outlet: outlet.clone(), room_bytes, open: Vec::new(), full: Vec::new(), bytes: 0 }
    }

    /// Adds a record of at most [`Outlet::max_record_bytes`].
    #[inline]
    pub fn push(&mut self, partition: i32, record: &Record<'_>) {
        let index = partition as usize;
        if index >= self.open.len() {
            self.open.resize_with(index + 1, BatchBuilder::default);
        }
        let builder = &mut self.open[index];
        if !builder.has_room(record, self.room_bytes) {
            self.full.push((partition, std::mem::take(builder)));
        }
        let before = builder.size();
        builder.push(record);
        self.bytes += builder.size() - before;
    }

    /// Whether it is time to [`Self::ship`].
    #[inline]
    pub fn is_heavy(&self) -> bool {
        self.bytes >= SHIPMENT_BYTES
    }

    /// Hands over all that it has.
    pub async fn ship(&mut self, writer: &mut Writer) -> Result<()> {
        let Outlet { max_batch_bytes, codec, .. } = self.outlet;
        let mut batches = Vec::new();
        for (index, mut builder) in self.full.drain(..).chain((0..).zip(std::mem::take(&mut self.open))) {
            if let Some(batch) = builder.finish(codec)? {
                batches.push(Outgoing { partition: self.outlet.partition(index), batch, max_batch_bytes, due: None });
            }
        }
        self.bytes = 0;
        writer.send(batches).await;
        Ok(())
    }
}
