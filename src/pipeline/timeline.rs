//! A cassette's records one at a time, in the order of their times. [`super::Source::in_time_order`] opens it.

use std::cmp::Reverse;
use std::collections::binary_heap::PeekMut;
use std::collections::{BinaryHeap, VecDeque};
use std::sync::Arc;

use tokio::sync::Semaphore;
use tokio_util::task::AbortOnDropHandle;

use super::Job;
use super::stage::spawn;
use crate::batch::{BatchBuilder, Codec, Record, TopicPartition, Unpacked, is_time};
use crate::budget::{Budget, Reservation};
use crate::cassette::{Cassette, PartitionReader};
use crate::{At, Error, Result};

/// The unpacked records of all partitions. Each has an equal share, and what a read gives beyond it is read again.
const HELD_BYTES: usize = 88 << 20;
const READING_BYTES: u32 = 16 << 20;
const LARGEST_READ_BYTES: usize = 1 << 20;
const LOADS_AT_ONCE: usize = 16;

/// A merge of the partitions in which the order within a partition always wins.
pub(crate) struct Timeline {
    cursors: Vec<TimelineCursor>,
    /// The time of each partition's next record, earliest on top. Having no time sorts first.
    heads: BinaryHeap<Reverse<(Option<i64>, usize)>>,
    /// Whether the record on top has been handed out.
    handed_out: bool,
    loader: Arc<Loader>,
}

/// One record, and what is needed to send it.
pub(crate) struct TimedRecord<'a> {
    pub partition: &'a TopicPartition,
    /// Its topic's place among the cassette's.
    pub topic: usize,
    pub record: Record<'a>,
    /// The time that sets its pace.
    pub time_ms: Option<i64>,
    /// How it was compressed.
    pub codec: Codec,
}

/// A small part of a share, so that memory is freed as the records go.
#[derive(Clone)]
struct RecordGroup {
    records: Unpacked,
    codec: Codec,
    _if_large: Option<Arc<Reservation>>,
}

/// A partition's next records.
#[derive(Clone)]
struct Loaded {
    /// Known even if there was no room for the first record.
    first_time_ms: Option<i64>,
    groups: VecDeque<RecordGroup>,
    /// The place after the groups.
    rest: PartitionReader,
}

struct TimelineCursor {
    topic: usize,
    partition: TopicPartition,
    /// Kept, so that a loop starts without waiting for the store.
    start: Loaded,
    held: Loaded,
    next: Option<AbortOnDropHandle<Result<Option<Loaded>>>>,
}

struct Loader {
    share_bytes: usize,
    group_bytes: usize,
    pace_header: Option<Vec<u8>>,
    slots: Semaphore,
    reading: Budget,
    /// For records that are too large for their partition's share. Once it is spent, they are read at their turn.
    large_records: Budget,
    job: Job,
}

impl Timeline {
    pub(super) async fn open(cassette: &Cassette, pace_header: Option<&str>, job: &Job) -> Result<Self> {
        Self::within(HELD_BYTES, cassette, pace_header, job).await
    }

    async fn within(held_bytes: usize, cassette: &Cassette, pace_header: Option<&str>, job: &Job) -> Result<Self> {
        let topics = cassette.topics.iter().enumerate();
        let partitions = topics.flat_map(|(place, topic)| topic.partitions.iter().map(move |own| (place, own)));
        let partitions: Vec<_> = partitions.filter(|(_, recorded)| recorded.stats().records > 0).collect();
        let share_bytes = held_bytes / partitions.len().max(1);
        let loader = Arc::new(Loader {
            share_bytes,
            group_bytes: (share_bytes / 16).clamp(1 << 10, 256 << 10),
            pace_header: pace_header.map(Vec::from),
            slots: Semaphore::new(LOADS_AT_ONCE),
            reading: Budget::new(READING_BYTES),
            large_records: Budget::new((held_bytes / 6) as u32),
            job: job.clone(),
        });
        let loads = partitions.iter().map(|(_, recorded)| loader.start(PartitionReader::new(Arc::clone(recorded))));
        let (loads, mut cursors, mut heads) = (Vec::from_iter(loads), Vec::new(), BinaryHeap::new());
        for ((topic, recorded), load) in partitions.into_iter().zip(loads) {
            let partition = recorded.partition().clone();
            let Some(held) = load.await?.at(&partition)? else { continue };
            let first_group = held.groups.front().filter(|group| group.records.size() <= loader.group_bytes);
            let mut rest = PartitionReader::new(Arc::clone(recorded));
            if let Some(last) = first_group.and_then(|group| group.records.records().last()) {
                rest.seek(last?.offset + 1);
            }
            let start = Loaded { groups: first_group.into_iter().cloned().collect(), rest, ..held };
            heads.push(Reverse((held.first_time_ms, cursors.len())));
            let mut cursor = TimelineCursor { topic, partition, held: start.clone(), start, next: None };
            cursor.hold(held, &loader);
            cursors.push(cursor);
        }
        Ok(Self { cursors, heads, handed_out: false, loader })
    }

    /// Goes back to the start.
    pub fn rewind(&mut self) {
        self.heads.clear();
        self.handed_out = false;
        for (place, cursor) in self.cursors.iter_mut().enumerate() {
            cursor.hold(cursor.start.clone(), &self.loader);
            self.heads.push(Reverse((cursor.start.first_time_ms, place)));
        }
    }

    /// The next record, or nothing at the end.
    pub async fn next(&mut self) -> Result<Option<TimedRecord<'_>>> {
        if std::mem::replace(&mut self.handed_out, true) {
            self.advance().await?;
        }
        let Some(&Reverse((time_ms, place))) = self.heads.peek() else { return Ok(None) };
        let cursor = &mut self.cursors[place];
        if cursor.held.groups.is_empty()
            && let Some(loaded) = self.loader.load(cursor.held.rest.clone(), true).await.at(&cursor.partition)?
        {
            cursor.hold(loaded, &self.loader);
        }
        let vanished = || Error::failed("a record could not be read a second time").at(&cursor.partition);
        let (record, codec) = cursor.head().ok_or_else(vanished)?;
        Ok(Some(TimedRecord { partition: &cursor.partition, topic: cursor.topic, record, time_ms, codec }))
    }

    async fn advance(&mut self) -> Result<()> {
        let Some(&Reverse((time_ms, place))) = self.heads.peek() else { return Ok(()) };
        let cursor = &mut self.cursors[place];
        let drop_first = |group: &mut RecordGroup| {
            group.records.drop_first();
            group.records.size() == 0
        };
        if cursor.held.groups.pop_front_if(drop_first).is_some() {
            cursor.read_ahead(&self.loader);
        }
        let mut own_time_ms = cursor.head().map(|(record, _)| self.loader.time_of(&record));
        if let Some(load) = cursor.next.take_if(|_| own_time_ms.is_none())
            && let Some(loaded) = load.await?.at(&cursor.partition)?
        {
            own_time_ms = Some(loaded.first_time_ms);
            cursor.hold(loaded, &self.loader);
        }
        match (self.heads.peek_mut(), own_time_ms) {
            (Some(mut top), Some(own_time_ms)) => *top = Reverse((time_ms.max(own_time_ms), place)),
            (top, _) => drop(top.map(PeekMut::pop)),
        }
        Ok(())
    }
}

impl TimelineCursor {
    fn hold(&mut self, loaded: Loaded, loader: &Arc<Loader>) {
        (self.held, self.next) = (loaded, None);
        if !self.held.groups.is_empty() {
            self.read_ahead(loader);
        }
    }

    /// Starts the next load once a quarter of the share is left. The load takes the other three.
    fn read_ahead(&mut self, loader: &Arc<Loader>) {
        let left_bytes: usize = self.held.groups.iter().map(|group| group.records.size()).sum();
        if self.next.is_none()
            && (self.held.groups.len() <= 1 || left_bytes <= LARGEST_READ_BYTES.min(loader.share_bytes / 4))
        {
            self.next = Some(loader.start(self.held.rest.clone()));
        }
    }

    /// The loader built the groups, so their records are well formed.
    fn head(&self) -> Option<(Record<'_>, Codec)> {
        let group = self.held.groups.front()?;
        Some((group.records.records().next()?.ok()?, group.codec))
    }
}

impl Loader {
    fn start(self: &Arc<Self>, reader: PartitionReader) -> AbortOnDropHandle<Result<Option<Loaded>>> {
        let loader = Arc::clone(self);
        spawn(async move { loader.load(reader, false).await })
    }

    /// Copies records out of their block, so that thousands of partitions need not hold a block each. With
    /// `is_needed_now`, the first record is kept whatever its size.
    async fn load(&self, mut reader: PartitionReader, is_needed_now: bool) -> Result<Option<Loaded>> {
        let _slot = self.slots.acquire().await.map_err(Error::failed)?;
        let room_bytes = self.share_bytes / 4 * 3;
        let (mut first_time_ms, mut groups, mut held_bytes) = (None, VecDeque::new(), 0);
        while first_time_ms.is_none() {
            let Some((bytes, read)) = reader.advance(room_bytes.min(LARGEST_READ_BYTES)).await? else {
                return Ok(None);
            };
            let _reading = self.reading.reserve(bytes).await;
            let chunk = read.await?;
            self.job.report_problems(&chunk);
            let (mut builder, mut codec, mut if_large) = (BatchBuilder::default(), Codec::None, None);
            'filling: for batch in chunk.batches {
                for record in batch.unpack()?.records() {
                    let record = record?;
                    let is_first = first_time_ms.is_none();
                    first_time_ms.get_or_insert_with(|| self.time_of(&record));
                    if batch.codec() != codec || !builder.has_room(&record, self.group_bytes) {
                        held_bytes += close_group(&mut builder, codec, &mut if_large, &mut groups);
                    }
                    let fits = if !is_first {
                        held_bytes + builder.size() + record.size() <= room_bytes
                    } else if is_needed_now || record.size() <= self.share_bytes / 2 {
                        true
                    } else {
                        if_large = self.large_records.try_reserve(record.size());
                        if_large.is_some()
                    };
                    if !fits || builder.push_at_offset(&record).is_err() {
                        reader.seek(record.offset);
                        break 'filling;
                    }
                    codec = batch.codec();
                }
            }
            close_group(&mut builder, codec, &mut if_large, &mut groups);
        }
        Ok(first_time_ms.map(|first_time_ms| Loaded { first_time_ms, groups, rest: reader }))
    }

    fn time_of(&self, record: &Record<'_>) -> Option<i64> {
        let in_header = self.pace_header.as_ref().and_then(|name| record.headers.time_ms(name));
        Some(in_header.unwrap_or(record.timestamp_ms)).filter(|time_ms| is_time(*time_ms))
    }
}

/// Gives the memory that the new group takes.
fn close_group(
    builder: &mut BatchBuilder,
    codec: Codec,
    if_large: &mut Option<Reservation>,
    groups: &mut VecDeque<RecordGroup>,
) -> usize {
    let Some(records) = builder.finish_unpacked() else { return 0 };
    let bytes = records.size() + 2 * size_of::<RecordGroup>();
    groups.push_back(RecordGroup { records, codec, _if_large: if_large.take().map(Arc::new) });
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cassette::Store;
    use crate::pipeline::{Creation, Destination, Selection, Sink, Timestamps, Window};

    /// With 4 partitions, 8,000 bytes give each a share of 2,000. The largest records then exceed all room.
    #[tokio::test]
    async fn records_of_any_size_come_in_time_order_in_every_run_however_little_memory_there_is() {
        let store = Store::in_bucket(Arc::new(object_store::memory::InMemory::new()));
        let (destination, job) = (Destination::Cassette(store.clone(), Creation::default()), Job::default());
        let mut sink = Sink::open(&destination, Timestamps::Original, &job).await.unwrap();
        let mut random = fastrand::Rng::with_seed(1);
        let sizes = [10, 10, 10, 10, 300, 900, 1500, 5000];
        let expected: Vec<_> = (1..400).map(|time_ms| (time_ms, random.i32(0..4), sizes[random.usize(0..8)])).collect();
        for &(timestamp_ms, partition, size) in &expected {
            let record = Record { timestamp_ms, value: Some(&[7; 5000][..size]), ..Record::default() };
            sink.push(None, Some(partition), record).await.unwrap();
        }
        sink.close().await.unwrap();

        let cassette = Selection::whole(store).open(&Window::default()).await.unwrap();
        for memory_bytes in [0, 8000, HELD_BYTES] {
            let mut timeline = Timeline::within(memory_bytes, &cassette, None, &job).await.unwrap();
            for count in [expected.len() + 1, 100, expected.len() + 1] {
                let mut found = Vec::new();
                while found.len() < count
                    && let Some(next) = timeline.next().await.unwrap()
                {
                    found.push((next.time_ms.unwrap(), next.partition.index, next.record.value.unwrap().len()));
                }
                assert_eq!(found, expected[..count.min(expected.len())], "in {memory_bytes} bytes");
                timeline.rewind();
            }
        }
    }
}
