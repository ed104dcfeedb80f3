//! Reads the offsets of a group whose members commit them in transactions, all the time.

use std::collections::BTreeMap;

use kafka_protocol::messages::OffsetFetchRequest;
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopic;

use super::api::{by_topic, check, text};
use super::coordinator::{Coordinator, Subject};
use super::{Cluster, Committed};
use crate::batch::TopicPartition;
use crate::{At, Result};

/// A group's offsets, by partition.
pub(crate) type Positions = BTreeMap<TopicPartition, Committed>;

impl Cluster {
    /// All of a group's offsets as last committed, with no wait for open transactions.
    pub(crate) async fn latest_positions(&self, group: &str) -> Result<Positions> {
        self.positions(group, OffsetFetchRequest::default().with_topics(None)).await
    }

    /// A group's offset in one partition, once no open transaction is about to change it.
    pub(crate) async fn stable_position(&self, group: &str, partition: &TopicPartition) -> Result<Option<Committed>> {
        let topics = by_topic([(partition, partition.index)])
            .map(|(name, indexes)| OffsetFetchRequestTopic::default().with_name(name).with_partition_indexes(indexes));
        let request = OffsetFetchRequest::default().with_topics(Some(topics.collect())).with_require_stable(true);
        Ok(self.positions(group, request).await?.remove(partition))
    }

    async fn positions(&self, group: &str, request: OffsetFetchRequest) -> Result<Positions> {
        let mut coordinator = Coordinator::new(self, Subject::Group, group);
        let positions = coordinator.ask(request.with_group_id(text(group).into()), |response| {
            check(response.error_code)?;
            let mut positions = Positions::new();
            for topic in response.topics {
                for answer in topic.partitions {
                    let partition = TopicPartition::new(topic.name.as_str(), answer.partition_index);
                    check(answer.error_code).at(&partition)?;
                    if answer.committed_offset >= 0 {
                        let metadata = answer.metadata.unwrap_or_default().to_string();
                        positions.insert(partition, Committed { offset: answer.committed_offset, metadata });
                    }
                }
            }
            Ok(positions)
        });
        positions.await.at(format_args!("group {group}"))
    }
}
