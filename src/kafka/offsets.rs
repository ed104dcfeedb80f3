//! Looks up offsets: where partitions begin and end, and where a time falls.

use std::collections::{BTreeSet, HashMap};

use futures::future::join_all;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::ListOffsetsRequest;
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};

use super::Cluster;
use super::api::{api, by_topic, check};
use super::router::topics_of;
use crate::batch::TopicPartition;
use crate::retry::{Retry, is_retriable};
use crate::{At, Error, Result};

api!(ListOffsetsRequest, 2..=7);

/// A place in a partition's log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mark {
    Beginning,
    /// The last stable offset: before the first open transaction.
    StableEnd,
    /// The high watermark: open transactions lie before it.
    End,
    /// The first offset at or after a time. A partition with no such record is left out of the answer.
    Time(i64),
}

impl Cluster {
    /// The offset of `mark` in each of the partitions.
    pub(crate) async fn offsets(
        &self,
        partitions: &[TopicPartition],
        mark: Mark,
    ) -> Result<HashMap<TopicPartition, i64>> {
        let mut open: BTreeSet<_> = partitions.iter().cloned().collect();
        let (mut found, mut retry) = (HashMap::new(), Retry::default());
        loop {
            let Err(error) = self.ask_leaders(&mut open, mark, &mut found).await else { return Ok(found) };
            tokio::time::sleep(self.wait_after(error, &mut retry)?).await;
            match self.refresh(Some(&topics_of(&open))).await {
                Err(error) if !is_retriable(&error) => return Err(error),
                _ => {}
            }
        }
    }

    /// Takes from `open` every partition that its leader answers for.
    async fn ask_leaders(
        &self,
        open: &mut BTreeSet<TopicPartition>,
        mark: Mark,
        found: &mut HashMap<TopicPartition, i64>,
    ) -> Result<()> {
        let mut failure: Option<Error> = None;
        let mut by_leader: HashMap<_, Vec<_>> = HashMap::new();
        for partition in open.iter() {
            match self.leader(partition).at(partition) {
                Ok(leader) => by_leader.entry(leader).or_default().push(partition),
                Err(error) => failure = Some(error),
            }
        }
        let answers: Vec<_> =
            by_leader.iter().map(|(leader, led)| self.link(leader).send(request(led, mark))).collect();
        for answer in join_all(answers).await {
            for topic in answer.map_err(|error| failure = Some(error)).into_iter().flat_map(|response| response.topics)
            {
                let name: std::sync::Arc<str> = topic.name.as_str().into();
                for answer in topic.partitions {
                    let partition = TopicPartition::new(name.clone(), answer.partition_index);
                    if let Err(error) = check(answer.error_code).at(&partition) {
                        failure = Some(error);
                    } else if answer.offset >= 0 {
                        open.remove(&partition);
                        found.insert(partition, answer.offset);
                    } else if matches!(mark, Mark::Time(_)) {
                        open.remove(&partition);
                    }
                }
            }
        }
        if open.is_empty() { Ok(()) } else { Err(failure.unwrap_or_else(|| ResponseError::OffsetNotAvailable.into())) }
    }
}

fn request(partitions: &[&TopicPartition], mark: Mark) -> ListOffsetsRequest {
    let timestamp = match mark {
        Mark::Beginning => -2,
        Mark::StableEnd | Mark::End => -1,
        Mark::Time(time_ms) => time_ms.max(0),
    };
    let asked = partitions.iter().map(|&partition| {
        (partition, ListOffsetsPartition::default().with_partition_index(partition.index).with_timestamp(timestamp))
    });
    let topics =
        by_topic(asked).map(|(name, asked)| ListOffsetsTopic::default().with_name(name).with_partitions(asked));
    ListOffsetsRequest::default()
        .with_replica_id((-1).into())
        .with_isolation_level((mark != Mark::End).into())
        .with_topics(topics.collect())
}
