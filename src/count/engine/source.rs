//! One source for many tasks, so that connections and memory do not grow with their number.

use std::collections::HashMap;
use std::sync::Arc;

use tokio::sync::mpsc;

use super::QUEUE_BYTES;
use crate::Result;
use crate::batch::{Chunk, TopicPartition};
use crate::budget::{Budget, Reservation};
use crate::kafka::{Assignment, Cluster, in_doubt};
use crate::pipeline::{Counters, Job, Source, Window, assignments};

/// A chunk keeps its reservation for as long as it is being worked on.
type Request = (Assignment, mpsc::UnboundedSender<(Chunk, Reservation)>);

/// Where tasks ask for their partitions.
#[derive(Clone, Debug)]
pub(in crate::count) struct SharedSource(mpsc::UnboundedSender<Request>);

/// One partition's chunks, until it is dropped.
pub(super) struct PartitionChunks(mpsc::UnboundedReceiver<(Chunk, Reservation)>);

/// It reports to no job: the caller finds losses and failures in the chunks, and decides what they mean.
pub(in crate::count) async fn source_of(cluster: &Cluster, each: Vec<Assignment>) -> Result<Source> {
    let mut none = assignments(cluster, Vec::new(), &Window::default(), true).await?;
    none.each = each;
    Source::of_topics(cluster, none, None, &Job::default())
}

impl SharedSource {
    /// The handle, and the work behind it, which ends with the last handle. It sets the lag in `counters`.
    pub fn new(cluster: &Cluster, counters: Arc<Counters>) -> (Self, impl Future<Output = Result<()>> + use<>) {
        let (sender, requests) = mpsc::unbounded_channel();
        (Self(sender), distribute(cluster.clone(), requests, counters))
    }

    pub(super) fn read(&self, partition: &TopicPartition, from: i64, until: Option<i64>) -> PartitionChunks {
        let (sender, chunks) = mpsc::unbounded_channel();
        // If the work has ended, the first read says so.
        let _ = self.0.send((Assignment { partition: partition.clone(), from, until, leader_epoch: None }, sender));
        PartitionChunks(chunks)
    }
}

impl PartitionChunks {
    /// Waits for ever at the end of what was asked for. Cancel-safe.
    pub async fn next(&mut self) -> Result<(Chunk, Reservation)> {
        self.0.recv().await.ok_or_else(|| in_doubt("reading the partition was interrupted"))
    }
}

async fn distribute(
    cluster: Cluster,
    mut requests: mpsc::UnboundedReceiver<Request>,
    counters: Arc<Counters>,
) -> Result<()> {
    let mut source = source_of(&cluster, Vec::new()).await?;
    let (budget, mut readers, mut reading) = (Budget::new(QUEUE_BYTES), HashMap::new(), false);
    loop {
        tokio::select! {
            request = requests.recv() => {
                let Some((assignment, reader)) = request else { return Ok(()) };
                readers.insert(assignment.partition.clone(), reader);
                source.fetcher().map_or(Ok(()), |fetcher| fetcher.assign(assignment))?;
                reading = true;
            }
            chunk = source.next_unreported(), if reading => {
                let (Some(mut chunk), Some(fetcher)) = (chunk?, source.fetcher()) else {
                    reading = false;
                    continue;
                };
                chunk.failure.take().map_or(Ok(()), Err)?;
                let (partition, reservation) = (chunk.partition.clone(), budget.reserve(chunk.size()).await);
                if readers.get(&partition).is_none_or(|reader| reader.send((chunk, reservation)).is_err()) {
                    fetcher.unassign(&partition);
                }
                counters.set_lag(fetcher.lag());
            }
        }
    }
}
