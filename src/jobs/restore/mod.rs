//! Brings a cassette's topics and consumer groups back, exactly.
//!
//! A restore is its targets' only writer and fills each partition from empty. So a record's new offset is the
//! partition's *base*, the offset at which it was empty, plus the number of records before it. Resuming, the groups'
//! offsets and the comparison all rely on that.

mod choice;
mod compare;
mod groups;
mod resume;
mod scan;
mod settings;
mod topics;

use std::collections::BTreeMap;
use std::sync::Arc;

pub use self::compare::compare;
use self::groups::GroupPlan;
pub use self::groups::{Groups, Offsets};
use self::resume::Progress;
pub use self::settings::RaisedRetention;
pub use self::topics::TopicPlan;
use crate::batch::{Loss, TopicPartition};
use crate::cassette::Cassette;
use crate::kafka::{Ack, Cluster, OffsetSpec};
use crate::pipeline::{Ending, Job, Outcome, Sink, Source, Timestamps, TopicFilter, TopicMap, Window};
use crate::{Error, ErrorKind, Parameter, Result};

/// How to restore.
#[derive(Clone, Debug, Default)]
pub struct RestoreOptions {
    /// The filter that the cassette was opened with. A deleted topic is restored if this, or `map`, spells out its name.
    pub filter: TopicFilter,
    /// Restores every deleted topic.
    pub include_deleted: bool,
    /// New names. A topic that it does not cover keeps its own.
    pub map: TopicMap,
    /// Which records. Its start does not apply to a compacted topic, unless that is the only topic.
    pub window: Window,
    /// Whose offsets to bring back.
    pub groups: Groups,
    /// Accepts offsets that the last recording could not update or complete.
    pub allow_stale_groups: bool,
    /// Settings for the topics that are created, which beat the recorded ones. A key may be `TOPIC:KEY`.
    pub topic_config: BTreeMap<String, String>,
    /// Without a factor, the recorded one if the cluster accepts it, or else the broker's default.
    pub replication_factor: Option<i16>,
    /// Carries on from where the targets end.
    pub resume: bool,
}

/// A restore that has passed its checks, and has changed nothing yet.
pub struct Restoration {
    /// What becomes of each of the cassette's topics, in its order.
    pub topics: Vec<TopicPlan>,
    cluster: Cluster,
    groups: Vec<GroupPlan>,
    progress: Progress,
    losses: Vec<(TopicPartition, Loss)>,
}

impl Restoration {
    /// Checks the cluster against a cassette, which must not have been cut to the options' window.
    pub async fn prepare(cluster: &Cluster, mut cassette: Cassette, options: &RestoreOptions) -> Result<Self> {
        choice::drop_deleted(&mut cassette, options)?;
        let cassette = choice::cut(cassette, &options.window).await?;
        cassette.check_files().await?;
        let names = topics::target_names(&cassette, &options.map)?;
        let existing = topics::find_targets(cluster, &cassette, &names).await?;
        let progress = Progress::find(cluster, &cassette, &existing, options.resume).await?;
        let groups = groups::plan(cluster, &cassette, &names, &progress, options).await?;
        let topics = topics::plan(cluster, &cassette, &progress.remaining, names, existing, options).await?;
        Ok(Self { topics, cluster: cluster.clone(), groups, progress, losses: cassette.losses() })
    }

    /// How many records an earlier run has restored already.
    pub fn records_in_place(&self) -> u64 {
        self.progress.records_in_place()
    }

    /// Each group's id, with the offsets that will be committed for it.
    pub fn groups(&self) -> impl Iterator<Item = (&str, &Offsets)> {
        self.groups.iter().map(|group| (group.id.as_str(), &group.offsets))
    }

    /// Creates the topics, sends what they lack, and only then puts their settings and the groups' offsets in place.
    pub async fn run(&self, job: &Job) -> Result<Outcome> {
        job.counters.expect_records(Some(self.progress.remaining.stats().records));
        self.losses.iter().for_each(|(partition, loss)| job.report_loss(partition, loss.clone()));
        if self.send(job).await.map_err(resumable)? != Ending::Complete {
            tracing::warn!("resume the restore to finish it");
            return Ok(job.outcome(true));
        }
        if !job.outcome(false).failures.is_empty() {
            tracing::warn!("some records are missing, so no deferred setting was applied and no group was moved");
            return Ok(job.outcome(false));
        }
        self.check_ends().await.map_err(resumable)?;
        let report = |outcome: Result<()>| outcome.unwrap_or_else(|error| job.report_failure(resumable(error)));
        for topic in self.topics.iter().filter(|topic| !topic.deferred.is_empty()) {
            report(self.cluster.alter_topic(&topic.target.name, &topic.deferred, false).await);
        }
        for group in &self.groups {
            report(group.commit(&self.cluster).await);
        }
        Ok(job.outcome(false))
    }

    /// No acknowledgement shows what was stored after a partition's last batch, such as a late copy of that batch.
    async fn check_ends(&self) -> Result<()> {
        let mut expected = BTreeMap::new();
        for (topic, rest) in self.topics.iter().zip(&self.progress.remaining.topics) {
            for own in rest.partitions.iter().filter(|own| own.stats().records > 0) {
                let partition = TopicPartition::new(Arc::clone(&topic.target.name), own.partition().index);
                let end = self.progress.in_place(&partition).end.saturating_add_unsigned(own.stats().records);
                expected.insert(partition, end);
            }
        }
        let partitions: Vec<_> = expected.keys().cloned().collect();
        let ends = self.cluster.offsets(&partitions, OffsetSpec::End).await?;
        match ends.iter().find(|(partition, end)| Some(*end) > expected.get(partition)) {
            Some((partition, end)) => {
                let cause = format!("it ends at offset {end}, so it has records that are not the cassette's");
                Err(resume::start_afresh(Error::new(ErrorKind::Conflict, cause).at(partition)))
            }
            None => Ok(()),
        }
    }

    async fn send(&self, job: &Job) -> Result<Ending> {
        let mut expected_offsets = self.progress.ends().collect();
        let check = move |ack: &Ack<'_>| check_offset(ack, &mut expected_offsets);
        let targets = self.topics.iter().map(|topic| topic.target.clone()).collect();
        let routes = self.topics.iter().map(|topic| topic.source.clone()).zip(0..);
        let mut sink = Sink::of_targets(&self.cluster, targets, routes, Timestamps::Original, true, job, check).await?;
        sink.copy(Source::interleaved(&self.progress.remaining, None, job), Ok).await
    }
}

/// A time as a window takes it.
fn show_time(time_ms: i64) -> String {
    jiff::Timestamp::from_millisecond(time_ms).map_or_else(|_| time_ms.to_string(), |time| time.to_string())
}

fn resumable(error: Error) -> Error {
    match error.kind() {
        ErrorKind::Conflict => error,
        _ => error.hint_with("once that is fixed, finish the same restore", Parameter::Resume),
    }
}

fn check_offset(ack: &Ack<'_>, expected_offsets: &mut BTreeMap<TopicPartition, i64>) -> Result<()> {
    let expected = expected_offsets.entry(ack.partition.clone()).or_default();
    if let Some(offset) = ack.offset.filter(|offset| offset != expected) {
        let cause =
            format!("records meant for offset {expected} were stored at {offset}, so something else writes there");
        return Err(resume::start_afresh(Error::new(ErrorKind::Conflict, cause).at(ack.partition).hint("stop it")));
    }
    *expected += i64::from(ack.records);
    Ok(())
}
