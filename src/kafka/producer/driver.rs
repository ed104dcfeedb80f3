//! The producer's task: fills requests from the partitions' queues, and takes their answers back.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{ProduceRequest, ProduceResponse};
use tokio::sync::{OwnedSemaphorePermit, mpsc};
use tokio::time::Instant;

use super::queue::{Queue, Ticket};
use super::{Ack, Consignment, Identity, Outgoing, ProducerOptions};
use crate::batch::{Batch, TopicPartition, now_ms};
use crate::kafka::Cluster;
use crate::kafka::api::{api, by_topic, check_explained, text};
use crate::kafka::router::Router;
use crate::retry::Retry;
use crate::{At, Error, Result};

// zstd needs 7. From 12 on, a broker takes a transactional producer to follow other rules.
api!(ProduceRequest, 7..=11);

/// A broker handles one request at a time on each connection, so several keep its threads busy.
const LANES: usize = 4;
const REQUESTS_IN_FLIGHT: usize = 5;
const REQUEST_BYTES: usize = 1 << 20;

#[derive(Default)]
struct Traffic {
    /// Partitions that may have a batch to send.
    ready: VecDeque<TopicPartition>,
    in_flight: usize,
}

#[derive(Default)]
struct Partition {
    queue: Queue,
    /// None while it is stranded.
    lane: Option<usize>,
    listed: bool,
    retry: Retry,
}

struct Exchange {
    lane: usize,
    sent: Vec<(TopicPartition, i32)>,
    response: Result<ProduceResponse>,
}

pub(super) struct Driver {
    cluster: Cluster,
    identity: Identity,
    options: ProducerOptions,
    router: Router<Traffic>,
    partitions: HashMap<TopicPartition, Partition>,
    exchanges: FuturesUnordered<BoxFuture<'static, Exchange>>,
    /// Tickets being reported. They stay here if that fails, so that no flush can end before the failure is known.
    settled: Vec<Ticket>,
}

impl Driver {
    pub fn new(cluster: Cluster, identity: Identity, options: ProducerOptions) -> Self {
        let router = if options.shares_connections {
            Router::sharing(cluster.clone())
        } else {
            Router::new(cluster.clone(), LANES)
        };
        Self {
            cluster,
            identity,
            options,
            router,
            partitions: HashMap::new(),
            exchanges: FuturesUnordered::new(),
            settled: Vec::new(),
        }
    }

    pub async fn run(&mut self, mut inbox: mpsc::UnboundedReceiver<Consignment>) -> Result<()> {
        let mut arrived = Vec::new();
        loop {
            tokio::select! {
                biased;
                waited = self.router.ready_to_retry() => waited?.iter().try_for_each(|partition| self.place(partition))?,
                Some(exchange) = self.exchanges.next() => self.conclude(exchange)?,
                count = inbox.recv_many(&mut arrived, usize::MAX) => {
                    if count == 0 {
                        return Ok(());
                    }
                    for (batches, share) in arrived.drain(..) {
                        let share = Arc::new(share);
                        batches.into_iter().try_for_each(|outgoing| self.accept(outgoing, &share))?;
                    }
                }
            }
            for lane in 0..self.router.links.len() {
                while self.router.links[lane].state.in_flight < REQUESTS_IN_FLIGHT && self.send_request(lane)? {}
            }
        }
    }

    fn accept(&mut self, outgoing: Outgoing, share: &Arc<OwnedSemaphorePermit>) -> Result<()> {
        let Outgoing { partition, batch, max_batch_bytes, due } = outgoing;
        let ticket =
            Ticket { records: batch.record_count(), bytes: batch.size(), due, _permit: Some(Arc::clone(share)) };
        let known = self.partitions.len();
        let state = self.partitions.entry(partition.clone()).or_default();
        state.queue.max_batch_bytes = max_batch_bytes;
        state.queue.push(batch, ticket);
        state.list(&partition, &mut self.router);
        if self.partitions.len() > known { self.place(&partition) } else { Ok(()) }
    }

    fn place(&mut self, partition: &TopicPartition) -> Result<()> {
        if let Some(state) = self.partitions.get_mut(partition) {
            match self.router.route(partition) {
                Ok(lane) => state.lane = Some(lane),
                Err(error) => self.router.back_off(partition, error, &mut state.retry)?,
            }
            state.list(partition, &mut self.router);
        }
        Ok(())
    }

    /// Sends one request on the lane, if any partition has a batch for it.
    fn send_request(&mut self, lane: usize) -> Result<bool> {
        let mut batches = self.gather(lane)?;
        if batches.is_empty() {
            return Ok(false);
        }
        batches.sort_by(|a, b| a.0.cmp(&b.0));
        let entries = batches.iter().map(|(partition, _, batch)| {
            (
                partition,
                PartitionProduceData::default().with_index(partition.index).with_records(Some(batch.bytes().clone())),
            )
        });
        let topics = by_topic(entries)
            .map(|(name, entries)| TopicProduceData::default().with_name(name).with_partition_data(entries));
        let settings = self.cluster.settings();
        let request = ProduceRequest::default()
            .with_transactional_id(self.identity.transactional_id.as_deref().map(|id| text(id).into()))
            .with_acks(if settings.acks_from_all { -1 } else { 1 })
            .with_timeout_ms(settings.request_timeout_ms())
            .with_topic_data(topics.collect());

        let mut sent = Vec::with_capacity(batches.len());
        for (partition, sequence, _) in batches {
            if let Some(state) = self.partitions.get_mut(&partition) {
                state.list(&partition, &mut self.router);
            }
            sent.push((partition, sequence));
        }
        self.router.links[lane].state.in_flight += 1;
        let response = self.router.links[lane].link.send(request);
        self.exchanges.push(response.map(move |response| Exchange { lane, sent, response }).boxed());
        Ok(true)
    }

    /// One batch each from the lane's partitions in turn: a broker drops the first of two for one partition.
    fn gather(&mut self, lane: usize) -> Result<Vec<(TopicPartition, i32, Batch)>> {
        let (now, timestamp_ms) = (Instant::now().into_std(), self.options.stamp_on_send.then(now_ms));
        let limit = self.cluster.settings().max_request_bytes.map_or(REQUEST_BYTES, |limit| limit.min(REQUEST_BYTES));
        let ready = &mut self.router.links[lane].state.ready;
        let (mut batches, mut bytes) = (Vec::new(), 0);
        while let Some(partition) = ready.pop_front() {
            let Some(state) = self.partitions.get_mut(&partition) else { continue };
            let size = state.queue.ready_bytes(now);
            if !batches.is_empty() && size.is_some_and(|size| bytes + size > limit) {
                ready.push_front(partition);
                break;
            }
            state.listed = false;
            if size.is_some()
                && let Some((sequence, batch)) = state.queue.take(&self.identity, timestamp_ms).at(&partition)?
            {
                bytes += batch.size();
                batches.push((partition, sequence, batch));
            }
        }
        Ok(batches)
    }

    fn conclude(&mut self, Exchange { lane, sent, response }: Exchange) -> Result<()> {
        self.router.links[lane].state.in_flight -= 1;
        let now = Instant::now().into_std();
        let mut answers = response.as_ref().map(answers_by_partition).unwrap_or_default();
        for &(ref partition, sequence) in &sent {
            let Some(state) = self.partitions.get_mut(partition) else { continue };
            let unanswered =
                || response.as_ref().err().cloned().unwrap_or_else(|| ResponseError::NetworkException.into());
            let answer = answers.remove(&(&*partition.topic, partition.index)).unwrap_or_else(|| Err(unanswered()));
            state.queue.answer(sequence, answer, now).map_err(explain).at(partition)?;
            while let Some((mut offset, tickets)) = state.queue.pop_stored() {
                state.retry = Retry::default();
                self.settled = tickets;
                for &Ticket { records, bytes, due, .. } in &self.settled {
                    if let Some(on_ack) = &mut self.options.on_ack {
                        on_ack(Ack { partition, offset, records, bytes, due })?;
                    }
                    offset = offset.map(|offset| offset + i64::from(records));
                }
                self.settled.clear();
            }
            if let Some(error) = state.queue.take_setback() {
                self.router.links[lane].state.ready.retain(|listed| listed != partition);
                (state.lane, state.listed) = (None, false);
                self.router.back_off(partition, error, &mut state.retry)?;
            }
            state.list(partition, &mut self.router);
        }
        Ok(())
    }
}

impl Partition {
    /// Puts it in its lane's line, unless it is there already.
    fn list(&mut self, partition: &TopicPartition, router: &mut Router<Traffic>) {
        if let Some(lane) = self.lane.filter(|_| !self.listed) {
            self.listed = true;
            router.links[lane].state.ready.push_back(partition.clone());
        }
    }
}

fn answers_by_partition(response: &ProduceResponse) -> HashMap<(&str, i32), Result<i64>> {
    let answers = response.responses.iter().flat_map(|topic| {
        topic.partition_responses.iter().map(|answer| {
            let about_a_record =
                answer.record_errors.first().and_then(|error| error.batch_index_error_message.as_ref());
            let outcome = check_explained(answer.error_code, about_a_record.or(answer.error_message.as_ref()));
            ((topic.name.as_str(), answer.index), outcome.map(|()| answer.base_offset))
        })
    });
    answers.collect()
}

fn explain(error: Error) -> Error {
    if error.is(ResponseError::MessageTooLarge) || error.is(ResponseError::RecordListTooLarge) {
        error.hint("a record is too large for the topic: raise its max.message.bytes")
    } else if error.is(ResponseError::TopicAuthorizationFailed) {
        error.hint("this login may not write to the topic")
    } else {
        error
    }
}
