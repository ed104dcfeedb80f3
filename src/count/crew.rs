//! The tasks that one instance runs, which come and go with its share of the partitions.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::counter::Counter;
use super::engine::{Budget, Feed, Receipt, Task, Workshop};
use super::plan::Plan;
use super::splitter::Splitter;
use crate::Result;
use crate::batch::TopicPartition;
use crate::kafka::{Cluster, OwnedPartitions};
use crate::pipeline::Counters;

/// Tasks that join more than this many share their connections.
const CROWD: usize = 8;

pub(super) struct Crew {
    plan: Arc<Plan>,
    /// Where the input ends, for a run that ends.
    ends: Option<BTreeMap<TopicPartition, i64>>,
    splitting: Workshop,
    counting: Workshop,
    stops: BTreeMap<TopicPartition, CancellationToken>,
    tasks: JoinSet<Result<()>>,
    feeds: JoinSet<Result<()>>,
}

impl Crew {
    pub fn new(
        cluster: &Cluster,
        plan: &Arc<Plan>,
        ends: Option<BTreeMap<TopicPartition, i64>>,
        counters: &Arc<Counters>,
        receipts: &mpsc::UnboundedSender<Receipt>,
    ) -> Self {
        let mut feeds = JoinSet::new();
        let [splitting, counting] = [Arc::clone(counters), Arc::default()].map(|counters| {
            let (feed, work) = Feed::new(cluster, counters);
            feeds.spawn(work);
            let (cluster, group, receipts) = (cluster.clone(), Arc::clone(&plan.application.id), receipts.clone());
            Workshop { cluster, group, feed, budget: Budget::default(), crowded: false, receipts }
        });
        Self { plan: Arc::clone(plan), ends, splitting, counting, stops: BTreeMap::new(), tasks: JoinSet::new(), feeds }
    }

    /// Stops the tasks that are not in the share, and starts those that are new to it.
    pub fn take(&mut self, share: &OwnedPartitions) {
        self.stops.extract_if(.., |partition, _| !share.contains(partition)).for_each(|(_, stop)| stop.cancel());
        for partition in share {
            if !self.stops.contains_key(partition) {
                self.start(partition.clone(), share.len() > CROWD);
            }
        }
    }

    fn start(&mut self, input: TopicPartition, crowded: bool) {
        let (plan, stop) = (Arc::clone(&self.plan), CancellationToken::new());
        self.stops.insert(input.clone(), stop.clone());
        let task = |stage: &str, workshop: &Workshop, changelog, until| Task {
            workshop: Workshop { crowded, ..workshop.clone() },
            transactional_id: format!("{}-{stage}-{}", plan.application, input.index),
            input: input.clone(),
            changelog,
            until,
            stop,
        };
        if input.topic == plan.repartition.topic {
            let task = task("count", &self.counting, Some(plan.changelog.partition(input.index)), None);
            self.tasks.spawn(task.run(move || Counter::new(&plan, &input)));
        } else {
            let until = self.ends.as_ref().map(|ends| ends.get(&input).copied().unwrap_or(0));
            let task = task("split", &self.splitting, None, until);
            self.tasks.spawn(task.run(move || Splitter::new(&plan, &input)));
        }
    }

    /// Waits for a task or a feed to end, and gives its failure. Cancel-safe.
    pub async fn next_end(&mut self) -> Result<()> {
        tokio::select! {
            Some(ended) = self.tasks.join_next() => ended?,
            Some(ended) = self.feeds.join_next() => ended?,
            else => std::future::pending().await,
        }
    }

    /// Has every task commit what it has done, and gives the first failure.
    pub async fn dismiss(&mut self) -> Result<()> {
        self.take(&OwnedPartitions::new());
        let mut outcome = Ok(());
        while let Some(ended) = self.tasks.join_next().await {
            outcome = outcome.and(ended?);
        }
        outcome
    }
}
