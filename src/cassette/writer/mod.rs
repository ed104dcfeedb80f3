//! Writes a cassette: data, then its sync, then its seal, then whatever refers to the seal.

mod lane;
mod pipeline;

use std::collections::{BTreeMap, HashMap};

use futures::{StreamExt, TryStreamExt, stream};

use self::lane::Lane;
use self::pipeline::Pipeline;
use super::documents::{self, Manifest, Run};
use super::layout::{self, Kind, Stem};
use super::seal::Seal;
use super::segment::Place;
use super::{Cassette, FORMAT_VERSION, Origin, Store, TopicDescription};
use crate::batch::{Chunk, TopicPartition, now_ms};
use crate::topic::check_partition_count;
use crate::{Error, Result};

const WRITES_AT_ONCE: usize = 32;
/// What all partitions together may hold back while they wait for more.
const HELD_BYTES: usize = 32 << 20;

/// Where the writing of a partition starts.
#[derive(Clone, Debug)]
pub(crate) struct Opening {
    pub partition: TopicPartition,
    pub offset: i64,
    /// Whether the cassette has no tape of it yet. If it has, `offset` is where its seals end.
    pub is_new: bool,
}

/// One writer of one cassette. Dropping it is a crash: the cassette opens, and says that it was not closed.
pub(crate) struct Writer {
    store: Store,
    id: String,
    lanes: HashMap<TopicPartition, Lane>,
    pipeline: Pipeline,
}

impl Writer {
    /// Starts a new cassette, or joins one of the same origin and gives what it holds of the `wanted` topics.
    pub async fn open(
        store: &Store,
        origin: &Origin,
        wanted: impl Fn(&str) -> bool,
    ) -> Result<(Self, Option<Cassette>)> {
        let existing = match Manifest::load(store).await? {
            Some(manifest) => {
                check_same_origin(&manifest.origin, origin)
                    .map_err(|error| error.at(store).hint("choose another cassette"))?;
                Some(Cassette::open(store, wanted).await?)
            }
            None if store.is_vacant().await? => {
                let manifest =
                    Manifest { format_version: FORMAT_VERSION, created_ms: now_ms(), origin: origin.clone() };
                documents::save(store, layout::MANIFEST, &manifest).await?;
                None
            }
            None => {
                return Err(Error::failed(format_args!("{store} holds other files, and is not a ktape cassette"))
                    .hint("choose a new or empty folder"));
            }
        };
        let writer = Self {
            store: store.clone(),
            id: layout::new_writer_id(),
            lanes: HashMap::new(),
            pipeline: Pipeline::new(),
        };
        Ok((writer, existing))
    }

    /// Makes it durable that these partitions of these topics are being recorded, and from where.
    pub async fn begin(&mut self, topics: &[TopicDescription], openings: &[Opening]) -> Result<()> {
        check_partition_count(self.lanes.len() + openings.len())?;
        topics.iter().try_for_each(|topic| crate::check_topic_name(&topic.name))?;
        let starts = openings.iter().filter(|opening| opening.is_new).map(|Opening { partition, offset, .. }| {
            let key = Stem { offset: *offset, writer: self.id.clone() }.key(partition, Kind::Start);
            (key, Seal::new(partition, *offset..*offset))
        });
        save_all(&self.store, starts.collect()).await?;
        save_all(&self.store, topics.iter().map(|topic| (layout::topic_key(&topic.name), topic.clone())).collect())
            .await?;
        for Opening { partition, offset, .. } in openings {
            let place = Place { store: self.store.clone(), partition: partition.clone() };
            self.lanes.insert(partition.clone(), Lane::new(place, Stem { offset: *offset, writer: self.id.clone() }));
        }
        self.save_run(false).await
    }

    /// Takes a partition's next batches, waiting while too much is unwritten.
    pub async fn append(&mut self, chunk: Chunk) -> Result<()> {
        let hold_bytes = (HELD_BYTES / self.lanes.len().max(1)).min(128 << 10);
        let lane = self.lanes.get_mut(&chunk.partition);
        let lane = lane.ok_or_else(|| Error::failed("the partition was not begun").at(&chunk.partition))?;
        lane.append(chunk, hold_bytes, &self.pipeline).await
    }

    /// Starts writing all that is held back. Once written, it survives a crash of the process.
    pub async fn flush(&mut self) -> Result<()> {
        for lane in self.lanes.values_mut() {
            lane.write_held(&self.pipeline).await?;
        }
        self.pipeline.check()
    }

    /// Seals all that was appended, and gives the offset up to which each partition is now durable.
    pub async fn seal(&mut self) -> Result<BTreeMap<TopicPartition, i64>> {
        self.flush().await?;
        for lane in self.lanes.values_mut() {
            lane.seal(&self.pipeline).await?;
        }
        self.pipeline.drain().await?;
        Ok(self.lanes.iter().map(|(partition, lane)| (partition.clone(), lane.sealed_until())).collect())
    }

    /// Seals everything, and records every partition's end.
    pub async fn close(mut self) -> Result<()> {
        self.seal().await?;
        self.save_run(true).await
    }

    async fn save_run(&mut self, closed: bool) -> Result<()> {
        self.pipeline.drain().await?;
        let mut run = Run { closed, ..Run::default() };
        for (partition, lane) in &self.lanes {
            run.ends.entry(partition.topic.to_string()).or_default().insert(partition.index, lane.sealed_until());
        }
        documents::save(&self.store, &layout::run_key(&self.id), &run).await
    }
}

async fn save_all<T: serde::Serialize>(store: &Store, documents: Vec<(String, T)>) -> Result<()> {
    let saves =
        stream::iter(documents).map(|(key, document)| async move { documents::save(store, &key, &document).await });
    saves.buffer_unordered(WRITES_AT_ONCE).try_collect().await
}

fn check_same_origin(theirs: &Origin, ours: &Origin) -> Result<()> {
    let problem = match (&theirs.cluster_id, &ours.cluster_id) {
        (Some(theirs), Some(ours)) if theirs != ours => {
            format!("it was recorded from another cluster ({}, not {ours})", theirs.escape_debug())
        }
        (Some(_), None) => "it was recorded from a cluster, and takes no other records".to_owned(),
        (None, Some(_)) => "it was not recorded from a cluster, so no recording can continue it".to_owned(),
        _ if ours.header_timestamp.is_some() && theirs.header_timestamp != ours.header_timestamp => {
            "it was begun with another --header-timestamp".to_owned()
        }
        _ => return Ok(()),
    };
    Err(Error::failed(problem))
}
