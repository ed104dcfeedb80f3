//! A consumer group seen from outside: its members and its committed offsets.

use std::collections::{BTreeMap, BTreeSet};

use futures::{StreamExt, TryStreamExt, stream};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::offset_commit_request::{OffsetCommitRequestPartition, OffsetCommitRequestTopic};
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopic;
use kafka_protocol::messages::{GroupId, ListGroupsRequest, MetadataRequest, OffsetCommitRequest, OffsetFetchRequest};

use super::Cluster;
use super::api::{api, by_topic, check, text};
use super::cluster::address;
use super::coordinator::{Coordinator, Subject};
use crate::batch::TopicPartition;
use crate::{At, Result};

api!(ListGroupsRequest, 4..=5);
api!(OffsetFetchRequest, 7..=7);
api!(OffsetCommitRequest, 2..=8);

const GROUPS_AT_ONCE: usize = 32;
/// Why a group that was listed may have no offsets to show us.
const UNSEEN: [ResponseError; 2] = [ResponseError::GroupIdNotFound, ResponseError::GroupAuthorizationFailed];

/// A group's position in one partition.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Committed {
    /// The next offset to read.
    pub offset: i64,
    pub metadata: String,
}

/// A group's offsets, by partition.
pub(crate) type Positions = BTreeMap<TopicPartition, Committed>;

#[derive(Debug)]
pub(crate) struct Group {
    id: GroupId,
    coordinator: Coordinator,
}

impl Cluster {
    /// By group id, the last committed offsets in the `wanted` topics, of every group that we may see.
    pub(crate) async fn group_offsets(&self, wanted: impl Fn(&str) -> bool) -> Result<Vec<(String, Positions)>> {
        let ids = match self.retrying(|| self.group_ids()).await {
            Err(error) if error.is(ResponseError::UnsupportedVersion) => return Ok(Vec::new()),
            ids => ids.at("listing the groups")?,
        };
        let wanted = &wanted;
        let fetches = stream::iter(ids).map(|id| async move {
            let mut offsets = match self.latest_positions(&id).await {
                Err(error) if UNSEEN.iter().any(|reason| error.is(*reason)) => BTreeMap::new(),
                offsets => offsets?,
            };
            offsets.retain(|partition, _| wanted(&partition.topic));
            Ok((id, offsets))
        });
        fetches.buffer_unordered(GROUPS_AT_ONCE).try_collect().await
    }

    /// All of a group's offsets as last committed, with no wait for open transactions.
    pub(crate) async fn latest_positions(&self, group: &str) -> Result<Positions> {
        Group::new(self, group).fetch(OffsetFetchRequest::default().with_topics(None)).await
    }

    /// A group's offset in one partition, once no open transaction is about to change it.
    pub(crate) async fn stable_position(&self, group: &str, partition: &TopicPartition) -> Result<Option<Committed>> {
        let topics = by_topic([(partition, partition.index)])
            .map(|(name, indexes)| OffsetFetchRequestTopic::default().with_name(name).with_partition_indexes(indexes));
        let request = OffsetFetchRequest::default().with_topics(Some(topics.collect())).with_require_stable(true);
        Ok(Group::new(self, group).fetch(request).await?.remove(partition))
    }

    /// Each broker lists only the groups that it coordinates.
    async fn group_ids(&self) -> Result<BTreeSet<String>> {
        let mut ids = BTreeSet::new();
        for broker in self.ask_any(MetadataRequest::default().with_topics(Some(Vec::new()))).await?.brokers {
            let listed = self.link(&address(&broker.host, broker.port)).send(ListGroupsRequest::default()).await?;
            check(listed.error_code)?;
            ids.extend(listed.groups.iter().map(|group| group.group_id.to_string()));
        }
        Ok(ids)
    }
}

impl Group {
    pub fn new(cluster: &Cluster, id: &str) -> Self {
        Self { id: text(id).into(), coordinator: Coordinator::new(cluster, Subject::Group, id) }
    }

    /// All its offsets, once no open transaction is about to change them.
    pub async fn offsets(&mut self) -> Result<Positions> {
        self.fetch(OffsetFetchRequest::default().with_topics(None).with_require_stable(true)).await
    }

    async fn fetch(&mut self, request: OffsetFetchRequest) -> Result<Positions> {
        let offsets = self.coordinator.ask(request.with_group_id(self.id.clone()), |response| {
            check(response.error_code)?;
            let mut offsets = BTreeMap::new();
            for topic in response.topics {
                for answer in topic.partitions {
                    let partition = TopicPartition::new(topic.name.as_str(), answer.partition_index);
                    check(answer.error_code).at(&partition)?;
                    if answer.committed_offset >= 0 {
                        let metadata = answer.metadata.unwrap_or_default().to_string();
                        offsets.insert(partition, Committed { offset: answer.committed_offset, metadata });
                    }
                }
            }
            Ok(offsets)
        });
        offsets.await.at(format_args!("group {}", self.id.as_str()))
    }

    /// Commits offsets without being a member, which a broker allows only while the group has none.
    pub async fn commit(&mut self, offsets: &Positions) -> Result<()> {
        let entries = offsets.iter().map(|(partition, committed)| {
            let entry = OffsetCommitRequestPartition::default()
                .with_partition_index(partition.index)
                .with_committed_offset(committed.offset)
                .with_committed_metadata(Some(text(&committed.metadata)));
            (partition, entry)
        });
        let topics = by_topic(entries)
            .map(|(name, entries)| OffsetCommitRequestTopic::default().with_name(name).with_partitions(entries));
        let request = OffsetCommitRequest::default().with_group_id(self.id.clone()).with_topics(topics.collect());
        let committed = self.coordinator.ask(request, |response| {
            response.topics.iter().flat_map(|topic| &topic.partitions).try_for_each(|answer| check(answer.error_code))
        });
        committed.await.at(format_args!("committing for the group {}", self.id.as_str()))
    }

    /// Whether any consumer belongs to it now.
    pub async fn has_members(&mut self) -> Result<bool> {
        let request = ListGroupsRequest::default();
        let id = self.id.clone();
        // DescribeGroups would call a group of the newer consumer protocol dead; the list knows both kinds.
        let live = self.coordinator.ask(request, |response| {
            check(response.error_code)?;
            let mut states =
                response.groups.iter().filter(|group| group.group_id == id).map(|group| group.group_state.as_str());
            Ok(states.any(|state| !["Empty", "Dead"].contains(&state)))
        });
        live.await.at(format_args!("group {}", self.id.as_str()))
    }
}
