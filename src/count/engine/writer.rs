//! A queue between a stage and its transactions, so that the next one's work goes on while the last one commits.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use super::{Budget, Work};
use crate::Result;
use crate::kafka::{Cluster, Outgoing, Positions, ProducerOptions, Transactions};

type Permit = Option<OwnedSemaphorePermit>;

enum Step {
    Send(Vec<Outgoing>, Permit),
    Commit(Receipt, Permit),
}

/// Word that a transaction has committed.
#[derive(Debug)]
pub(in crate::count) struct Receipt {
    pub positions: Positions,
    pub work: Work,
}

/// The stage's end of the queue. Only the [`Courier`] learns of a failure, so the two must be run as one.
pub(in crate::count) struct Writer {
    /// What the open transaction has done so far.
    pub work: Work,
    steps: mpsc::UnboundedSender<Step>,
    budget: Budget,
    /// Held by the commit that is under way, so that a slow cluster gets larger transactions, and not a queue of them.
    committing: Arc<Semaphore>,
}

/// The other end.
pub(in crate::count) struct Courier {
    pub transactions: Transactions,
    steps: mpsc::UnboundedReceiver<Step>,
    /// An entry for each batch that is not yet acknowledged. The last of a shipment holds its share of the budget.
    unacknowledged: mpsc::UnboundedSender<Permit>,
}

impl Writer {
    /// Takes a transactional id from its last holder.
    pub async fn open(
        cluster: &Cluster,
        id: &str,
        group: &str,
        budget: Budget,
        shares_connections: bool,
    ) -> Result<(Self, Courier)> {
        let (unacknowledged, mut oldest) = mpsc::unbounded_channel();
        let mut options = ProducerOptions { shares_connections, ..ProducerOptions::default() };
        options.on_ack = Some(Box::new(move |_| {
            drop(oldest.try_recv());
            Ok(())
        }));
        let transactions = Transactions::start(cluster, id, group, options).await?;
        let (steps, queued) = mpsc::unbounded_channel();
        let writer = Self { work: Work::default(), steps, budget, committing: Semaphore::new(1).into() };
        Ok((writer, Courier { transactions, steps: queued, unacknowledged }))
    }

    pub(super) async fn send(&mut self, batches: Vec<Outgoing>) {
        if !batches.is_empty() {
            let share = self.budget.spend(batches.iter().map(|outgoing| outgoing.batch.size()).sum()).await;
            self.queue(Step::Send(batches, share)).await;
        }
    }

    /// Has all that was sent so far committed with these positions, and waits only for the commit before.
    pub async fn commit(&mut self, positions: Positions) {
        let turn = Arc::clone(&self.committing).acquire_owned().await.ok();
        let work = std::mem::take(&mut self.work);
        self.queue(Step::Commit(Receipt { positions, work }, turn)).await;
    }

    async fn queue(&self, step: Step) {
        let _ = self.steps.send(step);
        // A stage with a backlog has no other reason to pause, and the courier shares its thread.
        tokio::task::yield_now().await;
    }
}

impl Courier {
    /// Carries out the writer's steps until it is dropped.
    pub async fn deliver(&mut self, mut committed: impl FnMut(Receipt)) -> Result<()> {
        while let Some(step) = self.steps.recv().await {
            match step {
                Step::Send(batches, share) => {
                    for permit in (1..batches.len()).map(|_| None).chain([share]) {
                        let _ = self.unacknowledged.send(permit);
                    }
                    self.transactions.send(batches).await?;
                }
                Step::Commit(receipt, _turn) => {
                    self.transactions.commit(&receipt.positions).await?;
                    committed(receipt);
                }
            }
        }
        Ok(())
    }
}
