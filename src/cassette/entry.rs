//! An entry of the index: a range of one partition's offsets, what it holds, and where it is stored.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::Stats;
use super::document::is_default;
use super::layout::PackId;
use crate::batch::{Batch, MAX_BATCH_BYTES, zstd_decompress};
use crate::{Error, Result, check_topic_name};

/// Batches are written and read in blocks of about this size. A larger batch is a block by itself.
pub(super) const BLOCK_BYTES: usize = 512 << 10;
/// Leaves room for zstd and age to make the largest block grow.
pub(super) const MAX_BLOCK_BYTES: usize = MAX_BATCH_BYTES + (4 << 20);
/// Far more than any cassette needs.
pub(super) const MAX_LEVELS: u8 = 64;
/// Kafka is younger than the year 2000, so an earlier timestamp is a clock that was never set, or one in seconds.
const EARLIEST_BELIEVED_MS: i64 = 946_684_800_000;

/// At level 0 it points to a block of batches. Above that it points to a node: a list of entries of lower levels.
///
/// Only its own offsets count, though the block or node may hold more.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Entry {
    pub from: i64,
    pub until: i64,
    #[serde(default, skip_serializing_if = "is_default")]
    pub level: u8,
    pub file: File,
    pub position: u64,
    pub length: u32,
    pub checksum: u32,
    #[serde(default, skip_serializing_if = "is_default")]
    pub zstd: bool,
    /// The first and the last of the index's lists of recipients that its blocks are encrypted to.
    #[serde(default, skip_serializing_if = "is_default")]
    pub recipients: Option<[u16; 2]>,
    /// When its latest block was recorded, by the recorder's clock.
    pub recorded_ms: i64,
    /// The size of its blocks in their files.
    pub stored_bytes: u64,
    pub stats: Stats,
}

/// A file that entries point into.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub(crate) enum File {
    Pack(PackId),
    /// A log segment under `topics/`, adopted from an earlier format.
    Segment(Arc<String>),
    /// Only ever in memory.
    Foreign(Arc<Foreign>),
}

/// A file in another format, and how to read it.
#[derive(Debug)]
pub(crate) struct Foreign {
    pub key: String,
    pub decoder: Box<dyn Decoder>,
}

/// Gives meaning to the bytes that an entry points to.
pub(crate) trait Decoder: fmt::Debug + Send + Sync {
    fn batches(&self, _stored: &[u8], _block: &Entry) -> Result<Vec<Batch>> {
        Err(Error::damaged("it holds no records"))
    }

    fn children(&self, _stored: &[u8]) -> Result<Vec<Entry>> {
        Err(Error::damaged("it holds no index"))
    }
}

impl Entry {
    /// A block that is neither compressed nor encrypted.
    pub fn block(offsets: Range<i64>, file: File, position: u64, length: u32, checksum: u32, stats: Stats) -> Self {
        Self {
            from: offsets.start,
            until: offsets.end,
            level: 0,
            file,
            position,
            length,
            checksum,
            zstd: false,
            recipients: None,
            recorded_ms: i64::MAX,
            stored_bytes: length.into(),
            stats,
        }
    }

    /// The same entry, counting what `children` hold.
    pub(super) fn summing(self, children: &[Self]) -> Self {
        let recipients = children.iter().filter_map(|child| child.recipients);
        Self {
            recipients: recipients.reduce(|a, b| [a[0].min(b[0]), a[1].max(b[1])]),
            recorded_ms: children.iter().map(|child| child.recorded_ms).max().unwrap_or(self.recorded_ms),
            stored_bytes: stored_bytes(children),
            stats: children.iter().map(|child| child.stats).sum(),
            ..self
        }
    }

    pub(super) fn can_be_stored(&self) -> bool {
        !matches!(self.file, File::Foreign(_))
    }

    pub(super) fn offsets(&self) -> Range<i64> {
        self.from..self.until
    }

    pub(super) fn span(&self) -> Range<u64> {
        self.position..self.position.saturating_add(self.length.into())
    }

    /// The part within `offsets`, if any. Its counts are still those of the whole.
    pub(super) fn clipped(&self, offsets: &Range<i64>) -> Option<Self> {
        let (from, until) = (self.from.max(offsets.start), self.until.min(offsets.end));
        (from < until).then(|| Self { from, until, ..self.clone() })
    }

    /// The latest time at which one of its records can have been written. A timestamp that cannot be true counts as
    /// the time of recording.
    pub(super) fn written_ms(&self) -> i64 {
        let Stats { earliest_ms, latest_ms, has_zero_time, has_no_time, .. } = self.stats;
        let latest_ms =
            latest_ms.filter(|_| earliest_ms >= Some(EARLIEST_BELIEVED_MS) && !has_zero_time && !has_no_time);
        latest_ms.unwrap_or(i64::MAX).min(self.recorded_ms)
    }
}

pub(super) fn stored_bytes(entries: &[Entry]) -> u64 {
    entries.iter().fold(0, |sum, entry| sum.saturating_add(entry.stored_bytes))
}

/// Refuses entries that are out of order or impossible, or not below `level`.
pub(super) fn check_entries(entries: &[Entry], level: u8) -> Result<()> {
    let is_sound = |entry: &Entry| {
        let size = entry.stats.bytes.max(entry.length.into());
        (0..entry.until).contains(&entry.from)
            && entry.level < level
            && entry.length as usize <= MAX_BLOCK_BYTES
            && (entry.level > 0 || size <= MAX_BLOCK_BYTES as u64)
    };
    if entries.iter().all(is_sound) && entries.is_sorted_by(|a, b| a.until <= b.from) {
        return Ok(());
    }
    Err(Error::damaged("its entries contradict each other"))
}

/// The batches of a block that is not encrypted.
pub(super) fn batches_in(stored: Bytes, zstd: bool) -> Result<Vec<Batch>> {
    let mut log = if zstd { zstd_decompress(&stored, MAX_BLOCK_BYTES)?.into() } else { stored };
    let batches = std::iter::from_fn(|| Batch::split_from(&mut log).transpose()).collect::<Result<_>>()?;
    if log.is_empty() { Ok(batches) } else { Err(Error::damaged("a batch is cut short")) }
}

impl File {
    pub fn key(&self) -> String {
        match self {
            Self::Pack(id) => id.to_string(),
            Self::Segment(key) => key.to_string(),
            Self::Foreign(file) => file.key.clone(),
        }
    }
}

impl PartialEq for File {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Pack(a), Self::Pack(b)) => a == b,
            (Self::Segment(a), Self::Segment(b)) => a == b,
            (Self::Foreign(a), Self::Foreign(b)) => a.key == b.key,
            _ => false,
        }
    }
}

impl From<File> for String {
    fn from(file: File) -> Self {
        file.key()
    }
}

impl TryFrom<String> for File {
    type Error = &'static str;

    /// No name that passes can lead out of the cassette.
    fn try_from(key: String) -> Result<Self, Self::Error> {
        if let Some(id) = PackId::parse(&key) {
            return Ok(Self::Pack(id));
        }
        let is_plain = |part: &str| part.split('~').all(|piece| check_topic_name(piece).is_ok());
        let is_segment = key.starts_with("topics/") && (key.ends_with(".log") || key.ends_with(".log.zst"));
        (is_segment && key.split('/').all(is_plain)).then(|| Self::Segment(key.into())).ok_or("not a cassette's file")
    }
}
