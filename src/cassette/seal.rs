//! A seal: the statement that a range of a partition's offsets is durably recorded, and where.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::layout::{Kind, Stem};
use super::{Stats, Store, Traffic, documents};
use crate::batch::{Batch, Loss, MAX_BATCH_BYTES, TopicPartition};
use crate::{At, Error, Result};

/// Batches are written and read in blocks of about this size; a larger batch is a block by itself.
pub(super) const BLOCK_BYTES: usize = 512 << 10;
/// Leaves room for zstd to make the largest block grow.
pub(super) const MAX_BLOCK_BYTES: usize = MAX_BATCH_BYTES + (4 << 20);
/// How many headers' names a seal keeps, and how long one may be.
const NAMES: usize = 16;
const NAME_BYTES: usize = 64;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Seal {
    pub topic: String,
    pub partition: i32,
    pub from: i64,
    pub until: i64,
    pub sealed_ms: i64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub leader_epoch: Option<i32>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub losses: Vec<Loss>,
    /// A range with no committed record has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub segment: Option<Contents>,
}

/// What a segment file holds.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Contents {
    pub zstd: bool,
    pub length: u64,
    pub traffic: Traffic,
    /// Some of its first record's, which tell a reader what kind of records these are.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub header_names: Vec<String>,
    /// End to end, they are the whole file.
    pub blocks: Vec<Block>,
}

/// Whole batches that can be read and checked without the rest of their file.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Block {
    /// The offset after its last batch.
    pub until: i64,
    pub position: u64,
    pub length: u64,
    pub checksum: u32,
    #[serde(flatten)]
    pub stats: Stats,
}

impl Block {
    pub fn span(&self) -> Range<u64> {
        self.position..self.position.saturating_add(self.length)
    }
}

impl Contents {
    /// Notes that these batches follow in the file, stored in `length` bytes.
    pub fn push(&mut self, batches: &[Batch], length: u64, checksum: u32) {
        let until = batches.last().map_or(0, |batch| batch.offsets().end);
        let stats = Stats::of(batches, &mut self.traffic);
        self.blocks.push(Block { until, position: self.length, length, checksum, stats });
        self.length += length;
    }

    /// Notes the names of the first record's headers. A batch that we cannot unpack has none.
    pub fn note_headers(&mut self, batches: &[Batch]) {
        let unpacked = batches.first().and_then(|batch| batch.unpack().ok()).unwrap_or_default();
        let names = unpacked.records().take(1).flatten().flat_map(|record| record.headers.iter());
        let names = names.filter_map(|(name, _)| str::from_utf8(name).ok().filter(|name| name.len() <= NAME_BYTES));
        self.header_names = names.take(NAMES).map(str::to_owned).collect();
    }

    /// Notes that another's blocks follow in the file.
    pub fn append(&mut self, other: &Self) {
        self.blocks.extend(other.blocks.iter().map(|block| Block { position: self.length + block.position, ..*block }));
        self.length += other.length;
        self.header_names.extend_from_slice(&other.header_names);
        self.traffic.merge(&other.traffic);
    }

    pub fn kind(&self) -> Kind {
        if self.zstd { Kind::ZstdLog } else { Kind::Log }
    }
}

impl Seal {
    /// A seal for a range with no records.
    pub fn new(partition: &TopicPartition, offsets: Range<i64>) -> Self {
        Self {
            topic: partition.topic.to_string(),
            partition: partition.index,
            from: offsets.start,
            until: offsets.end,
            sealed_ms: crate::batch::now_ms(),
            leader_epoch: None,
            losses: Vec::new(),
            segment: None,
        }
    }

    /// Reads a seal, and checks that it belongs where it lies.
    pub async fn load(store: &Store, partition: &TopicPartition, stem: &Stem, kind: Kind) -> Result<Self> {
        let key = stem.key(partition, kind);
        let seal: Self = documents::load(store, &key).await?;
        if (&*seal.topic, seal.partition, seal.from) != (&*partition.topic, partition.index, stem.offset) {
            return Err(Error::failed("the seal belongs elsewhere").at(store.show(&key)));
        }
        seal.check().at(store.show(&key))?;
        Ok(seal)
    }

    fn check(&self) -> Result<()> {
        let (mut position, mut offset, mut sound) = (0, self.from, true);
        for block in self.segment.iter().flat_map(|contents| &contents.blocks) {
            sound &= block.position == position && block.until > offset;
            sound &= block.length.max(block.stats.bytes) <= MAX_BLOCK_BYTES as u64;
            (position, offset) = (block.span().end, block.until);
        }
        sound &= offset <= self.until && self.segment.as_ref().is_none_or(|contents| contents.length == position);
        if sound { Ok(()) } else { Err(Error::failed("the seal contradicts itself")) }
    }
}
