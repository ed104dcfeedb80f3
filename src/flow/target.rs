//! A topic that is about to be written to, and the checks that come before the first record.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::Timestamps;
use crate::batch::{Demands, MAX_BATCH_BYTES, TopicPartition};
use crate::cassette::Tally;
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
        for ((partitions, config), new) in cluster.rehearse_creation(&missing).await?.into_iter().zip(missing) {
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

    pub(crate) fn demands(&self, settings: &Settings, timestamps: Timestamps) -> Demands {
        let limits = ["max.message.bytes", "segment.bytes"].map(|name| usize::try_from(self.config.number(name)?).ok());
        let topic_codec = self.config.get("compression.type").and_then(|name| match name {
            "uncompressed" => Some(crate::batch::Codec::None),
            name => name.parse().ok(),
        });
        Demands {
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
    pub(crate) fn check_timestamps(&self, records: &Tally, now_ms: i64) -> Result<()> {
        let refuse = |problem: String, setting: &str| {
            let how = match self.to_create {
                Some(_) => format!("add --topic-config {setting}"),
                None => format!("set {setting} on the topic, or create another with --topic-config {setting}"),
            };
            Err(Error::failed(format_args!("{} {problem}", self.name)).hint(how))
        };
        if records.records > 0 && self.config.get("message.timestamp.type") == Some("LogAppendTime") {
            let problem = "would overwrite the original timestamps, as it has message.timestamp.type=LogAppendTime";
            return refuse(problem.to_owned(), "message.timestamp.type=CreateTime");
        }
        let oldest_ms = if records.has_zero_time { Some(0) } else { records.earliest_ms };
        let age = oldest_ms.map(|time_ms| (time_ms, now_ms.saturating_sub(time_ms)));
        let lead = records.latest_ms.map(|time_ms| (time_ms, time_ms.saturating_sub(now_ms)));
        let limits = [
            ("retention.ms", age.filter(|_| self.config.has_policy("delete")), "delete at once", -1),
            ("message.timestamp.before.max.ms", age, "reject", i64::MAX),
            ("message.timestamp.after.max.ms", lead, "reject", i64::MAX),
            ("message.timestamp.difference.max.ms", age, "reject", i64::MAX),
            ("message.timestamp.difference.max.ms", lead, "reject", i64::MAX),
        ];
        for (setting, extreme, fate, no_limit) in limits {
            if let (Some(limit_ms @ 0..), Some((time_ms, distance_ms))) = (self.config.number(setting), extreme)
                && distance_ms > limit_ms
            {
                let time = Timestamp::from_millisecond(time_ms).unwrap_or(Timestamp::MAX);
                let limit =
                    jiff::SignedDuration::try_from(Duration::from_millis(limit_ms.unsigned_abs())).unwrap_or_default();
                let problem =
                    format!("would {fate} the records stamped {time}, as its {setting} is {limit_ms} ({limit:#})");
                return refuse(problem, &format!("{setting}={no_limit}"));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(settings: &[(&str, &str)], records: Tally) -> Option<String> {
        let values = settings.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
        let config = TopicConfig { values, ..TopicConfig::default() };
        let target = Target { name: "t".into(), id: None, partitions: 1, config, to_create: None };
        target.check_timestamps(&records, 10_000).err().map(|error| error.to_string())
    }

    #[test]
    fn original_timestamps_are_refused_only_where_they_would_not_last() {
        let records = Tally { records: 2, earliest_ms: Some(4000), latest_ms: Some(12_000), ..Tally::default() };
        let keeps = |millis| [("cleanup.policy", "compact,delete"), ("retention.ms", millis)];
        assert_eq!(verdict(&[], records), None);
        assert_eq!(verdict(&keeps("-1"), records), None);
        assert_eq!(verdict(&keeps("6000"), records), None);
        assert_eq!(verdict(&[("cleanup.policy", "compact"), ("retention.ms", "1")], records), None);
        assert!(verdict(&keeps("5999"), records).unwrap().contains("retention.ms=-1"));
        assert!(verdict(&keeps("6000"), Tally { has_zero_time: true, ..records }).unwrap().contains("1970"));
        assert!(verdict(&[("message.timestamp.after.max.ms", "1999")], records).unwrap().contains("would reject"));
        assert!(verdict(&[("message.timestamp.type", "LogAppendTime")], records).unwrap().contains("would overwrite"));
    }
}
