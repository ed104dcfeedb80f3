//! Spreads partitions over connections to their leaders, and finds the leaders again after a failure.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;

use super::Cluster;
use super::api::topics_of;
use super::link::Link;
use crate::batch::TopicPartition;
use crate::retry::{LONGEST_WAIT, Retry};
use crate::{Error, Result};

/// One connection, and what the router's user keeps about it.
pub(super) struct RoutedLink<T> {
    pub link: Link,
    pub state: T,
}

pub(super) struct Router<T> {
    cluster: Cluster,
    links_per_broker: usize,
    connect: fn(&Cluster, &Arc<str>) -> Link,
    pub links: Vec<RoutedLink<T>>,
    /// Each broker's places in `links`, the next to be given a partition first.
    by_broker: BTreeMap<Arc<str>, Vec<usize>>,
    /// The partitions for the next refresh, each with its back-off.
    backing_off: Vec<(TopicPartition, Duration)>,
    refresh: Option<BoxFuture<'static, Result<Vec<TopicPartition>>>>,
}

impl<T: Default> Router<T> {
    /// Opens about `links` connections in all, and at least one to each broker that is needed.
    pub fn new(cluster: Cluster, links: usize) -> Self {
        let links_per_broker = links.div_ceil(cluster.broker_count());
        Self {
            cluster,
            links_per_broker,
            connect: Cluster::new_link,
            links: Vec::new(),
            by_broker: BTreeMap::new(),
            backing_off: Vec::new(),
            refresh: None,
        }
    }

    /// Opens no connection of its own, and uses the cluster's shared one to each broker.
    pub fn sharing(cluster: Cluster) -> Self {
        Self { connect: Cluster::link, ..Self::new(cluster, 1) }
    }

    /// The place in `links` of a connection to the partition's leader.
    pub fn route(&mut self, partition: &TopicPartition) -> Result<usize> {
        let leader = self.cluster.leader(partition)?;
        let own = self.by_broker.entry(Arc::clone(&leader)).or_default();
        if own.len() < self.links_per_broker {
            own.push(self.links.len());
            self.links.push(RoutedLink { link: (self.connect)(&self.cluster, &leader), state: T::default() });
        } else {
            own.rotate_left(1);
        }
        Ok(own[own.len() - 1])
    }

    /// Sets a partition aside until [`Self::ready_to_retry`] gives it back, or gives up on it.
    pub fn back_off(&mut self, partition: &TopicPartition, error: Error, retry: &mut Retry) -> Result<()> {
        let wait = self.cluster.wait_after(error.at(partition), retry)?;
        self.backing_off.push((partition.clone(), wait));
        Ok(())
    }

    /// Partitions that have waited, after a fresh look at their leaders. Pending while there are none. Cancel-safe.
    pub async fn ready_to_retry(&mut self) -> Result<Vec<TopicPartition>> {
        if self.refresh.is_none() && !self.backing_off.is_empty() {
            self.refresh = Some(refresh(self.cluster.clone(), std::mem::take(&mut self.backing_off)).boxed());
        }
        let Some(refresh) = &mut self.refresh else { return std::future::pending().await };
        let outcome = refresh.await;
        self.refresh = None;
        outcome
    }
}

async fn refresh(cluster: Cluster, failed: Vec<(TopicPartition, Duration)>) -> Result<Vec<TopicPartition>> {
    let (partitions, waits): (Vec<_>, Vec<_>) = failed.into_iter().unzip();
    let wait = waits.into_iter().min().unwrap_or_default();
    if wait >= LONGEST_WAIT {
        // The broker that we keep asking may be cut off from the rest, and know only the old leaders.
        cluster.change_contact();
    }
    tokio::time::sleep(wait).await;
    cluster.refresh_leaders(&topics_of(&partitions)).await.map(|()| partitions)
}
