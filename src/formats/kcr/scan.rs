//! Reads every partition file once, on every core, to learn what each block holds. Only that is kept.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};

use super::blocks::{Cutter, lines_of};
use super::listing::PartitionFile;
use super::{Flaw, LineParser, Values};
use crate::Result;
use crate::batch::{BatchBuilder, Codec, crc32c};
use crate::cassette::{Stats, Store, Traffic};

const BLOCKS_AT_ONCE: usize = 16;
/// A file's further bad lines are only counted.
const NAMED_BAD_LINES: usize = 100;
/// Leaves room for all that is added to an offset.
const SOUND_OFFSETS: Range<i64> = 0..1 << 62;

/// What was found in a file, or in one block of it.
#[derive(Default)]
pub(super) struct Findings {
    /// By the partition that the lines name.
    pub partitions: BTreeMap<i32, PartitionLines>,
    pub traffic: Traffic,
    pub bad_lines: Vec<BadLine>,
    pub unnamed_bad_lines: u64,
    /// The first line whose value is not hex.
    pub not_hex: Option<u64>,
    lines: u64,
}

/// The lines of one file that name one partition.
#[derive(Default)]
pub(super) struct PartitionLines {
    /// Each ends where its last line's offset says.
    pub blocks: Vec<LineBlock>,
    /// From its first line's offset to just past its last one's.
    pub offsets: Range<i64>,
    /// Whether an offset repeats, goes backwards or cannot be one.
    pub is_disordered: bool,
    records: u64,
}

pub(super) struct LineBlock {
    pub until: i64,
    pub position: u64,
    pub length: u32,
    pub checksum: u32,
    pub stats: Stats,
}

pub(super) struct BadLine {
    /// Counted from 1.
    pub number: u64,
    pub flaw: Flaw,
    /// Whether the file ends inside it.
    pub is_cut_off: bool,
    /// How many records of the file's own partition come before it, and the offset after them.
    pub records_before: u64,
    pub next_offset: i64,
}

/// The findings of each file, in their order.
pub(super) async fn scan(store: &Store, files: &[PartitionFile], values: Values) -> Result<Vec<Findings>> {
    let cutters = files.iter().map(|file| (file.partition, Cutter::new(store.clone(), file.entry.clone())));
    let blocks = stream::iter(cutters.enumerate().collect::<Vec<_>>()).flat_map(|(place, (partition, cutter))| {
        stream::try_unfold(cutter, move |mut cutter| async move {
            Ok(cutter.next().await?.map(|(position, text)| ((place, partition, position, text), cutter)))
        })
    });
    let scans = blocks.map(|block: Result<_>| async move {
        let (place, partition, position, text) = block?;
        Ok((place, tokio::spawn(async move { Findings::of_block(&text, position, partition, values) }).await??))
    });
    let mut scans: stream::BoxStream<'_, Result<_>> = scans.buffered(BLOCKS_AT_ONCE).boxed();
    let mut findings: Vec<_> = files.iter().map(|_| Findings::default()).collect();
    while let Some((place, block)) = scans.try_next().await? {
        findings[place].append(block, files[place].partition);
    }
    Ok(findings)
}

impl Findings {
    fn of_block(text: &Bytes, position: u64, own_partition: i32, values: Values) -> Result<Self> {
        let (mut found, mut parser) = (Self::default(), LineParser::new(values));
        let mut builders = BTreeMap::<i32, BatchBuilder>::new();
        for line in lines_of(text) {
            found.lines += 1;
            match parser.parse(line) {
                Ok(None) => {}
                Ok(Some((partition, record))) => {
                    found.partitions.entry(partition).or_default().append(PartitionLines::of_one(record.offset));
                    builders.entry(partition).or_default().push(&record);
                }
                Err(flaw) => {
                    found.not_hex = found.not_hex.or(matches!(flaw, Flaw::NotHex).then_some(found.lines));
                    let is_cut_off = matches!(flaw, Flaw::Incomplete) && !line.ends_with(b"\n");
                    let (records_before, next_offset) = found.reach(own_partition);
                    found.name(BadLine { number: found.lines, flaw, is_cut_off, records_before, next_offset });
                }
            }
        }
        let (length, checksum) = (text.len() as u32, crc32c(text));
        for (lines, builder) in found.partitions.values_mut().zip(builders.values_mut()) {
            let stats = Stats::of(builder.finish(Codec::None)?.as_slice(), &mut found.traffic);
            lines.blocks.push(LineBlock { until: lines.offsets.end, position, length, checksum, stats });
        }
        Ok(found)
    }

    /// Adds what the file's next block holds.
    fn append(&mut self, block: Self, own_partition: i32) {
        let (records, next_offset) = self.reach(own_partition);
        for bad in block.bad_lines {
            let (number, records_before) = (self.lines + bad.number, records + bad.records_before);
            self.name(BadLine { number, records_before, next_offset: bad.next_offset.max(next_offset), ..bad });
        }
        for (partition, lines) in block.partitions {
            self.partitions.entry(partition).or_default().append(lines);
        }
        self.traffic.merge(&block.traffic);
        self.not_hex = self.not_hex.or(block.not_hex.map(|number| self.lines + number));
        self.unnamed_bad_lines += block.unnamed_bad_lines;
        self.lines += block.lines;
    }

    fn name(&mut self, bad: BadLine) {
        if self.bad_lines.len() < NAMED_BAD_LINES { self.bad_lines.push(bad) } else { self.unnamed_bad_lines += 1 }
    }

    /// How many records a partition has so far, and the offset after them.
    fn reach(&self, partition: i32) -> (u64, i64) {
        self.partitions.get(&partition).map_or((0, 0), |lines| (lines.records, lines.offsets.end))
    }
}

impl PartitionLines {
    fn of_one(offset: i64) -> Self {
        let (offsets, is_disordered) = (offset..offset.saturating_add(1), !SOUND_OFFSETS.contains(&offset));
        Self { blocks: Vec::new(), offsets, is_disordered, records: 1 }
    }

    fn append(&mut self, mut next: Self) {
        if self.records == 0 {
            self.offsets = next.offsets.start..next.offsets.start;
        }
        self.is_disordered |= next.is_disordered || next.offsets.start < self.offsets.end;
        self.offsets.end = next.offsets.end;
        self.records += next.records;
        self.blocks.append(&mut next.blocks);
    }

    /// Counts the records from 0, in place of the lines' own offsets.
    pub fn renumber(&mut self) {
        self.offsets = 0..0;
        for block in &mut self.blocks {
            self.offsets.end += block.stats.records as i64;
            block.until = self.offsets.end;
        }
    }
}
