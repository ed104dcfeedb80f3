//! One Fetch request, and what its answer means for each partition.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::{FetchRequest, FetchResponse};
use uuid::Uuid;

use super::committed::read_committed;
use crate::batch::{Chunk, Loss, LossCause, TopicPartition};
use crate::kafka::api::{Api, check, text};
use crate::kafka::link::Link;
use crate::kafka::{Cluster, Mark, Settings};
use crate::{Error, Result};

const FIRST_WITH_LAST_EPOCH: i16 = 12;
const LAST_WITH_TOPIC_NAMES: i16 = 12;

impl Api for FetchRequest {
    const USED: RangeInclusive<i16> = 10..=13;

    fn throttle_ms(response: &FetchResponse) -> i32 {
        response.throttle_time_ms
    }

    fn settle_on(&mut self, version: i16) -> i16 {
        if version < FIRST_WITH_LAST_EPOCH {
            self.topics
                .iter_mut()
                .flat_map(|topic| &mut topic.partitions)
                .for_each(|asked| asked.last_fetched_epoch = -1);
        }
        // Asking by id is what keeps a re-created topic from passing for the old one.
        if self.topics.iter().any(|topic| topic.topic_id.is_nil()) {
            version.min(LAST_WITH_TOPIC_NAMES)
        } else {
            version
        }
    }
}

pub(super) struct Ask {
    pub partition: TopicPartition,
    pub generation: u64,
    pub topic_id: Option<Uuid>,
    pub position: i64,
    pub leader_epoch: Option<i32>,
}

pub(super) struct Answer {
    pub chunk: Chunk,
    pub stable_end: i64,
    pub first_gap: Option<i64>,
}

pub(super) type Answers = Vec<(Ask, Result<Answer>)>;

pub(super) async fn fetch(cluster: Cluster, link: Link, asks: Vec<Ask>, max_bytes: usize) -> Answers {
    let response = link.send(request(&asks, cluster.settings(), max_bytes)).await;
    let mut data = match response.and_then(|response| by_partition(response, &asks)) {
        Ok(data) => data,
        Err(error) => return asks.into_iter().map(|ask| (ask, Err(error.clone()))).collect(),
    };
    let mut answers = Vec::with_capacity(asks.len());
    for ask in asks {
        let answer = match read(&ask, data.remove(&ask.partition).unwrap_or_default()) {
            Err(error) if error.is(ResponseError::OffsetOutOfRange) => out_of_range(&cluster, &ask).await,
            answer => answer,
        };
        answers.push((ask, answer));
    }
    answers
}

fn request(asks: &[Ask], settings: &Settings, max_bytes: usize) -> FetchRequest {
    let clamp = |number: u128| i32::try_from(number).unwrap_or(i32::MAX);
    let topics = asks.chunk_by(|a, b| a.partition.topic == b.partition.topic).map(|same_topic| {
        let partitions = same_topic.iter().map(|ask| {
            FetchPartition::default()
                .with_partition(ask.partition.index)
                .with_fetch_offset(ask.position)
                .with_last_fetched_epoch(ask.leader_epoch.unwrap_or(-1))
                .with_partition_max_bytes(clamp(settings.partition_fetch_max_bytes as u128))
        });
        FetchTopic::default()
            .with_topic(text(&same_topic[0].partition.topic).into())
            .with_topic_id(same_topic[0].topic_id.unwrap_or_default())
            .with_partitions(partitions.collect())
    });
    FetchRequest::default()
        .with_max_wait_ms(clamp(settings.fetch_max_wait.as_millis()))
        .with_min_bytes(1)
        .with_max_bytes(clamp(max_bytes as u128))
        .with_isolation_level(1)
        .with_topics(topics.collect())
}

fn by_partition(response: FetchResponse, asks: &[Ask]) -> Result<HashMap<TopicPartition, PartitionData>> {
    check(response.error_code)?;
    let names: HashMap<_, _> = asks.iter().filter_map(|ask| Some((ask.topic_id?, &ask.partition.topic))).collect();
    let mut data = HashMap::with_capacity(asks.len());
    for topic in response.responses {
        let name = names.get(&topic.topic_id).map_or_else(|| topic.topic.as_str().into(), |name| (*name).clone());
        data.extend(
            topic.partitions.into_iter().map(|one| (TopicPartition::new(name.clone(), one.partition_index), one)),
        );
    }
    Ok(data)
}

fn read(ask: &Ask, data: PartitionData) -> Result<Answer> {
    check(data.error_code)?;
    let parted_at = data.diverging_epoch.end_offset;
    if parted_at >= 0 {
        return Ok(truncated(ask, parted_at));
    }
    let mut chunk = Chunk::new(ask.partition.clone(), Vec::new(), ask.position);
    let aborted =
        data.aborted_transactions.into_iter().flatten().map(|aborted| (aborted.first_offset, aborted.producer_id.0));
    let first_gap = read_committed(data.records.unwrap_or_default(), aborted.collect(), &mut chunk)?;
    Ok(Answer { chunk, stable_end: data.last_stable_offset, first_gap })
}

/// The answer does not say on which side of the log our position lies, so ask.
async fn out_of_range(cluster: &Cluster, ask: &Ask) -> Result<Answer> {
    let offset_of = async |mark| {
        let offsets = cluster.offsets(std::slice::from_ref(&ask.partition), mark).await?;
        Ok::<_, Error>(offsets.into_values().next().unwrap_or(ask.position))
    };
    let beginning = offset_of(Mark::Beginning).await?;
    if ask.position < beginning {
        return Ok(lost(ask, Loss::new(ask.position..beginning, LossCause::Deleted), beginning));
    }
    let end = offset_of(Mark::End).await?;
    if end < ask.position { Ok(truncated(ask, end)) } else { Err(ResponseError::OffsetNotAvailable.into()) }
}

fn truncated(ask: &Ask, parted_at: i64) -> Answer {
    let resume_at = parted_at.min(ask.position);
    lost(ask, Loss::new(resume_at..ask.position, LossCause::Truncated), resume_at)
}

fn lost(ask: &Ask, loss: Loss, resume_at: i64) -> Answer {
    Answer {
        chunk: Chunk { loss: Some(loss), ..Chunk::new(ask.partition.clone(), Vec::new(), resume_at) },
        stable_end: resume_at,
        first_gap: None,
    }
}
