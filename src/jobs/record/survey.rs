//! One look at the cluster: which topics there are, their settings, and where the groups stand.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use uuid::Uuid;

use crate::batch::{TopicPartition, now_ms};
use crate::cassette::{GroupPosition, Positions};
use crate::kafka::{Cluster, Committed, OffsetSpec, Topic};
use crate::pipeline::TopicFilter;
use crate::{Error, Result, TopicConfig};

/// The id and the partition count of each topic that is known already.
pub(super) type Known = HashMap<Arc<str>, (Option<Uuid>, i32)>;

type PositionsByTopic = BTreeMap<Arc<str>, Positions>;

#[derive(Default)]
pub(super) struct Survey {
    pub topics: Vec<(Topic, TopicConfig)>,
    /// Where to start in the topics that were not known.
    pub starts: BTreeMap<TopicPartition, i64>,
    /// The known topics that are no longer there, or are there with another id.
    pub gone: Vec<Arc<str>>,
    /// When the groups were looked at, and what was seen.
    pub groups: Option<(i64, Result<PositionsByTopic>)>,
}

impl Survey {
    /// Looks for new topics and partitions. A `full` survey also has every topic's settings, and the groups.
    pub async fn take(cluster: Cluster, filter: TopicFilter, known: Known, full: bool) -> Result<Self> {
        // Groups first: if a topic still has its id afterwards, their offsets were offsets in that topic.
        let groups = if full { Some((now_ms(), positions(&cluster, &filter).await)) } else { None };
        let mut topics = filter.find(&cluster).await?;
        let ids: HashMap<_, _> = topics.iter().map(|topic| (&topic.name, topic.id)).collect();
        let gone = known.iter().filter(|(name, (id, _))| ids.get(name) != Some(id));
        let gone = gone.map(|(name, _)| Arc::clone(name)).collect();
        topics.retain(|topic| full || known.get(&topic.name) != Some(&(topic.id, topic.partition_count())));
        Ok(Self { groups, gone, ..Self::of(&cluster, topics, &known).await? })
    }

    pub async fn of(cluster: &Cluster, topics: Vec<Topic>, known: &Known) -> Result<Self> {
        if topics.is_empty() {
            return Ok(Self::default());
        }
        let configs = cluster.topic_configs(&topics.iter().map(|topic| topic.name.clone()).collect::<Vec<_>>()).await?;
        let configs = configs.into_iter().map(Result::unwrap_or_default);
        let unknown = topics.iter().filter(|topic| known.get(&topic.name).is_none_or(|(id, _)| *id != topic.id));
        let starts =
            cluster.offsets(&unknown.flat_map(Topic::partitions).collect::<Vec<_>>(), OffsetSpec::Beginning).await?;
        Ok(Self { topics: topics.into_iter().zip(configs).collect(), starts, ..Self::default() })
    }
}

/// The topics to begin with, of which there must be some.
pub(super) async fn choose(cluster: &Cluster, filter: &TopicFilter) -> Result<Vec<Topic>> {
    let topics = filter.find(cluster).await?;
    let is_missing = |name: &&String| filter.accepts(name) && !topics.iter().any(|topic| *topic.name == ***name);
    if let Some(name) = filter.names.iter().find(is_missing) {
        return Err(Error::failed(format_args!("there is no topic {name}")));
    }
    if topics.is_empty() {
        return Err(Error::failed("no topic matches").hint("a pattern must match a whole name, as in 'orders.*'"));
    }
    Ok(topics)
}

async fn positions(cluster: &Cluster, filter: &TopicFilter) -> Result<PositionsByTopic> {
    let mut topics = PositionsByTopic::new();
    for (id, offsets) in cluster.survey_groups(|name| filter.accepts(name), &Default::default()).await?.offsets {
        for (TopicPartition { topic, index }, Committed { offset, metadata }) in offsets {
            let positions = topics.entry(topic).or_default().entry(id.clone()).or_default();
            positions.insert(index, GroupPosition { offset, metadata });
        }
    }
    Ok(topics)
}
