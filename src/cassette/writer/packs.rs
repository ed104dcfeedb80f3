//! Puts blocks and nodes into packs, and writes those in the background.

use std::collections::{BTreeSet, VecDeque};

use bytes::Bytes;
use tokio::task::JoinHandle;

use crate::Result;
use crate::batch::crc32c;
use crate::budget::Budget;
use crate::cassette::entry::{Entry, File};
use crate::cassette::index::{Index, PartitionKey, TopicKey};
use crate::cassette::layout::PackId;
use crate::cassette::pack::{Item, ListLine, PREFIX_BYTES};
use crate::cassette::store::Upload;
use crate::cassette::{Store, document};

const PACK_BYTES: u64 = 16 << 20;
/// On a disk, a pack is written a section at a time.
const SECTION_BYTES: u64 = 256 << 10;
const SECTION_ITEMS: usize = 20_000;
/// What all writes that are under way may hold.
const WRITING_BYTES: u32 = 56 << 20;
/// So many entries of one level are folded into a node of the next, which has at most `MAX_CHILDREN`.
const FOLD_AT: usize = 8;
const MAX_CHILDREN: usize = 64;

type Write = JoinHandle<Result<Option<Upload>>>;

pub(in crate::cassette) struct PackWriter {
    store: Store,
    /// The pack being filled. All before it are complete, or being written.
    pub id: PackId,
    /// Its length, with the open section's prefix and data.
    length: u64,
    described: BTreeSet<TopicKey>,
    section: Vec<Bytes>,
    section_bytes: u64,
    list: Vec<ListLine>,
    /// Whole sections that no write has been started for.
    unwritten: Vec<Bytes>,
    /// Each write takes the file from the one before, so nothing is written after a failure.
    last_write: Option<Write>,
    finishing: VecDeque<Write>,
    budget: Budget,
}

impl PackWriter {
    pub fn new(store: &Store, id: PackId) -> Self {
        Self {
            store: store.clone(),
            id,
            length: 0,
            described: BTreeSet::new(),
            section: Vec::new(),
            section_bytes: 0,
            list: Vec::new(),
            unwritten: Vec::new(),
            last_write: None,
            finishing: VecDeque::new(),
            budget: Budget::new(WRITING_BYTES),
        }
    }

    /// Stores an item's bytes, and gives its entry with their new place.
    pub async fn add(&mut self, index: &Index, mut item: Item, pieces: Vec<Bytes>) -> Result<Entry> {
        if self.length == 0 {
            let origin = (index.head.origin.clone(), index.head.recipients.clone());
            self.list.push(ListLine { origin: Some(origin), ..ListLine::default() });
        }
        if self.section.is_empty() {
            self.section.push(Bytes::new());
            self.length += PREFIX_BYTES as u64;
        }
        if item.entry.level == 0 && self.described.insert(item.key.topic.clone()) {
            let topic =
                index.topics.get(&item.key.topic).map(|topic| (item.key.topic.clone(), topic.description.clone()));
            self.list.push(ListLine { topic, ..ListLine::default() });
        }
        (item.entry.file, item.entry.position) = (File::Pack(self.id), self.length);
        let entry = item.entry.clone();
        self.length += u64::from(entry.length);
        self.section_bytes += u64::from(entry.length);
        self.section.extend(pieces);
        self.list.push(ListLine { item: Some(item), ..ListLine::default() });
        if self.length >= PACK_BYTES {
            self.write(true).await?;
        } else if self.list.len() >= SECTION_ITEMS || (self.section_bytes >= SECTION_BYTES && !self.store.is_bucket()) {
            self.write(false).await?;
        }
        Ok(entry)
    }

    /// Stores a block's bytes again, as they are.
    pub async fn copy(&mut self, index: &Index, key: &PartitionKey, block: Entry, stored: Bytes) -> Result<Entry> {
        let is_compacted =
            index.topics.get(&key.topic).is_some_and(|own| own.description.settings.has_policy("compact"));
        let rewrites = index.partitions.get(key).filter(|_| is_compacted).map_or(0, |own| own.state.rewrites);
        let item = Item { key: key.clone(), entry: block, leader_epoch: None, has_gaps: false, rewrites };
        self.add(index, item, vec![stored]).await
    }

    /// Stores some entries as a node, and gives the entry for it.
    pub async fn add_node(&mut self, index: &Index, key: &PartitionKey, children: &[Entry]) -> Result<Option<Entry>> {
        let (Some(first), Some(last)) = (children.first(), children.last()) else { return Ok(None) };
        let stored = document::encode(children)?;
        let level = children.iter().map(|child| child.level).max().unwrap_or(0).saturating_add(1);
        let (length, checksum) = (stored.len() as u32, crc32c(&stored));
        let node = Entry { until: last.until, level, length, checksum, zstd: false, ..first.clone() };
        self.copy(index, key, node.summing(children), stored.into()).await.map(Some)
    }

    /// Folds the last entries into nodes wherever a level has enough, so that a few of each level remain.
    pub async fn fold(&mut self, index: &Index, key: &PartitionKey, entries: &mut Vec<Entry>) -> Result<()> {
        let mut level = 0;
        while entries.iter().any(|entry| entry.level >= level) {
            let start = entries.iter().rposition(|entry| entry.level > level).map_or(0, |last| last + 1);
            let end = entries.iter().rposition(|entry| entry.level == level).map_or(0, |last| last + 1);
            if end >= start + FOLD_AT {
                let mut nodes = Vec::new();
                for children in entries[start..end].chunks(MAX_CHILDREN) {
                    nodes.extend(self.add_node(index, key, children).await?);
                }
                entries.splice(start..end, nodes);
            }
            level += 1;
        }
        entries.shrink_to_fit();
        Ok(())
    }

    /// Starts writing what a disk can take now. It then survives a crash of the process.
    pub async fn flush(&mut self) -> Result<()> {
        if !self.store.is_bucket() && !self.section.is_empty() {
            self.write(false).await?;
        }
        if let Some(write) = self.last_write.take_if(|write| write.is_finished()) {
            let upload = write.await??;
            self.last_write = Some(tokio::spawn(std::future::ready(Ok(upload))));
        }
        self.check().await
    }

    /// Completes the open pack, and waits until every pack is durable.
    pub async fn sync(&mut self) -> Result<()> {
        if self.length > 0 {
            self.write(true).await?;
        }
        while let Some(write) = self.finishing.pop_front() {
            write.await??;
        }
        Ok(())
    }

    async fn check(&mut self) -> Result<()> {
        while let Some(write) = self.finishing.pop_front_if(|write| write.is_finished()) {
            write.await??;
        }
        Ok(())
    }

    async fn write(&mut self, completes: bool) -> Result<()> {
        self.end_section()?;
        if !completes && self.store.is_bucket() {
            return Ok(());
        }
        let pieces = std::mem::take(&mut self.unwritten);
        let reservation = self.budget.reserve(pieces.iter().map(Bytes::len).sum()).await;
        let (before, new) = (self.last_write.take(), self.store.create(self.id.to_string()));
        let write = tokio::spawn(async move {
            let _reservation = reservation;
            let mut upload = match before {
                Some(before) => before.await??.unwrap_or(new),
                None => new,
            };
            upload.append(pieces).await?;
            if completes { upload.finish().await.map(|()| None) } else { Ok(Some(upload)) }
        });
        if completes {
            self.finishing.push_back(write);
            (self.id.number, self.length, self.described) = (self.id.number + 1, 0, BTreeSet::new());
        } else {
            self.last_write = Some(write);
        }
        self.check().await
    }

    fn end_section(&mut self) -> Result<()> {
        if let Some(prefix) = self.section.first_mut() {
            let list = document::encode(self.list.drain(..))?;
            let lengths = [std::mem::take(&mut self.section_bytes) as u32, list.len() as u32];
            *prefix = lengths.map(u32::to_le_bytes).concat().into();
            self.length += list.len() as u64;
            self.unwritten.extend(self.section.drain(..).chain([list.into()]).filter(|piece| !piece.is_empty()));
        }
        Ok(())
    }
}
