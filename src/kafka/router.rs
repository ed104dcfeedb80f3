//! Spreads partitions over connections to their leaders, and finds the leaders again after a failure.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;

use super::Cluster;
use super::link::Link;
use crate::batch::TopicPartition;
use crate::retry::{Retry, is_retriable};
use crate::{At, Error, Result};

/// One connection, and what its user keeps about it.
pub(super) struct Lane<T> {
    pub link: Link,
    pub work: T,
}

pub(super) struct Router<T> {
    cluster: Cluster,
    lanes_per_broker: usize,
    connect: fn(&Cluster, &Arc<str>) -> Link,
    pub lanes: Vec<Lane<T>>,
    /// Each broker's lanes, the next to be given a partition first.
    by_broker: HashMap<Arc<str>, Vec<usize>>,
    /// Partitions that failed while a recovery was under way, with the wait that each is owed.
    stranded: Vec<(TopicPartition, Duration)>,
    recovery: Option<BoxFuture<'static, Result<Vec<TopicPartition>>>>,
}

impl<T: Default> Router<T> {
    /// Opens about `lanes` connections in all, and at least one to each broker that is needed.
    pub fn new(cluster: Cluster, lanes: usize) -> Self {
        let lanes_per_broker = lanes.div_ceil(cluster.broker_count());
        Self {
            cluster,
            lanes_per_broker,
            connect: Cluster::new_link,
            lanes: Vec::new(),
            by_broker: HashMap::new(),
            stranded: Vec::new(),
            recovery: None,
        }
    }

    /// Opens no connection of its own, and uses the cluster's shared line to each broker.
    pub fn sharing(cluster: Cluster) -> Self {
        Self { connect: Cluster::link, ..Self::new(cluster, 1) }
    }

    /// A lane to the partition's leader. Without a leader, the partition is stranded.
    pub fn route(&mut self, partition: &TopicPartition, retry: &mut Retry) -> Result<Option<usize>> {
        let leader = match self.cluster.leader(partition) {
            Ok(leader) => leader,
            Err(error) => return self.strand(partition, error, retry).map(|()| None),
        };
        let own = self.by_broker.entry(Arc::clone(&leader)).or_default();
        if own.len() < self.lanes_per_broker {
            own.push(self.lanes.len());
            self.lanes.push(Lane { link: (self.connect)(&self.cluster, &leader), work: T::default() });
        } else {
            own.rotate_left(1);
        }
        Ok(own.last().copied())
    }

    /// Sets a partition aside until [`Self::recovered`] gives it back, or gives up on it.
    pub fn strand(&mut self, partition: &TopicPartition, error: Error, retry: &mut Retry) -> Result<()> {
        let wait = self.cluster.wait_after(error.at(partition), retry)?;
        self.stranded.push((partition.clone(), wait));
        Ok(())
    }

    /// Stranded partitions, after a wait and a fresh look at their leaders. Pending while there are none. Cancel-safe.
    pub async fn recovered(&mut self) -> Result<Vec<TopicPartition>> {
        if self.recovery.is_none() && !self.stranded.is_empty() {
            self.recovery = Some(recover(self.cluster.clone(), std::mem::take(&mut self.stranded)).boxed());
        }
        let Some(recovery) = &mut self.recovery else { return std::future::pending().await };
        let outcome = recovery.await;
        self.recovery = None;
        outcome
    }
}

async fn recover(cluster: Cluster, stranded: Vec<(TopicPartition, Duration)>) -> Result<Vec<TopicPartition>> {
    let (partitions, waits): (Vec<_>, Vec<_>) = stranded.into_iter().unzip();
    tokio::time::sleep(waits.into_iter().min().unwrap_or_default()).await;
    match cluster.refresh(Some(&topics_of(&partitions))).await {
        Err(error) if !is_retriable(&error) => Err(error).at("looking for a leader"),
        // A passing failure shows again when the partitions are tried, and counts against their patience.
        _ => Ok(partitions),
    }
}

/// The partitions' topics, each once.
pub(super) fn topics_of<'a>(partitions: impl IntoIterator<Item = &'a TopicPartition>) -> Vec<Arc<str>> {
    let mut topics: Vec<_> = partitions.into_iter().map(|partition| Arc::clone(&partition.topic)).collect();
    topics.sort();
    topics.dedup();
    topics
}
