//! Drops the records of a compacted partition that later ones replace, as Kafka's log cleaner does.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};

use super::prune::{Dropped, Replacement};
use crate::Result;
use crate::batch::{Batch, BatchBuilder, Record};
use crate::cassette::Stats;
use crate::cassette::entry::{BLOCK_BYTES, Entry, stored_bytes};
use crate::cassette::index::{CompactedRange, IndexedPartition, PartitionKey};
use crate::cassette::tree::{Cursor, Tree};
use crate::cassette::writer::{Block, Encoder, Session};

/// Bounds the memory, at about 50 MiB. With more keys, the partition takes several passes.
const MAX_KEYS: usize = if cfg!(test) { 8 } else { 1_500_000 };
/// A block that loses no record is kept where it is, unless it is this small.
const SMALL_BLOCK_BYTES: u64 = 64 << 10;
const FOLD_EVERY_ENTRIES: usize = 1024;

/// The last offset of each key within some blocks, by 128 bits of its hash.
#[derive(Default)]
struct LatestOffsets {
    hasher: RandomState,
    offsets: HashMap<[u64; 2], i64>,
    /// The offset after the last block that was read.
    until: i64,
}

/// Where the records that stay are written. A dry run has none.
type Output<'a> = Option<(Encoder, &'a mut Session)>;

/// Gives nothing if no record would go. A dry run with more keys than one pass holds counts too few.
pub(super) async fn compact(
    tree: &Tree,
    key: &PartitionKey,
    IndexedPartition { state, entries }: IndexedPartition,
    before: i64,
    tombstones_ms: i64,
    mut output: Output<'_>,
) -> Result<Option<(Dropped, Replacement)>> {
    let mut old = tree.slice(&entries, 0..before).await?;
    let (bytes_before, exact_from_ms) = (stored_bytes(&old), old.iter().map(Entry::written_ms).max().unwrap_or(0));
    let (mut dropped, mut from) = (Dropped::default(), 0);
    while let Some(latest) = LatestOffsets::read(tree, &old, from).await? {
        let scanned = if output.is_some() { 0 } else { from }..latest.until;
        let mut pass = Pass { key, output: &mut output, kept: Vec::new(), open: None, dropped: Dropped::default() };
        let mut cursor = Cursor::new(tree.clone(), tree.slice(&old, scanned).await?.into());
        while let Some(block) = cursor.next(|_| true).await? {
            let stays = |record: &Record<'_>| latest.keeps(record, block.recorded_ms < tombstones_ms);
            pass.add(&block, tree.batches(&block).await?, stays).await?;
        }
        pass.close_block().await?;
        let Pass { kept, dropped: more, .. } = pass;
        if let Some((_, session)) = output.as_mut().filter(|_| more.records > 0) {
            session.packs.sync().await?;
            old = [kept, tree.slice(&old, latest.until..i64::MAX).await?].concat();
        }
        dropped += more;
        from = latest.until;
    }
    if dropped.records == 0 {
        return Ok(None);
    }
    if output.is_some() {
        dropped.stored_bytes = bytes_before.saturating_sub(stored_bytes(&old));
    }
    let compacted = Some(CompactedRange { from: state.from, until: before, exact_until_ms: None, exact_from_ms });
    let entries = [old, tree.slice(&entries, before..i64::MAX).await?].concat();
    Ok(Some((dropped, Replacement { from: state.from, planned: state, entries, compacted })))
}

impl LatestOffsets {
    /// Reads whole blocks from `from` on, until it is full.
    async fn read(tree: &Tree, entries: &[Entry], from: i64) -> Result<Option<Self>> {
        let (mut latest, mut cursor) =
            (Self { until: from, ..Self::default() }, Cursor::new(tree.clone(), entries.into()));
        cursor.position = from;
        while latest.offsets.len() < MAX_KEYS
            && let Some(block) = cursor.next(|_| true).await?
        {
            for batch in tree.batches(&block).await? {
                for record in batch.unpack()?.records() {
                    let record = record?;
                    latest.offsets.extend(record.key.map(|key| latest.hash(key)).zip(Some(record.offset)));
                }
            }
            latest.until = block.until;
        }
        Ok((latest.until > from).then_some(latest))
    }

    fn hash(&self, key: &[u8]) -> [u64; 2] {
        [false, true].map(|half| self.hasher.hash_one((half, key)))
    }

    /// A record with no key is from before the topic was compacted, and nothing replaces it.
    fn keeps(&self, record: &Record<'_>, tombstone_has_expired: bool) -> bool {
        record.key.is_none_or(|key| {
            let is_replaced = self.offsets.get(&self.hash(key)).is_some_and(|latest| *latest > record.offset);
            !(is_replaced || (record.value.is_none() && tombstone_has_expired))
        })
    }
}

/// One rewrite of the first blocks of a partition.
struct Pass<'a, 'b> {
    key: &'a PartitionKey,
    output: &'a mut Output<'b>,
    kept: Vec<Entry>,
    /// The block being filled.
    open: Option<(Entry, Vec<Batch>)>,
    dropped: Dropped,
}

impl Pass<'_, '_> {
    async fn add(&mut self, block: &Entry, batches: Vec<Batch>, stays: impl Fn(&Record<'_>) -> bool) -> Result<()> {
        let (mut left, mut gone) = (Vec::new(), 0);
        for batch in batches {
            let (mut builder, gone_before) = (BatchBuilder::default(), gone);
            for record in batch.unpack()?.records() {
                let record = record?;
                if stays(&record) { builder.push_at_offset(&record)? } else { gone += 1 }
            }
            left.extend(if gone == gone_before { Some(batch) } else { builder.finish(batch.codec())? });
        }
        if gone > 0 {
            let stored_bytes = block.stored_bytes.saturating_mul(gone) / block.stats.records.max(gone);
            self.dropped += Dropped { records: gone, blocks: 1, stored_bytes };
        }
        let size = |batches: &[Batch]| batches.iter().map(Batch::size).sum::<usize>();
        let is_untouched = gone == 0 && block.stats.bytes >= SMALL_BLOCK_BYTES;
        let fits =
            |(open, held): &(Entry, Vec<Batch>)| open.until == block.from && size(held) + size(&left) <= BLOCK_BYTES;
        if is_untouched || !self.open.as_ref().is_some_and(fits) {
            self.close_block().await?;
        }
        if is_untouched {
            return self.keep(block.clone()).await;
        }
        let (open, held) =
            self.open.get_or_insert_with(|| (Entry { stats: Stats::default(), ..block.clone() }, Vec::new()));
        (open.until, open.recorded_ms) = (block.until, open.recorded_ms.max(block.recorded_ms));
        held.extend(left);
        Ok(())
    }

    async fn close_block(&mut self) -> Result<()> {
        let (Some((open, batches)), Some((encoder, session))) = (self.open.take(), self.output.as_mut()) else {
            return Ok(());
        };
        let mut encoded = encoder.encode(Block::new(self.key, open.offsets(), batches, open.recorded_ms))?;
        encoded.item.rewrites = session.index.partitions.get(self.key).map_or(0, |own| own.state.rewrites) + 1;
        let entry = session.packs.add(&session.index, encoded.item, encoded.pieces).await?;
        self.keep(entry).await
    }

    async fn keep(&mut self, entry: Entry) -> Result<()> {
        let Some((_, session)) = self.output else { return Ok(()) };
        self.kept.push(entry);
        if self.kept.len() >= FOLD_EVERY_ENTRIES {
            session.packs.fold(&session.index, self.key, &mut self.kept).await?;
        }
        Ok(())
    }
}
