//! Writes a cassette: data, then its sync, then its seal, then whatever refers to the seal.

mod founding;
mod lane;
mod pipeline;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};

use self::lane::Lane;
use self::pipeline::Pipeline;
use super::groups::{self, Positions};
use super::layout::{self, Kind, Stem};
use super::runs::Run;
use super::seal::Seal;
use super::segment::Place;
use super::{Cassette, Origin, PartitionReader, RecordedPartition, Store, TopicDescription, documents};
use crate::batch::{Batch, Chunk, TopicPartition};
use crate::topic::check_partition_count;
use crate::{Error, Result};

const WRITES_AT_ONCE: usize = 32;
/// What all partitions together may hold back while they wait for more.
const HELD_BYTES: usize = 32 << 20;
/// What one segment, and all together, may keep in memory where files cannot be appended to.
const OBJECT_BYTES: usize = 16 << 20;
const BUFFERED_BYTES: usize = 48 << 20;

/// Where a new tape starts.
#[derive(Clone, Debug)]
pub(crate) struct Opening {
    pub partition: TopicPartition,
    pub offset: i64,
}

/// One writer of one cassette. Dropping it is a crash: the cassette opens, and says that it was not closed.
pub(crate) struct Writer {
    store: Store,
    id: String,
    lanes: HashMap<TopicPartition, Lane>,
    pipeline: Pipeline,
    /// The sum over the lanes.
    buffered_bytes: usize,
    /// The ends that its run last told of.
    promised: BTreeMap<TopicPartition, i64>,
    /// All that its partitions held at this time has been appended.
    pub caught_up_ms: Option<i64>,
}

impl Writer {
    /// Starts a new cassette, or joins one of the same origin and gives what it holds.
    pub async fn open(store: &Store, origin: &Origin) -> Result<(Self, Option<Cassette>)> {
        let is_new = founding::found_or_join(store, origin).await?;
        Ok((Self::new(store), if is_new { None } else { Some(Cassette::open(store, |_| true).await?) }))
    }

    /// The same, without reading what the cassette holds.
    pub async fn join(store: &Store, origin: &Origin) -> Result<Self> {
        founding::found_or_join(store, origin).await.map(|_| Self::new(store))
    }

    fn new(store: &Store) -> Self {
        Self {
            store: store.clone(),
            id: layout::new_writer_id(),
            lanes: HashMap::new(),
            pipeline: Pipeline::new(),
            buffered_bytes: 0,
            promised: BTreeMap::new(),
            caught_up_ms: None,
        }
    }

    /// Makes it durable that these partitions of these topics are being recorded, and from where.
    pub async fn begin(&mut self, topics: &[TopicDescription], openings: &[Opening]) -> Result<()> {
        check_partition_count(self.lanes.len() + openings.len())?;
        self.describe(topics, openings).await?;
        openings.iter().for_each(|opening| self.open_lane(&opening.partition, opening.offset));
        self.announce().await
    }

    /// Writes the starts of the new partitions, and then the topics that refer to them.
    pub async fn describe(&self, topics: &[TopicDescription], openings: &[Opening]) -> Result<()> {
        topics.iter().try_for_each(|topic| crate::check_topic_name(&topic.name))?;
        let starts = openings.iter().map(|Opening { partition, offset }| {
            let key = Stem { offset: *offset, writer: self.id.clone() }.key(partition, Kind::Start);
            (key, Seal::new(partition, *offset..*offset))
        });
        save_all(&self.store, starts.collect()).await?;
        save_all(&self.store, topics.iter().map(|topic| (layout::topic_key(&topic.name), topic.clone())).collect())
            .await
    }

    /// Goes on from a track's end, and gives the leader epoch there. What another left unsealed is copied into the
    /// chain, as the source may no longer have it.
    pub async fn resume(&mut self, track: &Arc<RecordedPartition>) -> Result<Option<i32>> {
        self.open_lane(track.partition(), track.sealed.until);
        let (mut reader, mut leader_epoch) = (PartitionReader::new(Arc::clone(track)), track.sealed.leader_epoch);
        reader.seek(track.sealed.until);
        while let Some((_, read)) = reader.advance(0).await? {
            let chunk = read.await?;
            leader_epoch = chunk.batches.last().and_then(Batch::leader_epoch);
            self.append(Chunk { leader_epoch, ..chunk }).await?;
        }
        Ok(leader_epoch)
    }

    /// A lane that was used before must have been sealed since.
    fn open_lane(&mut self, partition: &TopicPartition, offset: i64) {
        if self.lanes.get(partition).is_none_or(|lane| lane.sealed_until() < offset) {
            let place = Place { store: self.store.clone(), partition: partition.clone() };
            self.lanes.insert(partition.clone(), Lane::new(place, Stem { offset, writer: self.id.clone() }));
        }
    }

    /// Takes a partition's next batches, waiting while too much is unwritten.
    pub async fn append(&mut self, chunk: Chunk) -> Result<()> {
        let hold_bytes = (HELD_BYTES / self.lanes.len().max(1)).min(128 << 10);
        let lane = self.lanes.get_mut(&chunk.partition);
        let lane = lane.ok_or_else(|| Error::failed("the partition was not begun").at(&chunk.partition))?;
        let others_bytes = self.buffered_bytes.saturating_sub(lane.buffered_bytes());
        lane.append(chunk, hold_bytes, &self.pipeline).await?;
        if lane.buffered_bytes() >= OBJECT_BYTES {
            lane.seal(&self.pipeline).await?;
        }
        self.buffered_bytes = others_bytes + lane.buffered_bytes();
        // The largest first, which makes the fewest objects.
        while self.buffered_bytes > BUFFERED_BYTES
            && let Some(largest) = self.lanes.values_mut().max_by_key(|lane| lane.buffered_bytes())
        {
            self.buffered_bytes -= largest.buffered_bytes();
            largest.seal(&self.pipeline).await?;
        }
        Ok(())
    }

    /// Starts writing all that is held back. Once it is on a disk, it survives a crash of the process.
    pub async fn flush(&mut self) -> Result<()> {
        if !self.store.is_bucket() {
            for lane in self.lanes.values_mut() {
                lane.write_held(&self.pipeline).await?;
            }
        }
        self.pipeline.check()
    }

    /// Seals all that was appended, and gives the offset up to which each partition is now durable.
    pub async fn seal(&mut self) -> Result<&BTreeMap<TopicPartition, i64>> {
        self.seal_lanes().await?;
        if self.lanes.iter().any(|(partition, lane)| self.promised.get(partition) != Some(&lane.sealed_until())) {
            self.save_run(false).await?;
        }
        Ok(&self.promised)
    }

    /// Says in the cassette that this writer is at work, and on which partitions.
    pub async fn announce(&mut self) -> Result<()> {
        self.save_run(false).await
    }

    /// Keeps what was seen at `time_ms` of the groups' positions in each of these topics.
    pub async fn capture(&self, topics: Vec<(Arc<str>, Positions)>, time_ms: i64) -> Result<()> {
        let (store, stem) = (&self.store, &Stem { offset: time_ms, writer: self.id.clone() });
        let saves = stream::iter(topics)
            .map(|(topic, positions)| async move { groups::save(store, &topic, positions, stem.clone()).await });
        saves.buffer_unordered(WRITES_AT_ONCE).try_collect().await
    }

    /// Seals everything, and records every partition's end.
    pub async fn close(mut self) -> Result<()> {
        self.seal_lanes().await?;
        self.save_run(true).await
    }

    async fn seal_lanes(&mut self) -> Result<()> {
        self.flush().await?;
        for lane in self.lanes.values_mut() {
            lane.seal(&self.pipeline).await?;
        }
        self.buffered_bytes = 0;
        self.pipeline.drain().await
    }

    async fn save_run(&mut self, closed: bool) -> Result<()> {
        self.pipeline.drain().await?;
        self.promised = self.lanes.iter().map(|(partition, lane)| (partition.clone(), lane.sealed_until())).collect();
        let mut run = Run { closed, caught_up_ms: self.caught_up_ms, ..Run::default() };
        for (partition, end) in &self.promised {
            run.ends.entry(partition.topic.to_string()).or_default().insert(partition.index, *end);
        }
        documents::save(&self.store, &layout::run_key(&self.id), &run).await
    }
}

async fn save_all<T: serde::Serialize>(store: &Store, documents: Vec<(String, T)>) -> Result<()> {
    let saves =
        stream::iter(documents).map(|(key, document)| async move { documents::save(store, &key, &document).await });
    saves.buffer_unordered(WRITES_AT_ONCE).try_collect().await
}
