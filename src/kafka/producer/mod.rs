//! Writes whole batches exactly once and in order, to many partitions on many brokers.

mod driver;
mod queue;

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use kafka_protocol::messages::InitProducerIdRequest;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio_util::sync::CancellationToken;

use self::driver::Driver;
use super::Cluster;
use super::api::{api, check};
use crate::batch::{Batch, TopicPartition};
use crate::{At, Error, Result};

api!(InitProducerIdRequest, 0..=4);

/// What may be waiting or unacknowledged at once. One larger consignment is let through alone.
const BUDGET_BYTES: u32 = 32 << 20;
/// What a batch costs in bookkeeping, so that tiny ones cannot outgrow the budget.
const BOOKKEEPING_BYTES: usize = 256;

/// Who the brokers take a producer for.
#[derive(Clone, Debug)]
pub(crate) struct Identity {
    pub producer_id: i64,
    pub epoch: i16,
    /// With one, every batch belongs to a transaction that the caller opens and ends.
    pub transactional_id: Option<String>,
}

/// A batch on its way. It must have no gaps in its offsets: see `batch::fit`.
#[derive(Debug)]
pub(crate) struct Outgoing {
    pub partition: TopicPartition,
    pub batch: Batch,
    /// How large merging may make it.
    pub max_batch_bytes: usize,
    /// When it should arrive. This is only handed back, with its acknowledgement.
    pub due: Option<Instant>,
}

/// Word that an [`Outgoing`] is stored. A partition's acknowledgements come in order.
#[derive(Debug)]
pub(crate) struct Ack<'a> {
    pub partition: &'a TopicPartition,
    /// Its first record's offset, unless the broker only said that it had the batch already.
    pub offset: Option<i64>,
    pub records: u32,
    pub bytes: usize,
    pub due: Option<Instant>,
}

/// Batches that were handed in together, and their share of the budget.
type Consignment = (Vec<Outgoing>, OwnedSemaphorePermit);

/// Hears of every acknowledgement. An error stops the producer.
pub(crate) type OnAck = Box<dyn FnMut(Ack<'_>) -> Result<()> + Send>;

#[derive(Default)]
pub(crate) struct ProducerOptions {
    /// Without one, the producer gets an idempotent identity of its own.
    pub identity: Option<Identity>,
    /// Moves each batch's times to the moment that it first goes out.
    pub stamp_on_send: bool,
    /// For one of many producers, which together would otherwise open too many connections.
    pub shares_connections: bool,
    pub on_ack: Option<OnAck>,
}

/// Dropping it abandons what is not yet acknowledged.
#[derive(Debug)]
pub(crate) struct Producer {
    inbox: mpsc::UnboundedSender<Consignment>,
    shared: Arc<Shared>,
}

#[derive(Debug)]
struct Shared {
    budget: Arc<Semaphore>,
    failure: OnceLock<Error>,
    failed: CancellationToken,
}

impl Producer {
    /// Starts a producer for topics that the cluster has described.
    pub async fn start(cluster: &Cluster, mut options: ProducerOptions) -> Result<Self> {
        let identity = match options.identity.take() {
            Some(identity) => identity,
            None => cluster.retrying(|| new_identity(cluster)).await.at("asking for a producer id")?,
        };
        let budget = Arc::new(Semaphore::new(BUDGET_BYTES as usize));
        let shared = Arc::new(Shared { budget, failure: OnceLock::new(), failed: CancellationToken::new() });
        let (inbox, outgoing) = mpsc::unbounded_channel();
        let (mut driver, watchers) = (Driver::new(cluster.clone(), identity, options), Arc::clone(&shared));
        tokio::spawn(async move {
            // The driver must outlive this, or its permits would come back as if their batches were stored.
            if let Err(error) = driver.run(outgoing).await {
                let _ = watchers.failure.set(error);
            }
            watchers.budget.close();
            watchers.failed.cancel();
        });
        Ok(Self { inbox, shared })
    }

    /// Queues batches, waiting while the budget is spent. Taking many at once saves a wake-up for each.
    pub async fn send(&self, batches: Vec<Outgoing>) -> Result<()> {
        let cost: usize = batches.iter().map(|outgoing| outgoing.batch.size() + BOOKKEEPING_BYTES).sum();
        let share = Arc::clone(&self.shared.budget).acquire_many_owned(cost.min(BUDGET_BYTES as usize) as u32);
        let share = share.await.map_err(|_| self.failure())?;
        self.inbox.send((batches, share)).map_err(|_| self.failure())
    }

    /// Waits until all that was queued is acknowledged.
    pub async fn flush(&self) -> Result<()> {
        let everything = self.shared.budget.acquire_many(BUDGET_BYTES).await;
        match everything {
            Ok(_) if self.shared.failure.get().is_none() => Ok(()),
            _ => Err(self.failure()),
        }
    }

    /// Waits for the producer to fail, which it may never do.
    pub async fn failed(&self) -> Error {
        self.shared.failed.cancelled().await;
        self.failure()
    }

    fn failure(&self) -> Error {
        self.shared.failure.get().cloned().unwrap_or_else(|| Error::failed("the producer has stopped"))
    }
}

async fn new_identity(cluster: &Cluster) -> Result<Identity> {
    let request = InitProducerIdRequest::default().with_transactional_id(None).with_transaction_timeout_ms(i32::MAX);
    let granted = cluster.ask_any(request).await?;
    check(granted.error_code)?;
    Ok(Identity { producer_id: granted.producer_id.0, epoch: granted.producer_epoch, transactional_id: None })
}
