//! One file of batches, or the part of it that counts, and how to read it.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use super::documents::check_checksum;
use super::kcr;
use super::layout::{Kind, Stem};
use super::seal::{Block, Contents, Seal};
use super::{Stats, Store, Traffic};
use crate::batch::{Batch, TopicPartition, trim, zstd_decompress};
use crate::{At, Error, Result};

/// How a block's bytes turn into batches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Encoding {
    Log,
    Zstd,
    Kcr(kcr::Lines),
}

/// Where a segment's list of blocks is.
#[derive(Clone, Debug)]
pub(super) enum Index {
    /// Left there until needed, so that memory does not grow with the tape.
    InSeal(Stem),
    Known(Arc<[Block]>),
}

#[derive(Clone, Debug)]
pub(super) struct Segment {
    pub key: Arc<str>,
    pub encoding: Encoding,
    /// The offsets that count. The file may hold more.
    pub offsets: Range<i64>,
    /// Of the offsets that count.
    pub stats: Stats,
    pub index: Index,
}

/// A partition of a cassette: what it takes to read its segments.
#[derive(Clone, Debug)]
pub(super) struct Place {
    pub store: Store,
    pub partition: TopicPartition,
}

impl Segment {
    pub fn new(place: &Place, stem: &Stem, until: i64, contents: &Contents, index: Index) -> Self {
        Self {
            key: stem.key(&place.partition, contents.kind()).into(),
            encoding: if contents.zstd { Encoding::Zstd } else { Encoding::Log },
            offsets: stem.offset..until,
            stats: contents.blocks.iter().map(|block| block.stats).sum(),
            index,
        }
    }

    pub async fn blocks(&self, place: &Place) -> Result<Arc<[Block]>> {
        match &self.index {
            Index::Known(blocks) => Ok(Arc::clone(blocks)),
            Index::InSeal(stem) => {
                let seal = Seal::load(&place.store, &place.partition, stem, Kind::Seal).await?;
                Ok(seal.segment.map(|contents| contents.blocks).unwrap_or_default().into())
            }
        }
    }

    /// The part within `offsets`, counted exactly. Only the blocks at the edges are read.
    pub async fn narrowed(&self, place: &Place, offsets: &Range<i64>) -> Result<Option<Self>> {
        let offsets = self.offsets.start.max(offsets.start)..self.offsets.end.min(offsets.end);
        if offsets.is_empty() {
            return Ok(None);
        }
        if offsets == self.offsets {
            return Ok(Some(self.clone()));
        }
        let (mut kept, mut from) = (Vec::new(), self.offsets.start);
        for mut block in self.blocks(place).await?.iter().copied() {
            let own = std::mem::replace(&mut from, block.until)..block.until;
            if own.start < offsets.end && offsets.start < own.end {
                if own.start < offsets.start || offsets.end < own.end {
                    block.stats = Stats::of(&self.read(place, &[block], &offsets).await?, &mut Traffic::default());
                }
                kept.push(block);
            }
        }
        let stats = kept.iter().map(|block| block.stats).sum();
        Ok(Some(Self { offsets, stats, index: Index::Known(kept.into()), ..self.clone() }))
    }

    /// The batches of some blocks, checked, and cut to `offsets`.
    pub async fn read(&self, place: &Place, blocks: &[Block], offsets: &Range<i64>) -> Result<Vec<Batch>> {
        let mut batches = Vec::new();
        // In a kcr file, other partitions' lines may lie between them.
        let runs: Vec<_> = blocks.chunk_by(|block, next| block.span().end == next.position).collect();
        for neighbours in runs {
            batches.append(&mut self.read_neighbours(place, neighbours, offsets).await?);
        }
        Ok(batches)
    }

    async fn read_neighbours(&self, place: &Place, blocks: &[Block], offsets: &Range<i64>) -> Result<Vec<Batch>> {
        let (Some(first), Some(last)) = (blocks.first(), blocks.last()) else { return Ok(Vec::new()) };
        let mut bytes = place.store.read_range(&self.key, first.position..last.span().end).await?;
        let mut batches = Vec::new();
        for block in blocks {
            let stored = bytes.split_to(bytes.len().min(block.length as usize));
            let decoded = check_checksum(&stored, block.checksum).and_then(|()| self.decode(stored, block));
            let decoded = decoded.map_err(|error| {
                let (partition, file) = (&place.partition, place.store.show(&self.key));
                let offset = block.until - 1;
                Error::failed(format_args!(
                    "{partition}, up to offset {offset}: {error} ({file}, byte {})",
                    block.position
                ))
                .hint("the cassette is damaged there")
            });
            for batch in decoded? {
                batches.extend(trim(batch, offsets).at(&place.partition)?);
            }
        }
        Ok(batches)
    }

    fn decode(&self, stored: Bytes, block: &Block) -> Result<Vec<Batch>> {
        match self.encoding {
            Encoding::Kcr(lines) => lines.decode(&stored, block.until),
            log => log.decode(stored),
        }
    }
}

impl Encoding {
    /// The batches in a piece of a Kafka log.
    pub fn decode(self, stored: Bytes) -> Result<Vec<Batch>> {
        let mut log = match self {
            Self::Zstd => zstd_decompress(&stored, super::seal::MAX_BLOCK_BYTES)?.into(),
            _ => stored,
        };
        let batches = std::iter::from_fn(|| Batch::split_from(&mut log).transpose()).collect::<Result<_>>()?;
        if log.is_empty() { Ok(batches) } else { Err(Error::failed("a batch is cut short")) }
    }
}
