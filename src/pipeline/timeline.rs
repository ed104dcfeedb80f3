//! All of a cassette's records, one at a time, in the order of their times.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::sync::Arc;

use tokio::sync::Semaphore;
use tokio::task::JoinHandle;

use crate::batch::{BatchBuilder, Codec, Record, TopicPartition, Unpacked, is_time};
use crate::cassette::{Cassette, PartitionReader};
use crate::{At, Error, Result};

/// Shared among the tracks. Each holds three helpings: its first, the present one and the next.
const MEMORY_BYTES: usize = 72 << 20;
const LARGEST_HELPING_BYTES: usize = 1 << 20;
const LOADS_AT_ONCE: usize = 16;

/// A merge of the tracks in which order within a track always wins.
pub(crate) struct Timeline {
    cursors: Vec<Cursor>,
    /// The time of each track's next record, earliest on top. Having no time sorts first.
    heads: BinaryHeap<Reverse<(Option<i64>, usize)>>,
    /// Whether the record on top has been handed out.
    handed_out: bool,
    pace_header: Option<Vec<u8>>,
    loader: Loader,
}

/// One record, and what is needed to send it.
pub(crate) struct Cue<'a> {
    /// Its track's place among the cassette's.
    pub track: usize,
    pub record: Record<'a>,
    /// The time that sets its pace.
    pub time_ms: Option<i64>,
    /// How it was compressed.
    pub codec: Codec,
}

/// Some of a track's records, unpacked, and the place after them.
#[derive(Clone)]
struct Helping {
    records: Unpacked,
    codec: Codec,
    rest: PartitionReader,
}

struct Cursor {
    track: usize,
    partition: TopicPartition,
    /// Kept, so that a loop starts without waiting for the store.
    first: Helping,
    present: Helping,
    next: Option<JoinHandle<Result<Option<Helping>>>>,
}

#[derive(Clone)]
struct Loader {
    helping_bytes: usize,
    turns: Arc<Semaphore>,
}

impl Timeline {
    /// With a `pace_header`, its time stands for the timestamp of each record that has it.
    pub async fn open(cassette: &Cassette, pace_header: Option<&str>) -> Result<Self> {
        let tracks: Vec<_> = cassette.partitions().enumerate().filter(|(_, track)| track.stats().records > 0).collect();
        let helping_bytes = (MEMORY_BYTES / (3 * tracks.len().max(1))).min(LARGEST_HELPING_BYTES);
        let loader = Loader { helping_bytes, turns: Arc::new(Semaphore::new(LOADS_AT_ONCE)) };
        let loads: Vec<_> =
            tracks.iter().map(|(_, track)| loader.start(PartitionReader::new(Arc::clone(track)))).collect();
        let mut cursors = Vec::new();
        for ((place, track), load) in tracks.into_iter().zip(loads) {
            if let Some(first) = load.await?? {
                let partition = track.partition().clone();
                cursors.push(Cursor { track: place, partition, present: first.clone(), first, next: None });
            }
        }
        let pace_header = pace_header.map(Vec::from);
        let mut timeline = Self { cursors, heads: BinaryHeap::new(), handed_out: false, pace_header, loader };
        timeline.rewind();
        Ok(timeline)
    }

    /// Goes back to the start.
    pub fn rewind(&mut self) {
        self.heads.clear();
        self.handed_out = false;
        for (place, cursor) in self.cursors.iter_mut().enumerate() {
            cursor.serve(cursor.first.clone(), &self.loader);
            self.heads
                .extend(cursor.head().map(|record| Reverse((time_of(&record, self.pace_header.as_deref()), place))));
        }
    }

    /// The next record, or nothing at the end.
    pub async fn next(&mut self) -> Result<Option<Cue<'_>>> {
        if std::mem::replace(&mut self.handed_out, true) {
            self.advance().await?;
        }
        let Some(&Reverse((time_ms, place))) = self.heads.peek() else { return Ok(None) };
        let cursor = &self.cursors[place];
        Ok(cursor.head().map(|record| Cue { track: cursor.track, record, time_ms, codec: cursor.present.codec }))
    }

    async fn advance(&mut self) -> Result<()> {
        let Some(&Reverse((time_ms, place))) = self.heads.peek() else { return Ok(()) };
        let cursor = &mut self.cursors[place];
        cursor.present.records.drop_first();
        if cursor.present.records.size() == 0
            && let Some(load) = cursor.next.take()
            && let Some(helping) = load.await?.at(&cursor.partition)?
        {
            cursor.serve(helping, &self.loader);
        }
        let own_time_ms = cursor.head().map(|record| time_of(&record, self.pace_header.as_deref()));
        match (self.heads.peek_mut(), own_time_ms) {
            (Some(mut top), Some(own_time_ms)) => *top = Reverse((time_ms.max(own_time_ms), place)),
            (top, _) => drop(top.map(PeekMut::pop)),
        }
        Ok(())
    }
}

impl Cursor {
    fn serve(&mut self, helping: Helping, loader: &Loader) {
        self.next = (!helping.rest.is_spent()).then(|| loader.start(helping.rest.clone()));
        self.present = helping;
    }

    /// A helping's records were built by the loader, so they are sound.
    fn head(&self) -> Option<Record<'_>> {
        self.present.records.records().next()?.ok()
    }
}

impl Loader {
    fn start(&self, reader: PartitionReader) -> JoinHandle<Result<Option<Helping>>> {
        tokio::spawn(self.clone().load(reader))
    }

    /// Copies out no more than a helping, so that thousands of tracks need not hold a block each.
    async fn load(self, mut reader: PartitionReader) -> Result<Option<Helping>> {
        let _turn = self.turns.acquire().await.map_err(Error::failed)?;
        let (mut builder, mut codec) = (BatchBuilder::default(), Codec::None);
        while builder.is_empty() {
            let Some(read) = reader.advance(self.helping_bytes).await? else { return Ok(None) };
            'filling: for batch in read.await?.batches {
                let is_first = builder.is_empty();
                let unpacked = batch.unpack()?;
                for record in unpacked.records() {
                    let record = record?;
                    let full = !builder.is_empty() && !builder.has_room(&record, self.helping_bytes);
                    if full || !(is_first || batch.codec() == codec) || builder.push_at_offset(&record).is_err() {
                        reader.seek(record.offset);
                        break 'filling;
                    }
                    codec = batch.codec();
                }
            }
        }
        let records = builder.finish(Codec::None)?.map(|batch| batch.unpack()).transpose()?;
        Ok(records.map(|records| Helping { records, codec, rest: reader }))
    }
}

fn time_of(record: &Record<'_>, pace_header: Option<&[u8]>) -> Option<i64> {
    let in_header = pace_header.and_then(|name| record.headers.time_ms(name));
    Some(in_header.unwrap_or(record.timestamp_ms)).filter(|time_ms| is_time(*time_ms))
}
