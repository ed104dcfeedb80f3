//! Brings a cassette's topics and consumer groups back, exactly.
//!
//! A restore is its targets' only writer and starts at offset 0, so a record's new offset is the number of records
//! before it. Resuming, the groups' offsets and the comparison all rest on that.

mod compare;
mod groups;
mod plan;
mod progress;
mod settings;

use std::collections::BTreeMap;

pub use self::compare::compare;
pub use self::groups::Groups;
pub use self::plan::{Restoration, TopicPlan};
use crate::batch::TopicPartition;
use crate::kafka::Ack;
use crate::pipeline::{Ending, Job, Outcome, Sink, Source, Timestamps, TopicMap};
use crate::{Error, Result};

/// How to restore.
#[derive(Clone, Debug, Default)]
pub struct RestoreOptions {
    /// New names. A topic that it does not cover keeps its own.
    pub map: TopicMap,
    /// Only the first so many records, partition after partition.
    pub max_records: Option<u64>,
    /// Whose offsets to bring back.
    pub groups: Groups,
    /// Settings for the topics that are created, which beat the recorded ones.
    pub topic_config: BTreeMap<String, String>,
    /// Without a factor, the broker's default.
    pub replication_factor: Option<i16>,
    /// Carries on from where the targets end.
    pub resume: bool,
}

impl Restoration {
    /// Creates the topics, sends what they lack, and only then puts their settings and the groups' offsets in place.
    pub async fn run(&self, job: &Job) -> Result<Outcome> {
        job.counters.expect_records(Some(self.remaining.stats().records));
        let resumable = |error: Error| error.hint("once that is mended, run the same restore with --resume");
        self.losses.iter().for_each(|(partition, loss)| job.report_loss(partition, loss.clone()));
        let complete = self.send(job).await.map_err(resumable)?;
        let outcome = job.outcome(!complete);
        if complete {
            for topic in self.topics.iter().filter(|topic| !topic.deferred.is_empty()) {
                self.cluster.alter_topic(&topic.target.name, &topic.deferred, false).await.map_err(resumable)?;
            }
            groups::commit(&self.cluster, &self.groups).await.map_err(resumable)?;
        } else {
            tracing::warn!("run the same restore with --resume to finish it");
        }
        Ok(outcome)
    }

    /// Says whether it came to the end.
    async fn send(&self, job: &Job) -> Result<bool> {
        let mut expected_offsets = self.ends.clone();
        let check = move |ack: &Ack<'_>| check_offset(ack, &mut expected_offsets);
        let targets = self.topics.iter().map(|topic| topic.target.clone()).collect();
        let routes = self.topics.iter().map(|topic| topic.source.clone()).zip(0..);
        let mut sink = Sink::of_targets(&self.cluster, targets, routes, Timestamps::Original, job, check).await?;
        Ok(sink.copy(Source::interleaved(&self.remaining, None, job), Ok).await? == Ending::Complete)
    }
}

fn check_offset(ack: &Ack<'_>, expected_offsets: &mut BTreeMap<TopicPartition, i64>) -> Result<()> {
    let expected = expected_offsets.entry(ack.partition.clone()).or_default();
    if let Some(offset) = ack.offset.filter(|offset| offset != expected) {
        return Err(Error::failed(format_args!(
            "{}: records meant for offset {expected} were stored at {offset}, so something else is writing there; \
             stop it and delete the topic",
            ack.partition
        )));
    }
    *expected += i64::from(ack.records);
    Ok(())
}
