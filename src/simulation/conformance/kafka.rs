//! The modelled cluster against a real Kafka broker, in raw requests.

use std::time::Duration;

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::add_partitions_to_txn_request::AddPartitionsToTxnTopic;
use kafka_protocol::messages::create_topics_request::{CreatableTopic, CreatableTopicConfig};
use kafka_protocol::messages::delete_records_request::{DeleteRecordsPartition, DeleteRecordsTopic};
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::incremental_alter_configs_request::{AlterConfigsResource, AlterableConfig};
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::offset_commit_request::{OffsetCommitRequestPartition, OffsetCommitRequestTopic};
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::*;
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, Request, StrBytes};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep};
use uuid::Uuid;

use super::{SEEDS, assert_same, quiet_world, unique, variable};
use crate::batch::{Batch, OwnedRecord};
use crate::simulation::kafka::header::{BatchHeader, CONTROL, TRANSACTIONAL, ZSTD};
use crate::simulation::kafka::{connect, newest_version};

/// How long a real broker may take over what it does in the background.
const BACKGROUND_TIMEOUT: Duration = Duration::from_secs(120);
const HOURS_AGO_MS: i64 = 2 * 3600 * 1000;

trait Stream: AsyncRead + AsyncWrite + Unpin {}
impl<T: AsyncRead + AsyncWrite + Unpin> Stream for T {}

/// A connection to the one broker, a topic of one partition there, and the answers so far.
struct Script {
    stream: Box<dyn Stream>,
    topic: StrBytes,
    topic_id: Uuid,
    /// The timestamps of records count from here.
    time_ms: i64,
    /// The producers' ids, which differ between brokers and so are shown by their place here.
    producers: Vec<i64>,
    answers: Vec<String>,
}

/// Repeats a step until a real broker has done its part.
macro_rules! until {
    ($done:expr) => {{
        let deadline = Instant::now() + BACKGROUND_TIMEOUT;
        while !$done {
            assert!(Instant::now() < deadline, "never true: {}", stringify!($done));
            sleep(Duration::from_millis(20)).await;
        }
    }};
}

impl Script {
    /// One on the real broker and one on the model, with the same topic's name.
    async fn pair() -> [Self; 2] {
        let address = variable("KAFKA_PLAINTEXT");
        assert!(!address.contains(','), "the shared cluster should have one broker");
        let (real, (world, process)) = (TcpStream::connect(address).await.unwrap(), quiet_world());
        let streams: [Box<dyn Stream>; 2] =
            [Box::new(real), Box::new(connect(&world, "source:1", &process.name).unwrap())];
        let (topic, time_ms) =
            (StrBytes::from(unique("topic")), jiff::Timestamp::now().as_millisecond() - HOURS_AGO_MS);
        streams.map(|stream| Self {
            stream,
            topic: topic.clone(),
            topic_id: Uuid::nil(),
            time_ms,
            producers: Vec::new(),
            answers: Vec::new(),
        })
    }

    async fn call<R: Request>(&mut self, request: R) -> R::Response {
        let (version, mut frame) = (newest_version(R::KEY), vec![0; 4]);
        let header = RequestHeader::default().with_request_api_key(R::KEY).with_request_api_version(version);
        header.encode(&mut frame, R::header_version(version)).unwrap();
        request.encode(&mut frame, version).unwrap();
        let size = frame.len() as u32 - 4;
        frame[..4].copy_from_slice(&size.to_be_bytes());
        self.stream.write_all(&frame).await.unwrap();
        let mut answer = vec![0; self.stream.read_u32().await.unwrap() as usize];
        self.stream.read_exact(&mut answer).await.unwrap();
        let mut answer = Bytes::from(answer);
        ResponseHeader::decode(&mut answer, R::Response::header_version(version)).unwrap();
        R::Response::decode(&mut answer, version).unwrap()
    }

    fn name(&self) -> TopicName {
        self.topic.clone().into()
    }

    async fn create(&mut self, config: &[(&'static str, &'static str)], validate_only: bool) {
        let entries = config.iter().map(|&(name, value)| {
            CreatableTopicConfig::default().with_name(name.into()).with_value(Some(value.into()))
        });
        let topic = CreatableTopic::default().with_name(self.name()).with_num_partitions(1).with_replication_factor(1);
        let request = CreateTopicsRequest::default().with_topics(vec![topic.with_configs(entries.collect())]);
        let result =
            self.call(request.with_validate_only(validate_only).with_timeout_ms(30_000)).await.topics.remove(0);
        let settings = result.configs.into_iter().flatten().map(|entry| (entry.name, entry.value, entry.config_source));
        self.answers.push(format!("create {config:?}: error {}, {}", result.error_code, show_settings(settings)));
        if result.error_code == 0 && !validate_only {
            self.topic_id = result.topic_id;
            until!(self.fetch(FetchPartition::default(), 0).await.error_code == 0);
        }
    }

    async fn settings(&mut self) -> String {
        let topic = DescribeConfigsResource::default().with_resource_type(2).with_resource_name(self.topic.clone());
        let request = DescribeConfigsRequest::default().with_resources(vec![topic.with_configuration_keys(None)]);
        let result = self.call(request).await.results.remove(0);
        let settings = result.configs.into_iter().map(|entry| (entry.name, entry.value, entry.config_source));
        format!("settings: error {}, {}", result.error_code, show_settings(settings))
    }

    async fn alter(&mut self, name: &'static str, value: Option<&'static str>, validate_only: bool) {
        let before = self.settings().await;
        let change = AlterableConfig::default().with_name(name.into()).with_value(value.map(Into::into));
        let topic = AlterConfigsResource::default().with_resource_type(2).with_resource_name(self.topic.clone());
        let topic = topic.with_configs(vec![change.with_config_operation(value.is_none().into())]);
        let request = IncrementalAlterConfigsRequest::default().with_resources(vec![topic]);
        let error_code = self.call(request.with_validate_only(validate_only)).await.responses[0].error_code;
        until!(error_code != 0 || validate_only || self.settings().await != before);
        let after = self.settings().await;
        self.answers.push(format!("alter {name} to {value:?}: error {error_code}, {after}"));
    }

    async fn offset(&mut self, timestamp: i64, isolation_level: i8) -> (i16, i64) {
        let asked = ListOffsetsPartition::default().with_timestamp(timestamp);
        let topic = ListOffsetsTopic::default().with_name(self.name()).with_partitions(vec![asked]);
        let request = ListOffsetsRequest::default().with_replica_id((-1).into()).with_topics(vec![topic]);
        let answer =
            self.call(request.with_isolation_level(isolation_level)).await.topics.remove(0).partitions.remove(0);
        (answer.error_code, answer.offset)
    }

    async fn fetch(&mut self, asked: FetchPartition, isolation_level: i8) -> PartitionData {
        let topic = FetchTopic::default().with_topic_id(self.topic_id).with_partitions(vec![asked]);
        let request = FetchRequest::default().with_isolation_level(isolation_level).with_topics(vec![topic]);
        self.call(request).await.responses.remove(0).partitions.remove(0)
    }

    fn show(&self, data: PartitionData) -> String {
        let place = |id: i64| self.producers.iter().position(|known| *known == id);
        let (mut log, mut shown, mut end) = (data.records.unwrap_or_default(), String::new(), 0);
        while let Some(batch) = Batch::split_from(&mut log).unwrap() {
            let (header, unpacked) = (BatchHeader::read(batch.bytes()), batch.unpack().unwrap());
            let BatchHeader { attributes, leader_epoch, sequence, producer_id, .. } = header;
            shown +=
                &format!("\n  {:?} {:?}", batch.offsets(), (attributes, leader_epoch, sequence, place(producer_id)));
            for record in unpacked.records().map(Result::unwrap) {
                let content = (!header.has(CONTROL)).then_some((record.timestamp_ms, record.value));
                shown += &format!(" {:?}", (record.offset, record.key, content));
            }
            end = header.end();
        }
        // A real broker may also list transactions that begin after the batches that it sends.
        let aborted = data.aborted_transactions.into_iter().flatten().filter(|aborted| aborted.first_offset < end);
        let mut aborted: Vec<_> = aborted.map(|aborted| (aborted.first_offset, place(aborted.producer_id.0))).collect();
        aborted.sort_unstable();
        let ends =
            (data.error_code == 0).then_some((data.log_start_offset, data.last_stable_offset, data.high_watermark));
        let diverging = (data.diverging_epoch.epoch, data.diverging_epoch.end_offset);
        format!(
            "error {}, {ends:?}, diverging {diverging:?}, aborted {aborted:?}, {} bytes over{shown}",
            data.error_code,
            log.len()
        )
    }

    async fn produce(
        &mut self,
        header: BatchHeader,
        records: &[OwnedRecord],
        transactional_id: Option<TransactionalId>,
    ) {
        let batch = PartitionProduceData::default().with_records(Some(header.encode(&Vec::from_iter(records))));
        let topic = TopicProduceData::default().with_name(self.name()).with_partition_data(vec![batch]);
        let request = ProduceRequest::default().with_acks(-1).with_timeout_ms(30_000).with_topic_data(vec![topic]);
        let mut response = self.call(request.with_transactional_id(transactional_id)).await;
        let answer = response.responses.remove(0).partition_responses.remove(0);
        let (count, sequence) = (records.len(), header.sequence);
        self.answers
            .push(format!("produce {count} at {sequence}: error {}, offset {}", answer.error_code, answer.base_offset));
    }

    async fn new_producer(&mut self, transactional_id: Option<TransactionalId>) -> i64 {
        if let Some(id) = &transactional_id {
            let lookup = FindCoordinatorRequest::default().with_key(id.0.clone()).with_key_type(1);
            until!(self.call(lookup.clone()).await.error_code == 0);
        }
        let request = InitProducerIdRequest::default().with_transactional_id(transactional_id);
        let mut granted;
        until!({
            granted = self.call(request.clone().with_transaction_timeout_ms(600_000)).await;
            granted.error_code == 0
        });
        self.producers.push(granted.producer_id.0);
        granted.producer_id.0
    }

    async fn add_to_transaction(&mut self, id: &TransactionalId, producer_id: i64) {
        let request = AddPartitionsToTxnRequest::default()
            .with_v3_and_below_transactional_id(id.clone())
            .with_v3_and_below_producer_id(producer_id.into())
            .with_v3_and_below_topics(vec![
                AddPartitionsToTxnTopic::default().with_name(self.name()).with_partitions(vec![0]),
            ]);
        until!({
            let topics = self.call(request.clone()).await.results_by_topic_v3_and_below;
            topics.iter().flat_map(|topic| &topic.results_by_partition).all(|result| result.partition_error_code == 0)
        });
    }

    async fn end_transaction(&mut self, id: &TransactionalId, producer_id: i64, commits: bool) {
        let before = self.offset(-1, 0).await;
        let request = EndTxnRequest::default().with_transactional_id(id.clone()).with_producer_id(producer_id.into());
        assert_eq!(self.call(request.with_committed(commits)).await.error_code, 0);
        until!(self.offset(-1, 0).await != before);
        self.answers.push(format!("end transaction: {commits}"));
    }

    async fn delete_records(&mut self, offset: i64) {
        let asked = DeleteRecordsPartition::default().with_offset(offset);
        let topic = DeleteRecordsTopic::default().with_name(self.name()).with_partitions(vec![asked]);
        let request = DeleteRecordsRequest::default().with_topics(vec![topic]).with_timeout_ms(30_000);
        let answer = self.call(request).await.topics.remove(0).partitions.remove(0);
        self.answers
            .push(format!("delete before {offset}: error {}, start {}", answer.error_code, answer.low_watermark));
    }

    /// The group has the topic's name.
    async fn commit(&mut self, index: i32, offset: i64) {
        let lookup = FindCoordinatorRequest::default().with_key(self.topic.clone());
        until!(self.call(lookup.clone()).await.error_code == 0);
        self.committed().await;
        let asked = OffsetCommitRequestPartition::default().with_partition_index(index).with_committed_offset(offset);
        let topic = OffsetCommitRequestTopic::default().with_name(self.name()).with_partitions(vec![asked]);
        let request = OffsetCommitRequest::default().with_group_id(self.topic.clone().into()).with_topics(vec![topic]);
        let error_code = self.call(request).await.topics[0].partitions[0].error_code;
        let committed = self.committed().await;
        self.answers.push(format!("commit {offset} in {index}: error {error_code}, now {committed:?}"));
        if !committed.is_empty() {
            let request = DescribeGroupsRequest::default().with_groups(vec![self.topic.clone().into()]);
            let group = self.call(request).await.groups.remove(0);
            self.answers.push(format!("the group: {:?}", (group.error_code, group.group_state, group.members)));
        }
    }

    async fn committed(&mut self) -> Vec<(i32, i64)> {
        let request = OffsetFetchRequest::default().with_group_id(self.topic.clone().into()).with_topics(None);
        let mut response;
        until!({
            response = self.call(request.clone()).await;
            response.error_code == 0
        });
        let partitions = response.topics.iter().flat_map(|topic| &topic.partitions);
        partitions.map(|answer| (answer.partition_index, answer.committed_offset)).collect()
    }

    async fn delete_topic(&mut self) {
        let request = DeleteTopicsRequest::default().with_topic_names(vec![self.name()]).with_timeout_ms(30_000);
        assert_eq!(self.call(request).await.responses[0].error_code, 0);
        until!(self.fetch(FetchPartition::default(), 0).await.error_code == ResponseError::UnknownTopicId.code());
        until!(self.committed().await.is_empty());
        let (settings, end) = (self.settings().await, self.offset(-1, 0).await);
        self.answers.push(format!("deleted: {settings}, end {end:?}"));
    }

    fn records(&self, dice: &mut fastrand::Rng) -> Vec<OwnedRecord> {
        let records = (0..dice.i64(1..4)).map(|offset| OwnedRecord {
            offset,
            timestamp_ms: self.time_ms + dice.i64(0..100),
            key: Some(vec![dice.u8(0..8)]),
            value: (dice.u8(0..4) > 0).then(|| vec![dice.u8(..)]),
            headers: Vec::new(),
        });
        records.collect()
    }

    /// Random writes and reads, by a plain, an idempotent and two transactional producers.
    async fn random_steps(&mut self, seed: u64) {
        let mut dice = fastrand::Rng::with_seed(seed);
        self.create(&[("retention.ms", "-1")], false).await;
        let ids = [0, 1].map(|number| TransactionalId(format!("{}-{number}", self.topic.as_str()).into()));
        let (idempotent, mut sent) = (self.new_producer(None).await, Vec::<(BatchHeader, Vec<OwnedRecord>)>::new());
        let mut transactional = Vec::new();
        for id in &ids {
            transactional.push((self.new_producer(Some(id.clone())).await, 0, false));
        }
        for _ in 0..150 {
            let ((_, start), (_, end)) = (self.offset(-2, 0).await, self.offset(-1, 0).await);
            let (records, near, which) =
                (self.records(&mut dice), dice.i64((start - 1).max(0)..end + 3), dice.usize(0..2));
            let (plain, (producer_id, sequence, is_open)) = (BatchHeader::of(&records), &mut transactional[which]);
            match dice.u8(0..20) {
                0 => self.produce(plain, &records, None).await,
                1 => self.produce(BatchHeader { attributes: ZSTD, ..plain }, &records, None).await,
                2..=4 => {
                    let next = sent.last().map_or(7, |(last, records)| last.sequence + records.len() as i32);
                    let header = BatchHeader { producer_id: idempotent, producer_epoch: 0, sequence: next, ..plain };
                    self.produce(header, &records, None).await;
                    self.produce(BatchHeader { sequence: next + 9, ..header }, &records, None).await;
                    sent.push((header, records));
                    let (header, records) = dice.choice(sent.iter().rev().take(7)).unwrap();
                    self.produce(*header, records, None).await;
                }
                5..=7 => {
                    self.add_to_transaction(&ids[which], *producer_id).await;
                    let header =
                        BatchHeader { producer_id: *producer_id, producer_epoch: 0, sequence: *sequence, ..plain };
                    self.produce(
                        BatchHeader { attributes: TRANSACTIONAL, ..header },
                        &records,
                        Some(ids[which].clone()),
                    )
                    .await;
                    (*sequence, *is_open) = (*sequence + records.len() as i32, true);
                }
                8..=10 if std::mem::take(is_open) => self.end_transaction(&ids[which], *producer_id, dice.bool()).await,
                11 => self.delete_records(if dice.bool() { near } else { start + 1 }).await,
                12 => self.commit(dice.i32(0..2), near).await,
                13 => {
                    let (stable_end, time_ms) = (self.offset(-1, 1).await, self.time_ms + dice.i64(0..100));
                    let at_time = self.offset(time_ms, 1).await;
                    self.answers
                        .push(format!("from {start} to {end}, stable {stable_end:?}, {time_ms} at {at_time:?}"));
                }
                _ => {
                    let mut epoch = || dice.choice([-1, -1, -1, 0, 0, 0, 0, 1]).unwrap();
                    let asked =
                        FetchPartition::default().with_current_leader_epoch(epoch()).with_last_fetched_epoch(epoch());
                    let asked =
                        asked.with_fetch_offset(near).with_partition_max_bytes(dice.choice([1, 200, 1 << 20]).unwrap());
                    let data = self.fetch(asked.clone(), dice.i8(0..2)).await;
                    self.answers.push(format!("{asked:?}: {}", self.show(data)));
                }
            }
        }
        for (id, (producer_id, ..)) in ids.iter().zip(transactional).filter(|(_, (.., is_open))| *is_open) {
            self.end_transaction(id, producer_id, false).await;
        }
        self.delete_topic().await;
    }

    async fn refusals(&mut self) {
        self.alter("retention.ms", Some("5"), true).await;
        self.create(&[("segment.bytes", "10")], true).await;
        self.create(&[("no.such.setting", "1")], false).await;
        self.create(&[("retention.ms", "-1")], true).await;
        let limits = [("max.message.bytes", "200"), ("message.timestamp.after.max.ms", "3600000")];
        self.create(&[("cleanup.policy", "compact"), limits[0], limits[1]], false).await;
        self.create(&[], false).await;
        self.alter("segment.bytes", Some("10"), false).await;
        self.alter("delete.retention.ms", Some("5"), true).await;
        self.alter("delete.retention.ms", Some("5"), false).await;
        self.alter("delete.retention.ms", None, false).await;
        let good = OwnedRecord { timestamp_ms: self.time_ms, key: Some(vec![1]), ..OwnedRecord::default() };
        let times = [-1, 5, self.time_ms * 1000].map(|timestamp_ms| OwnedRecord { timestamp_ms, ..good.clone() });
        let keys = [None, Some(vec![0; 200])].map(|key| OwnedRecord { key, ..good.clone() });
        for records in times.into_iter().chain(keys).map(|record| [record]) {
            self.produce(BatchHeader::of(&records), &records, None).await;
        }
        let records = [good];
        let header = BatchHeader::of(&records);
        self.produce(BatchHeader { last_offset_delta: 3, ..header }, &records, None).await;
        self.produce(BatchHeader { producer_id: 7, producer_epoch: 0, ..header }, &records, None).await;
        self.delete_records(1).await;
        self.commit(0, 1).await;
        self.delete_topic().await;
    }

    /// Fills a compacted topic, and closes its segment with a much later record. Gives that record's offset.
    async fn fill_compacted(&mut self) -> i64 {
        let config = [("cleanup.policy", "compact"), ("segment.ms", "60000"), ("min.cleanable.dirty.ratio", "0")];
        self.create(&config, false).await;
        let mut dice = fastrand::Rng::with_seed(0);
        for _ in 0..12 {
            let records = self.records(&mut dice);
            self.produce(BatchHeader::of(&records), &records, None).await;
        }
        let last =
            [OwnedRecord { timestamp_ms: self.time_ms + 3_600_000, key: Some(vec![9]), ..OwnedRecord::default() }];
        self.produce(BatchHeader::of(&last), &last, None).await;
        self.offset(-1, 0).await.1 - 1
    }

    async fn first_segment(&mut self, end: i64) -> String {
        let mut data = self.fetch(FetchPartition::default().with_partition_max_bytes(1 << 20), 1).await;
        let (mut log, mut kept) = (data.records.unwrap_or_default(), Vec::new());
        while let Some(batch) = Batch::split_from(&mut log).unwrap().filter(|batch| batch.offsets().start < end) {
            kept.extend_from_slice(batch.bytes());
        }
        data.records = Some(kept.into());
        self.show(data)
    }
}

/// The settings that the model knows, and whether each is the topic's own.
fn show_settings(settings: impl Iterator<Item = (StrBytes, Option<StrBytes>, i8)>) -> String {
    let known =
        settings.filter(|(name, ..)| crate::simulation::kafka::DEFAULTS.iter().any(|known| known.0 == name.as_str()));
    let mut shown: Vec<_> = known.map(|(name, value, source)| format!("{name:?}={value:?} {}", source == 1)).collect();
    // Kafka 3 sets no limit.
    shown.retain(|setting| !setting.contains("timestamp.after"));
    shown.sort();
    shown.join(", ")
}

#[tokio::test]
async fn the_modelled_broker_answers_random_requests_as_real_kafka_does() {
    for seed in 0..SEEDS {
        let [mut real, mut model] = Script::pair().await;
        tokio::join!(real.random_steps(seed), model.random_steps(seed));
        assert_same(seed, &real.answers, &model.answers);
    }
}

#[tokio::test]
async fn the_modelled_broker_refuses_what_real_kafka_refuses() {
    let [mut real, mut model] = Script::pair().await;
    tokio::join!(real.refusals(), model.refusals());
    assert_same(0, &real.answers, &model.answers);
}

#[tokio::test]
async fn the_modelled_cleaner_leaves_what_the_real_one_does() {
    let [mut real, mut model] = Script::pair().await;
    let (end, _) = tokio::join!(real.fill_compacted(), model.fill_compacted());
    let (dirty, world) = (model.first_segment(end).await, crate::simulation::world::World::current().unwrap());
    world.source().state().topics.values_mut().for_each(|topic| drop(topic.logs[0].compact(end, 86_400_000, 0)));
    until!(real.first_segment(end).await != dirty);
    assert_eq!(real.first_segment(end).await, model.first_segment(end).await);
}
