//! Membership of a consumer group, which says who should work on a partition. No record is read through it.

use std::collections::BTreeSet;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext, Rebalance};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::{ClientContext, TopicPartitionList};
use tokio::sync::watch;

use super::Settings;
use super::acl::{Needs, Operation, Resource};
use crate::batch::TopicPartition;
use crate::{At, Error, Result};

const CONFIG: [(&str, &str); 8] = [
    // A partition is taken from one member before it is given to another, and the rest stay where they are.
    ("partition.assignment.strategy", "cooperative-sticky"),
    // Survivors take over this long after a death, and a heartbeat or two.
    ("session.timeout.ms", "8000"),
    ("heartbeat.interval.ms", "500"),
    // How soon added partitions are shared out.
    ("topic.metadata.refresh.interval.ms", "3000"),
    ("reconnect.backoff.max.ms", "1000"),
    ("enable.auto.commit", "false"),
    ("enable.auto.offset.store", "false"),
    ("enable.metrics.push", "false"),
];
const POLL: Duration = Duration::from_millis(25);
const POLL_WHILE_LEAVING: Duration = Duration::from_millis(1);
/// A member whose joining or leaving takes longer is left to time out.
const LEAVING_TIMEOUT: Duration = Duration::from_secs(5);

/// The partitions that are this member's.
pub(crate) type OwnedPartitions = BTreeSet<TopicPartition>;

/// One member of a group. Dropping it leaves the group in the background; [`Self::leave`] waits for that.
pub(crate) struct Membership {
    group: String,
    subscriptions: mpsc::Sender<Vec<Arc<str>>>,
    owned: watch::Receiver<Result<OwnedPartitions>>,
    has_joined: bool,
}

impl Membership {
    /// Starts to join `group`, for some of the topics' partitions.
    pub fn join(settings: &Settings, group: &str, topics: &[Arc<str>]) -> Result<Self> {
        let mut config = settings.librdkafka()?;
        for (key, value) in CONFIG {
            config.set(key, value);
        }
        let (listener, owned) = watch::channel(Ok(OwnedPartitions::new()));
        let consumer = config
            .set("group.id", group)
            .set_log_level(RDKafkaLogLevel::Emerg)
            .create_with_context(RebalanceListener(listener))
            .map_err(|cause| Error::failed(format_args!("cannot join the group {group}: {cause}")))?;
        let (subscriptions, wanted) = mpsc::channel();
        std::thread::Builder::new().name("membership".into()).spawn(move || run_member(&consumer, &wanted))?;
        let membership = Self { group: group.to_owned(), subscriptions, owned, has_joined: false };
        membership.subscribe(topics);
        Ok(membership)
    }

    /// Replaces the topics. Partitions of those that remain are kept.
    pub fn subscribe(&self, topics: &[Arc<str>]) {
        // If the thread has gone, `next_share` says why.
        let _ = self.subscriptions.send(topics.to_vec());
    }

    /// Waits for a rebalance, and gives all our partitions after it, which may be empty or unchanged. Cancel-safe.
    pub async fn next_share(&mut self) -> Result<OwnedPartitions> {
        let open = self.owned.changed().await.is_ok();
        self.has_joined = true;
        let owned = self.owned.borrow_and_update().clone();
        owned
            .and_then(|owned| if open { Ok(owned) } else { Err(Error::failed("the membership ended")) })
            .at(Resource::Group(&self.group))
            .needs(Operation::Read, Resource::Group(&self.group))
    }

    /// Leaves the group, so that the others take over at once.
    pub async fn leave(self) {
        let Self { subscriptions, mut owned, has_joined, .. } = self;
        if !has_joined {
            // Leaving in the middle of joining can fail, and leave a member behind until its session ends.
            let _ = tokio::time::timeout(LEAVING_TIMEOUT, owned.changed()).await;
        }
        drop(subscriptions);
        let gone = async { while owned.changed().await.is_ok() {} };
        let _ = tokio::time::timeout(LEAVING_TIMEOUT, gone).await;
    }
}

/// Serves librdkafka's events until the [`Membership`] goes or the group refuses us, and then leaves.
fn run_member(consumer: &BaseConsumer<RebalanceListener>, wanted: &mpsc::Receiver<Vec<Arc<str>>>) {
    if let Err(error) = serve(consumer, wanted) {
        consumer.context().0.send_modify(|owned| *owned = Err(error));
    }
    if consumer.close_queue().is_ok() {
        while !consumer.closed() {
            consumer.poll(POLL_WHILE_LEAVING);
        }
    }
}

fn serve(consumer: &BaseConsumer<RebalanceListener>, wanted: &mpsc::Receiver<Vec<Arc<str>>>) -> Result<()> {
    loop {
        match wanted.try_recv() {
            Ok(topics) if topics.is_empty() => consumer.unsubscribe(),
            Ok(topics) => {
                consumer.subscribe(&topics.iter().map(|topic| &**topic).collect::<Vec<_>>()).map_err(Error::failed)?;
            }
            Err(mpsc::TryRecvError::Empty) => {}
            Err(mpsc::TryRecvError::Disconnected) => return Ok(()),
        }
        if let Some(Err(error)) = consumer.poll(POLL) {
            lasting_error(&error).map_or(Ok(()), Err)?;
        }
    }
}

/// The error, if librdkafka's own retries cannot cure it.
fn lasting_error(error: &KafkaError) -> Option<Error> {
    use RDKafkaErrorCode::*;
    match error {
        KafkaError::MessageConsumption(InconsistentGroupProtocol) => {
            Some(Error::failed("another kind of program is running in it").hint("stop that, or use another name"))
        }
        // A topic that may not be read is left to the fetcher, which knows its name.
        KafkaError::MessageConsumption(GroupAuthorizationFailed) => {
            Some(kafka_protocol::ResponseError::GroupAuthorizationFailed.into())
        }
        KafkaError::MessageConsumptionFatal(code)
        | KafkaError::MessageConsumption(code @ (InvalidGroupId | InvalidSessionTimeout | GroupMaxSizeReached)) => {
            Some(Error::failed(code))
        }
        _ => None,
    }
}

/// Passes librdkafka's rebalances on.
struct RebalanceListener(watch::Sender<Result<OwnedPartitions>>);

impl ClientContext for RebalanceListener {
    fn error(&self, error: KafkaError, reason: &str) {
        // Our own connections report an outage. Only librdkafka knows when it alone is turned away.
        if matches!(error.rdkafka_error_code(), Some(RDKafkaErrorCode::Authentication | RDKafkaErrorCode::SSL)) {
            tracing::warn!("joining the group: {reason}; still trying");
        }
    }
}

impl ConsumerContext for RebalanceListener {
    fn post_rebalance(&self, consumer: &BaseConsumer<Self>, rebalance: &Rebalance<'_>) {
        if let Rebalance::Assign(added) = rebalance {
            // Should this fail, records are fetched and thrown away, which is only wasteful.
            let _ = consumer.pause(added);
        }
        self.0.send_modify(|owned| match (owned, rebalance) {
            (Ok(owned), Rebalance::Assign(added)) => owned.extend(partitions(added)),
            (Ok(owned), Rebalance::Revoke(taken)) => *owned = &*owned - &partitions(taken),
            (Ok(owned), Rebalance::Error(_)) => owned.clear(),
            (Err(_), _) => {}
        });
    }
}

fn partitions(list: &TopicPartitionList) -> OwnedPartitions {
    list.elements().iter().map(|element| TopicPartition::new(element.topic(), element.partition())).collect()
}
