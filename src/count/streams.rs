//! What the Kafka Streams word count leaves behind under an application id, and taking it over.

use std::sync::Arc;

use super::scan::{holds_records, read_changelog};
use super::table::{CountTable, WordState};
use super::{Application, CountOptions, Split};
use crate::batch::Record;
use crate::kafka::{Cluster, OffsetSpec, Positions, Topic};
use crate::{Error, Parameter, Result};

/// The internal topics of a Streams program's aggregations.
pub(super) struct StreamsTopics {
    changelogs: Vec<Topic>,
    repartitions: Vec<Topic>,
}

impl StreamsTopics {
    pub async fn find(cluster: &Cluster, application: &Application) -> Result<Self> {
        let (topics, prefix) = (cluster.all_topics().await?, format!("{application}-KSTREAM-AGGREGATE-STATE-STORE-"));
        let ending_in = |suffix: &str| {
            let matches = |topic: &&Topic| {
                let number = topic.name.strip_prefix(&prefix).and_then(|rest| rest.strip_suffix(suffix));
                number.is_some_and(|number| number.bytes().all(|byte| byte.is_ascii_digit()))
            };
            topics.iter().filter(matches).cloned().collect()
        };
        Ok(Self { changelogs: ending_in("-changelog"), repartitions: ending_in("-repartition") })
    }

    pub fn names(&self) -> impl Iterator<Item = Arc<str>> {
        self.repartitions.iter().chain(&self.changelogs).map(|topic| Arc::clone(&topic.name))
    }

    /// Refuses to start from nothing where another program has left counts or positions.
    pub fn require_none(&self, application: &Application, positions: &Positions) -> Result<()> {
        if !self.changelogs.is_empty() {
            let error = Error::failed(format_args!("Kafka Streams has been counting as {application}"));
            return Err(application
                .or_start_again(error.hint_with("stop it, and continue from its counts", Parameter::TakeOver)));
        }
        if !positions.is_empty() {
            return Err(application.refusal(format_args!(
                "the group {application} has offsets that ktape did not commit, and no Kafka Streams counts to take over"
            )));
        }
        Ok(())
    }

    /// The program's counts, once it is certain that they are those of the sentences before its positions.
    pub async fn take_over(
        &self,
        cluster: &Cluster,
        options: &CountOptions,
        positions: &Positions,
    ) -> Result<CountTable> {
        let CountOptions { application, input, .. } = options;
        if options.split != Split::Space {
            return Err(Error::usage("Kafka Streams made its counts by splitting at spaces")
                .hint_with("take them over", Parameter::Split(Split::Space.to_string())));
        }
        let ([changelog], [repartition]) = (&self.changelogs[..], &self.repartitions[..]) else {
            return Err(Error::failed(format_args!(
                "there is no Kafka Streams word count to take over as {application}"
            ))
            .hint_with("name one that has one changelog and one repartition topic", Parameter::ApplicationId));
        };
        application.require_stopped(cluster).await?;
        if !positions.keys().any(|partition| *partition.topic == **input) {
            return Err(application.refusal(format_args!(
                "Kafka Streams has no committed offsets in {input}: they have expired, or it read another input"
            )));
        }
        if holds_records(cluster, &repartition.partitions().collect::<Vec<_>>(), positions, OffsetSpec::End).await? {
            return Err(Error::failed(format_args!("{} has words that are not yet counted", repartition.name)).hint(
                "run the Streams program until it is drained, with nobody writing sentences, and stop it cleanly",
            ));
        }
        read_changelog(cluster, &changelog.partitions().collect::<Vec<_>>(), OffsetSpec::End, decode).await
    }
}

/// Streams keeps the count in the value, and the word's time in the record's own.
fn decode(record: &Record<'_>) -> Result<WordState> {
    let count = record.value.unwrap_or_default().try_into().map_err(|_| Error::failed("the value is not a count"))?;
    Ok(WordState { count: i64::from_be_bytes(count), timestamp_ms: record.timestamp_ms })
}
