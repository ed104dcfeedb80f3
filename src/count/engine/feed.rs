//! One fetcher for many tasks, so that connections and memory do not grow with their number.

use std::collections::HashMap;
use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, mpsc};

use super::Budget;
use crate::Result;
use crate::batch::{Chunk, TopicPartition};
use crate::kafka::{Assignment, Cluster, Fetcher, in_doubt};
use crate::pipeline::Counters;

/// A chunk, and its share of the budget for as long as it is being worked on.
pub(super) type Delivery = (Chunk, Option<OwnedSemaphorePermit>);
type Order = (Assignment, mpsc::UnboundedSender<Delivery>);

/// Where tasks order their partitions.
#[derive(Clone, Debug)]
pub(in crate::count) struct Feed(mpsc::UnboundedSender<Order>);

/// One partition's chunks, until it is dropped.
pub(super) struct Reader(mpsc::UnboundedReceiver<Delivery>);

impl Feed {
    /// The feed, and the work behind it, which ends with its last handle. `counters` hears how far it is behind.
    pub fn new(cluster: &Cluster, counters: Arc<Counters>) -> (Self, impl Future<Output = Result<()>> + use<>) {
        let (orders, taken) = mpsc::unbounded_channel();
        (Self(orders), deal(Fetcher::new(cluster), taken, counters))
    }

    pub(super) fn read(&self, partition: &TopicPartition, from: i64, until: Option<i64>) -> Reader {
        let (deliveries, reader) = mpsc::unbounded_channel();
        // If the work has ended, the reader says so.
        let _ = self.0.send((Assignment { partition: partition.clone(), from, until, leader_epoch: None }, deliveries));
        Reader(reader)
    }
}

impl Reader {
    /// Waits for ever at the end of what was ordered. Cancel-safe.
    pub async fn next(&mut self) -> Result<Delivery> {
        self.0.recv().await.ok_or_else(|| in_doubt("the reading of the partition was broken off"))
    }
}

async fn deal(mut fetcher: Fetcher, mut orders: mpsc::UnboundedReceiver<Order>, counters: Arc<Counters>) -> Result<()> {
    let (budget, mut readers, mut reading) = (Budget::default(), HashMap::new(), false);
    loop {
        tokio::select! {
            order = orders.recv() => {
                let Some((assignment, reader)) = order else { return Ok(()) };
                readers.insert(assignment.partition.clone(), reader);
                fetcher.assign(assignment)?;
                reading = true;
            }
            chunk = fetcher.next_or_fail(), if reading => {
                let Some(chunk) = chunk? else {
                    reading = false;
                    continue;
                };
                let (partition, share) = (chunk.partition.clone(), budget.spend(chunk.size()).await);
                if readers.get(&partition).is_none_or(|reader| reader.send((chunk, share)).is_err()) {
                    fetcher.unassign(&partition);
                }
                counters.set_lag(fetcher.lag());
            }
        }
    }
}
