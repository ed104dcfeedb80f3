//! One running instance: it follows the group's rebalances, adds up what its tasks commit, and knows when to end.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, watch};
use tokio::time::{sleep, timeout};

use super::engine::CommitReport;
use super::task_set::TaskSet;
use super::topology::Topology;
use super::{CountOptions, Counted, setup};
use crate::Result;
use crate::batch::TopicPartition;
use crate::kafka::{Cluster, Membership, OffsetSpec, OwnedPartitions};
use crate::pipeline::{Job, Outcome, Window, assignments};
use crate::retry::is_retriable;

const PURGE_EVERY: Duration = Duration::from_secs(10);
/// How often a run that ends asks how far the other instances are.
const POLL_EVERY: Duration = Duration::from_millis(200);
/// How long a stop waits for each of its steps. None is needed for the counts to be right.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(10);

/// The offsets that this instance has committed.
type Commits = BTreeMap<TopicPartition, i64>;

/// A word count that is ready to run.
pub struct Count {
    cluster: Cluster,
    topology: Arc<Topology>,
    ends: Option<BTreeMap<TopicPartition, i64>>,
    /// What to work on until the group says otherwise.
    first_share: OwnedPartitions,
}

impl Count {
    /// Checks the topics and the committed state, and creates what a first run needs.
    pub async fn prepare(cluster: &Cluster, options: &CountOptions) -> Result<Self> {
        let topology = Arc::new(setup::prepare(cluster, options).await?);
        let mut ends = None;
        if options.until_now {
            let window = assignments(cluster, topology.input.partitions().collect(), &Window::default(), false).await?;
            ends = Some(window.each.iter().map(|one| (one.partition.clone(), one.until.unwrap_or(0))).collect());
        }
        // A broker keeps a group's first member waiting for seconds, and fencing makes it safe not to wait.
        let is_alone = !topology.application.is_running(cluster).await?;
        let first_share = topology.read_partitions().into_iter().filter(|_| is_alone).collect();
        Ok(Self { cluster: cluster.clone(), topology, ends, first_share })
    }

    /// Counts until the job is stopped, or the sentences that there were at the start are counted.
    pub async fn run(self, job: &Job) -> Result<Counted> {
        let Self { cluster, topology, ends, .. } = &self;
        let topics = [Arc::clone(&topology.input.name), Arc::clone(&topology.repartition.name)];
        let mut membership = Membership::join(cluster.settings(), &topology.application.id, &topics)?;
        let (sender, mut reports) = mpsc::unbounded_channel();
        let mut tasks = TaskSet::new(cluster, topology, ends.clone(), &job.counters, &sender);
        let (commits, mut counted) = (watch::Sender::default(), Counted::default());
        tasks.assign(&self.first_share);

        let follow = async {
            loop {
                tokio::select! {
                    share = membership.next_share() => tasks.assign(&share?),
                    ended = tasks.next_end() => ended?,
                    Some(report) = reports.recv() => self.add_report(report, &commits, &mut counted, job),
                }
            }
        };
        let outcome: Result<()> = tokio::select! {
            failure = follow => failure,
            finished = self.finished(commits.subscribe(), job) => finished,
            () = self.keep_purging(&commits) => Ok(()),
            () = job.stop.cancelled() => Ok(()),
        };
        let ending = job.outcome(ends.is_some()).ending;

        let stopped = timeout(SHUTDOWN_TIMEOUT, tasks.stop_all()).await.unwrap_or(Ok(()));
        drop(tasks);
        while let Ok(report) = reports.try_recv() {
            self.add_report(report, &commits, &mut counted, job);
        }
        let last_commits = commits.borrow().clone();
        let _ = tokio::join!(membership.leave(), timeout(SHUTDOWN_TIMEOUT, self.purge(last_commits)));
        outcome.and(stopped)?;
        counted.outcome = Outcome { ending, ..job.outcome(false) };
        Ok(counted)
    }

    fn add_report(
        &self,
        CommitReport { positions, work }: CommitReport,
        commits: &watch::Sender<Commits>,
        counted: &mut Counted,
        job: &Job,
    ) {
        let Some((partition, position)) = positions.into_iter().next() else { return };
        if partition.topic == self.topology.input.name {
            job.counters.add(&partition, work.records, work.bytes);
        }
        counted.words += work.items;
        counted.null_values += work.null_values;
        counted.skipped += work.skipped;
        work.losses.into_iter().for_each(|loss| job.report_loss(&partition, loss));
        commits.send_modify(|commits| _ = commits.insert(partition, position.offset));
    }

    /// Waits until the group has counted the input up to its ends, and readers can see that. For ever, without ends.
    async fn finished(&self, mut commits: watch::Receiver<Commits>, job: &Job) -> Result<()> {
        let Some(ends) = &self.ends else { return std::future::pending().await };
        let start = self.cluster.latest_positions(&self.topology.application.id).await?;
        let left = ends.iter().map(|(partition, end)| end - start.get(partition).map_or(0, |start| start.offset));
        job.counters.expect_records(Some(left.map(|left| left.max(0).unsigned_abs()).sum()));
        self.reached(ends, &mut commits).await?;
        // Not the stable end, which moves only some time after the commit that we have just heard of.
        let sent = self.cluster.offsets(&self.topology.repartition.all_partitions(), OffsetSpec::End).await?;
        self.reached(&sent, &mut commits).await?;
        timeout(SHUTDOWN_TIMEOUT, self.readable()).await.unwrap_or(Ok(()))
    }

    async fn reached(
        &self,
        ends: &BTreeMap<TopicPartition, i64>,
        commits: &mut watch::Receiver<Commits>,
    ) -> Result<()> {
        let mut open: Vec<_> = ends.iter().filter(|(_, end)| **end > 0).collect();
        while !open.is_empty() {
            let group = self.cluster.latest_positions(&self.topology.application.id).await?;
            open.retain(|(partition, end)| group.get(partition).is_none_or(|position| position.offset < **end));
            let ours = |commits: &Commits| open.iter().all(|(partition, end)| commits.get(partition) >= Some(end));
            if timeout(POLL_EVERY, commits.wait_for(ours)).await.is_ok() {
                break;
            }
        }
        Ok(())
    }

    /// A broker confirms a commit before it has marked it in the partitions.
    async fn readable(&self) -> Result<()> {
        let written = [self.topology.output.all_partitions(), self.topology.changelog.all_partitions()].concat();
        let ends = self.cluster.offsets(&written, OffsetSpec::End).await?;
        loop {
            let stable = self.cluster.offsets(&written, OffsetSpec::StableEnd).await?;
            if ends.iter().all(|(partition, end)| stable.get(partition) >= Some(end)) {
                return Ok(());
            }
            sleep(Duration::from_millis(5)).await;
        }
    }

    async fn keep_purging(&self, commits: &watch::Sender<Commits>) {
        let mut changes = commits.subscribe();
        while changes.changed().await.is_ok() {
            // A backup reads the group's offsets first, and then needs the lists after them.
            let counted = changes.borrow_and_update().clone();
            sleep(PURGE_EVERY).await;
            if !self.purge(counted).await {
                break;
            }
        }
        std::future::pending().await
    }

    /// Deletes the lists that are counted. Tells whether it is worth trying again.
    async fn purge(&self, mut counted: Commits) -> bool {
        counted.retain(|partition, _| partition.topic != self.topology.input.name);
        match self.cluster.delete_records(&counted).await {
            Err(error) if !is_retriable(&error) => {
                tracing::warn!(
                    "{} will grow, as its counted words cannot be deleted: {error}",
                    self.topology.repartition.name
                );
                false
            }
            _ => true,
        }
    }
}
