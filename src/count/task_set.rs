//! The tasks that one instance runs, which come and go with its share of the partitions.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::counter::WordCounter;
use super::engine::{CommitReport, QUEUE_BYTES, SharedSource, StreamTask, TaskContext};
use super::splitter::Splitter;
use super::topology::Topology;
use crate::Result;
use crate::batch::TopicPartition;
use crate::budget::Budget;
use crate::kafka::{Cluster, OwnedPartitions};
use crate::pipeline::Counters;

/// With more tasks than this, new ones share their connections.
const MAX_TASKS_WITH_OWN_CONNECTIONS: usize = 8;

pub(super) struct TaskSet {
    topology: Arc<Topology>,
    /// Where the input ends, for a run that ends.
    ends: Option<BTreeMap<TopicPartition, i64>>,
    splitting: TaskContext,
    counting: TaskContext,
    stops: BTreeMap<TopicPartition, CancellationToken>,
    tasks: JoinSet<Result<()>>,
    sources: JoinSet<Result<()>>,
}

impl TaskSet {
    pub fn new(
        cluster: &Cluster,
        topology: &Arc<Topology>,
        ends: Option<BTreeMap<TopicPartition, i64>>,
        counters: &Arc<Counters>,
        reports: &mpsc::UnboundedSender<CommitReport>,
    ) -> Self {
        let mut sources = JoinSet::new();
        let [splitting, counting] = [Arc::clone(counters), Arc::default()].map(|counters| {
            let (source, work) = SharedSource::new(cluster, counters);
            sources.spawn(work);
            let (cluster, group, reports) = (cluster.clone(), Arc::clone(&topology.application.id), reports.clone());
            TaskContext { cluster, group, source, budget: Budget::new(QUEUE_BYTES), shares_connections: false, reports }
        });
        Self {
            topology: Arc::clone(topology),
            ends,
            splitting,
            counting,
            stops: BTreeMap::new(),
            tasks: JoinSet::new(),
            sources,
        }
    }

    /// Stops the tasks that are not in the share, and starts those that are new to it.
    pub fn assign(&mut self, share: &OwnedPartitions) {
        self.stops.extract_if(.., |partition, _| !share.contains(partition)).for_each(|(_, stop)| stop.cancel());
        for partition in share {
            if !self.stops.contains_key(partition) {
                self.start(partition.clone(), share.len() > MAX_TASKS_WITH_OWN_CONNECTIONS);
            }
        }
    }

    fn start(&mut self, input: TopicPartition, shares_connections: bool) {
        let (topology, stop) = (Arc::clone(&self.topology), CancellationToken::new());
        self.stops.insert(input.clone(), stop.clone());
        let task = |stage: &str, context: &TaskContext, changelog, until| StreamTask {
            context: TaskContext { shares_connections, ..context.clone() },
            transactional_id: format!("{}-{stage}-{}", topology.application, input.index),
            input: input.clone(),
            changelog,
            until,
            stop,
        };
        if input.topic == topology.repartition.name {
            let task = task("count", &self.counting, Some(topology.changelog.partition(input.index)), None);
            self.tasks.spawn(task.run(move || WordCounter::new(&topology, &input)));
        } else {
            let until = self.ends.as_ref().map(|ends| ends.get(&input).copied().unwrap_or(0));
            let task = task("split", &self.splitting, None, until);
            self.tasks.spawn(task.run(move || Splitter::new(&topology, &input)));
        }
    }

    /// Waits for a task or a source to end, and gives its failure. Cancel-safe.
    pub async fn next_end(&mut self) -> Result<()> {
        tokio::select! {
            Some(ended) = self.tasks.join_next() => ended?,
            Some(ended) = self.sources.join_next() => ended?,
            else => std::future::pending().await,
        }
    }

    /// Makes every task commit and stop, and gives the first failure.
    pub async fn stop_all(&mut self) -> Result<()> {
        self.assign(&OwnedPartitions::new());
        let mut outcome = Ok(());
        while let Some(ended) = self.tasks.join_next().await {
            outcome = outcome.and(ended?);
        }
        outcome
    }
}
