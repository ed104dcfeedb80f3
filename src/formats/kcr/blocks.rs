//! Cuts a partition file into blocks of whole lines, and turns a block into batches.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::{LineParser, Values};
use crate::batch::{Batch, BatchBuilder, Codec, MAX_BATCH_BYTES, Record};
use crate::cassette::StoredFile;
use crate::cassette::{Decoder, Entry, Store};
use crate::{Error, Result};

/// Small, since playback holds a block of every partition, and parses it again if it may keep only a part.
const BLOCK_BYTES: usize = 256 << 10;
const READ_BYTES: usize = 4 << 20;
const MAX_LINE_BYTES: usize = MAX_BATCH_BYTES;

/// How to read the blocks of one partition in a file.
#[derive(Debug)]
pub(super) struct Lines {
    pub(super) values: Values,
    /// The lines that name another are skipped.
    pub partition: i32,
    /// Whether records are counted from 0, because the lines' own offsets do not rise.
    pub renumbered: bool,
    /// By its position, the offset after each block.
    pub ends: BTreeMap<u64, i64>,
}

impl Decoder for Lines {
    /// The scan has named the block's bad lines.
    fn batches(&self, text: &[u8], block: &Entry) -> Result<Vec<Batch>> {
        let until = self.ends.get(&block.position).copied().unwrap_or(block.until);
        let (mut parser, mut builder, mut batches) = (LineParser::new(self.values), BatchBuilder::default(), vec![]);
        for line in lines_of(text) {
            match parser.parse(line) {
                Ok(Some((partition, record))) if partition == self.partition => {
                    self.push(&record, &mut builder, &mut batches)?;
                }
                _ => {}
            }
        }
        let renumber = |batch: Batch| batch.at_offset(until - i64::from(batch.record_count()));
        batches.extend(builder.finish(Codec::None)?.map(|batch| if self.renumbered { renumber(batch) } else { batch }));
        Ok(batches)
    }
}

impl Lines {
    fn push(&self, record: &Record<'_>, builder: &mut BatchBuilder, batches: &mut Vec<Batch>) -> Result<()> {
        if self.renumbered {
            builder.push(record);
        } else if builder.push_at_offset(record).is_err() {
            // The gap before it is wider than a batch can span.
            batches.extend(builder.finish(Codec::None)?);
            builder.push_at_offset(record)?;
        }
        Ok(())
    }
}

/// Each line, with its end if it has one.
pub(super) fn lines_of(mut text: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let length = memchr::memchr(b'\n', text).map_or(text.len(), |end| end + 1);
        text.split_off(..length).filter(|line| !line.is_empty())
    })
}

/// Reads a file from its start, a block at a time.
pub(super) struct Cutter {
    store: Store,
    entry: StoredFile,
    position: u64,
    /// The bytes from `position` on that have been read.
    ahead: Bytes,
}

impl Cutter {
    pub fn new(store: Store, entry: StoredFile) -> Self {
        Self { store, entry, position: 0, ahead: Bytes::new() }
    }

    /// The next block and its position, or nothing at the end.
    pub async fn next(&mut self) -> Result<Option<(u64, Bytes)>> {
        loop {
            let line_end = self.ahead.get(BLOCK_BYTES..).and_then(|rest| memchr::memchr(b'\n', rest));
            let is_all_read = self.position + self.ahead.len() as u64 == self.entry.length;
            let length = line_end.map(|end| BLOCK_BYTES + end + 1).or(is_all_read.then_some(self.ahead.len()));
            if let Some(length) = length {
                let position = self.position;
                self.position += length as u64;
                return Ok((length > 0).then(|| (position, self.ahead.split_to(length))));
            }
            self.read_further().await?;
        }
    }

    async fn read_further(&mut self) -> Result<()> {
        let held = std::mem::take(&mut self.ahead).len();
        if held >= BLOCK_BYTES + MAX_LINE_BYTES {
            let problem = Error::failed(format_args!("a line is past the limit of {} MiB", MAX_LINE_BYTES >> 20));
            return Err(problem.at(format_args!("{}, after byte {}", self.store.show(&self.entry.key), self.position)));
        }
        let wanted = (2 * held).clamp(READ_BYTES, BLOCK_BYTES + MAX_LINE_BYTES);
        let end = self.entry.length.min(self.position + wanted as u64);
        self.ahead = self.store.read_range(&self.entry.key, self.position..end).await?;
        Ok(())
    }
}
