//! A topic that is about to be written to, and the checks that come before the first record.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Timestamps;
use super::refusal::Refusal;
use crate::batch::{Codec, MAX_BATCH_BYTES, Requirements, TopicPartition};
use crate::cassette::Stats;
use crate::kafka::{Cluster, NewTopic, Settings, Topic};
use crate::topic::check_partition_count;
use crate::{Error, Result, TopicConfig, check_topic_name};

/// How to create a topic that is missing.
#[derive(Clone, Debug, Default)]
pub struct Creation {
    /// Without a count, what suits the records, or else the broker's default.
    pub partitions: Option<i32>,
    /// Without a factor, the broker's default.
    pub replication_factor: Option<i16>,
    /// Settings of the topic's own.
    pub config: BTreeMap<String, String>,
}

/// A topic as it is, or as it will be once created.
#[derive(Clone, Debug)]
pub struct Target {
    /// Its name.
    pub name: Arc<str>,
    /// Its id, if it exists and has one.
    pub id: Option<String>,
    /// How many partitions it has.
    pub partitions: i32,
    /// Its effective settings, if the broker tells.
    pub config: TopicConfig,
    /// Set while it has yet to be created.
    pub to_create: Option<NewTopic>,
}

impl Target {
    /// Looks at each topic, in the order given, and changes nothing. A missing one needs a way to be created.
    pub(crate) async fn inspect(cluster: &Cluster, wanted: Vec<(Arc<str>, Option<Creation>)>) -> Result<Vec<Self>> {
        let names: Vec<_> = wanted.iter().map(|(name, _)| Arc::clone(name)).collect();
        names.iter().try_for_each(|name| check_topic_name(name))?;
        let mut targets = Self::describe(cluster, cluster.find_topics(&names).await?).await?;
        let mut missing = Vec::new();
        for (name, creation) in wanted.into_iter().filter(|(name, _)| !targets.contains_key(name)) {
            let unknown =
                || Error::failed(format_args!("there is no topic {name}")).hint("add --create-topic to create it");
            let Creation { partitions, replication_factor, config } = creation.ok_or_else(unknown)?;
            missing.push(NewTopic { name, partitions, replication_factor, config });
        }
        for ((partitions, config), new) in cluster.validate_creation(&missing).await?.into_iter().zip(missing) {
            let (name, partitions) = (Arc::clone(&new.name), new.partitions.or(partitions).unwrap_or(1));
            check_partition_count(partitions as usize)?;
            targets.insert(Arc::clone(&name), Self { name, id: None, partitions, config, to_create: Some(new) });
        }
        Ok(names.iter().filter_map(|name| targets.get(name).cloned()).collect())
    }

    /// Creates those that are missing.
    pub(crate) async fn create_missing(cluster: &Cluster, targets: &mut [Self]) -> Result<()> {
        let missing: Vec<_> = targets.iter().filter_map(|target| target.to_create.clone()).collect();
        if !missing.is_empty() {
            let mut created = Self::describe(cluster, cluster.create_topics(&missing).await?).await?;
            for target in targets {
                if let Some(real) = created.remove(&target.name) {
                    *target = real;
                }
            }
        }
        Ok(())
    }

    async fn describe(cluster: &Cluster, topics: Vec<Topic>) -> Result<BTreeMap<Arc<str>, Self>> {
        let configs =
            cluster.topic_configs(&topics.iter().map(|topic| Arc::clone(&topic.name)).collect::<Vec<_>>()).await?;
        let targets = topics.into_iter().zip(configs).map(|(topic, config)| {
            let (id, partitions) = (topic.id.map(|id| id.to_string()), topic.partition_count());
            (Arc::clone(&topic.name), Self { name: topic.name, id, partitions, config, to_create: None })
        });
        Ok(targets.collect())
    }

    /// The partition that takes what belongs to partition `index` elsewhere.
    pub(crate) fn partition(&self, index: i32) -> TopicPartition {
        TopicPartition::new(Arc::clone(&self.name), index.rem_euclid(self.partitions.max(1)))
    }

    pub(crate) fn requirements(&self, settings: &Settings, timestamps: Timestamps) -> Requirements {
        let limits = ["max.message.bytes", "segment.bytes"].map(|name| usize::try_from(self.config.number(name)?).ok());
        let topic_codec = self.config.get("compression.type").and_then(|name| match name {
            "uncompressed" => Some(Codec::None),
            name => name.parse().ok(),
        });
        Requirements {
            max_batch_bytes: limits
                .into_iter()
                .flatten()
                .chain(settings.max_request_bytes)
                .fold(MAX_BATCH_BYTES, usize::min),
            keys: self.config.has_policy("compact"),
            one_timestamp: timestamps == Timestamps::Now,
            // A broker that recompresses checks the size again, so only we can split such a batch correctly.
            codec: topic_codec.or(settings.compression),
        }
    }

    /// What to tell the user if the checks had nothing to go by.
    pub(crate) fn note_on_checks(&self) -> Option<String> {
        let note =
            format!("the broker does not report the settings of {}, so the checks on them were passed over", self.name);
        (!self.config.is_known()).then_some(note)
    }

    /// Refuses records whose original timestamps the topic would overwrite, reject, or delete for their age.
    pub(crate) fn check_timestamps(&self, records: &Stats, now_ms: i64) -> Result<()> {
        self.refuse(self.config.refusal_of_timestamps(records, now_ms))?;
        self.refuse(self.config.refusal_of_keeping(records, 0, now_ms))
    }

    /// Words an refusal, with the way out.
    pub(crate) fn refuse(&self, refusal: Option<Refusal>) -> Result<()> {
        let Some(Refusal { problem, remedy }) = refusal else { return Ok(()) };
        let how = match self.to_create {
            Some(_) => format!("add --topic-config {remedy}"),
            None => format!("set {remedy} on the topic, or create another with --topic-config {remedy}"),
        };
        Err(Error::failed(format_args!("{} would {problem}", self.name)).hint(how))
    }
}
