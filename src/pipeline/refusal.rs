//! What a topic's settings would do to records that keep their timestamps. A setting that is unknown objects to nothing.

use jiff::{SignedDuration, Timestamp};

use crate::TopicConfig;
use crate::cassette::Stats;

/// A setting that stands in the way.
#[derive(Debug)]
pub(crate) struct Refusal {
    /// What the topic would do.
    pub problem: String,
    /// `KEY=VALUE`, under which it would not.
    pub remedy: String,
}

/// A timestamp, and how far it lies from now.
type Extreme = Option<(i64, i64)>;

impl TopicConfig {
    /// Whether it would overwrite the timestamps, or reject records for them.
    pub(crate) fn refusal_of_timestamps(&self, records: &Stats, now_ms: i64) -> Option<Refusal> {
        if records.records > 0 && self.get("message.timestamp.type") == Some("LogAppendTime") {
            let problem =
                "overwrite the original timestamps, as it has message.timestamp.type=LogAppendTime".to_owned();
            return Some(Refusal { problem, remedy: "message.timestamp.type=CreateTime".to_owned() });
        }
        let (oldest, newest) =
            (oldest(records, now_ms), records.latest_ms.map(|time| (time, time.saturating_sub(now_ms))));
        let limits = [("before", oldest), ("after", newest), ("difference", oldest), ("difference", newest)];
        limits.into_iter().find_map(|(side, extreme)| {
            self.refusal_of_time(&format!("message.timestamp.{side}.max.ms"), extreme, "reject", i64::MAX)
        })
    }

    /// Whether retention would delete records at once, for their age or for the size of their partition.
    pub(crate) fn refusal_of_keeping(&self, records: &Stats, partition_bytes: u64, now_ms: i64) -> Option<Refusal> {
        if !self.has_policy("delete") {
            return None;
        }
        self.refusal_of_time("retention.ms", oldest(records, now_ms), "delete at once", -1).or_else(|| {
            let limit = u64::try_from(self.number("retention.bytes")?).ok()?;
            // Only whole segments are deleted, and never the one being written.
            let segment_bytes = self.number("segment.bytes").unwrap_or(0).unsigned_abs();
            (partition_bytes > limit.max(segment_bytes)).then(|| Refusal {
                problem: format!("delete records at once, as a partition has {partition_bytes} bytes and its retention.bytes is {limit}"),
                remedy: "retention.bytes=-1".to_owned(),
            })
        })
    }

    fn refusal_of_time(&self, setting: &str, extreme: Extreme, fate: &str, no_limit: i64) -> Option<Refusal> {
        let (limit_ms, (time_ms, distance_ms)) = (self.number(setting)?, extreme?);
        (0..distance_ms).contains(&limit_ms).then(|| {
            let time = Timestamp::from_millisecond(time_ms).unwrap_or(Timestamp::MAX);
            let limit = SignedDuration::from_millis(limit_ms);
            let problem = format!("{fate} the records stamped {time}, as its {setting} is {limit_ms} ({limit:#})");
            Refusal { problem, remedy: format!("{setting}={no_limit}") }
        })
    }
}

fn oldest(records: &Stats, now_ms: i64) -> Extreme {
    let oldest_ms = if records.has_zero_time { Some(0) } else { records.earliest_ms };
    oldest_ms.map(|time_ms| (time_ms, now_ms.saturating_sub(time_ms)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pipeline::Target;

    fn verdict(settings: &[(&str, &str)], records: Stats) -> Option<String> {
        let values = settings.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
        let config = TopicConfig { values, ..TopicConfig::default() };
        let target = Target { name: "t".into(), id: None, partitions: 1, config, to_create: None };
        target.check_timestamps(&records, 10_000).err().map(|error| error.to_string())
    }

    #[test]
    fn original_timestamps_are_refused_only_where_they_would_not_last() {
        let records = Stats { records: 2, earliest_ms: Some(4000), latest_ms: Some(12_000), ..Stats::default() };
        let keeps = |millis| [("cleanup.policy", "compact,delete"), ("retention.ms", millis)];
        assert_eq!(verdict(&[], records), None);
        assert_eq!(verdict(&keeps("-1"), records), None);
        assert_eq!(verdict(&keeps("6000"), records), None);
        assert_eq!(verdict(&[("cleanup.policy", "compact"), ("retention.ms", "1")], records), None);
        assert!(verdict(&keeps("5999"), records).unwrap().contains("retention.ms=-1"));
        assert!(verdict(&keeps("6000"), Stats { has_zero_time: true, ..records }).unwrap().contains("1970"));
        assert!(verdict(&[("message.timestamp.after.max.ms", "1999")], records).unwrap().contains("would reject"));
        assert!(verdict(&[("message.timestamp.type", "LogAppendTime")], records).unwrap().contains("would overwrite"));
    }
}
