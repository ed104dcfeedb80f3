//! Which settings a restored topic gets, and which of them must wait until its records are in.

use std::collections::BTreeMap;

use crate::TopicConfig;
use crate::cassette::Stats;

/// These decide what a topic keeps, so they carry over even where the old broker's defaults supplied them.
const ABOUT_THE_DATA: [&str; 12] = [
    "cleanup.policy",
    "compression.type",
    "delete.retention.ms",
    "max.compaction.lag.ms",
    "max.message.bytes",
    "message.timestamp.after.max.ms",
    "message.timestamp.before.max.ms",
    "message.timestamp.difference.max.ms",
    "message.timestamp.type",
    "min.compaction.lag.ms",
    "retention.bytes",
    "retention.ms",
];

/// The starts of settings that speak of the old cluster's brokers or storage.
const OF_THE_OLD_CLUSTER: [&str; 7] = [
    "confluent.",
    "follower.replication.",
    "leader.replication.",
    "local.retention.",
    "message.format.version",
    "min.insync.replicas",
    "remote.",
];

/// No user picks this limit, so it also tells a later run that the topic's own settings are still owed.
const INTERIM_LIMIT: &str = "1999999999";
const NO_LIMIT: &str = "9223372036854775807";

/// Settings under which a topic takes and keeps any record as it is.
const INTERIM: [(&str, &str); 9] = [
    ("cleanup.policy", "delete"),
    ("compression.type", "producer"),
    ("max.message.bytes", INTERIM_LIMIT),
    ("message.timestamp.after.max.ms", NO_LIMIT),
    ("message.timestamp.before.max.ms", NO_LIMIT),
    ("message.timestamp.difference.max.ms", NO_LIMIT),
    ("message.timestamp.type", "CreateTime"),
    ("retention.bytes", "-1"),
    ("retention.ms", "-1"),
];

/// The settings to give a new topic, and the names of the old topic's own that are left out.
pub(super) fn carried_over(recorded: &TopicConfig, defaults: &TopicConfig) -> (BTreeMap<String, String>, Vec<String>) {
    let (mut carried, mut left_out) = (BTreeMap::new(), Vec::new());
    for (name, value) in &recorded.values {
        let portable = is_understood(name, defaults) && !OF_THE_OLD_CLUSTER.iter().any(|start| name.starts_with(start));
        let differs = ABOUT_THE_DATA.contains(&name.as_str()) && defaults.get(name) != Some(value);
        match (recorded.overridden.contains(name), portable) {
            (true, false) => left_out.push(name.clone()),
            (own, true) if own || differs => drop(carried.insert(name.clone(), value.clone())),
            _ => {}
        }
    }
    (carried, left_out)
}

/// Whether a topic with these settings could alter or reject some of the records.
pub(super) fn needs_interim(config: &TopicConfig, records: &Stats, now_ms: i64) -> bool {
    let too_large =
        config.number("max.message.bytes").is_some_and(|limit| records.largest_batch_bytes > limit.unsigned_abs());
    let recompresses = config.get("compression.type").is_some_and(|codec| codec != "producer");
    let mistimed = !config.timestamp_refusals(records, now_ms).is_empty();
    records.records > 0 && (too_large || recompresses || mistimed || config.has_policy("compact"))
}

/// Whether an earlier restore left the topic under the interim settings.
pub(super) fn is_interim(config: &TopicConfig) -> bool {
    config.get("max.message.bytes") == Some(INTERIM_LIMIT)
}

/// Those of the interim settings that the cluster has.
pub(super) fn interim(config: &TopicConfig) -> impl Iterator<Item = (String, String)> + '_ {
    let understood = INTERIM.into_iter().filter(|(name, _)| is_understood(name, config));
    understood.map(|(name, value)| (name.to_owned(), value.to_owned()))
}

fn is_understood(name: &str, defaults: &TopicConfig) -> bool {
    !defaults.is_known() || defaults.get(name).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(values: &[(&str, &str)], overridden: &[&str]) -> TopicConfig {
        let values = values.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
        TopicConfig { values, overridden: overridden.iter().map(ToString::to_string).collect() }
    }

    #[test]
    fn what_keeps_data_carries_over_and_what_ties_to_the_old_cluster_does_not() {
        let names =
            ["retention.ms", "cleanup.policy", "segment.ms", "segment.bytes", "min.insync.replicas", "vendor.x"];
        let old: Vec<_> = names.into_iter().zip(["-1", "delete", "5", "99", "2", "y"]).collect();
        let new: Vec<_> = names.into_iter().zip(["7", "delete", "1", "1", "1"]).collect();
        let recorded = config(&old, &["segment.ms", "min.insync.replicas", "vendor.x"]);
        let (carried, left_out) = carried_over(&recorded, &config(&new, &[]));
        assert_eq!(carried, config(&[("retention.ms", "-1"), ("segment.ms", "5")], &[]).values);
        assert_eq!(left_out, ["min.insync.replicas", "vendor.x"]);
    }
}
