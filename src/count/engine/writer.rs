//! A queue between a processor and its transactions, so that the next one's work goes on while the last one commits.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use super::{TopicBuffer, WorkDone};
use crate::Result;
use crate::budget::{Budget, Reservation};
use crate::kafka::{Cluster, Outgoing, Positions, ProducerOptions, Transactions};

enum WriteStep {
    Send(Vec<Outgoing>, Reservation),
    Commit(CommitReport, Option<OwnedSemaphorePermit>),
}

/// A transaction that has committed.
#[derive(Debug)]
pub(in crate::count) struct CommitReport {
    pub positions: Positions,
    pub work: WorkDone,
}

/// The processor's end of the queue. Only the [`TransactionRunner`] learns of a failure, so the two must be run as one.
pub(in crate::count) struct TransactionWriter {
    /// What the open transaction has done so far.
    pub work: WorkDone,
    steps: mpsc::UnboundedSender<WriteStep>,
    budget: Budget,
    /// Held by the commit that is under way, so that a slow cluster gets larger transactions, and not a queue of them.
    committing: Arc<Semaphore>,
}

/// The other end.
pub(in crate::count) struct TransactionRunner {
    pub transactions: Transactions,
    steps: mpsc::UnboundedReceiver<WriteStep>,
    /// An entry for each batch that is not yet acknowledged. The last of each step holds its reservation.
    unacknowledged: mpsc::UnboundedSender<Option<Reservation>>,
}

impl TransactionWriter {
    /// Takes a transactional id from its last holder.
    pub async fn open(
        cluster: &Cluster,
        id: &str,
        group: &str,
        budget: Budget,
        shares_connections: bool,
    ) -> Result<(Self, TransactionRunner)> {
        let (unacknowledged, mut oldest) = mpsc::unbounded_channel();
        let mut options = ProducerOptions { shares_connections, ..ProducerOptions::default() };
        options.on_ack = Some(Box::new(move |_| {
            drop(oldest.try_recv());
            Ok(())
        }));
        let transactions = Transactions::start(cluster, id, group, options).await?;
        let (steps, queued) = mpsc::unbounded_channel();
        let writer = Self { work: WorkDone::default(), steps, budget, committing: Semaphore::new(1).into() };
        Ok((writer, TransactionRunner { transactions, steps: queued, unacknowledged }))
    }

    /// Empties the buffers into the open transaction. Sending them together saves a request to its coordinator.
    pub async fn send<const COUNT: usize>(&mut self, buffers: [&mut TopicBuffer; COUNT]) -> Result<()> {
        let mut batches = Vec::new();
        buffers.into_iter().try_for_each(|buffer| buffer.move_to(&mut batches))?;
        if !batches.is_empty() {
            let reservation = self.budget.reserve(batches.iter().map(|outgoing| outgoing.batch.size()).sum()).await;
            self.queue(WriteStep::Send(batches, reservation)).await;
        }
        Ok(())
    }

    /// Commits all that was sent so far with these positions. It waits only for the previous commit.
    pub async fn commit(&mut self, positions: Positions) {
        let turn = Arc::clone(&self.committing).acquire_owned().await.ok();
        let work = std::mem::take(&mut self.work);
        self.queue(WriteStep::Commit(CommitReport { positions, work }, turn)).await;
    }

    async fn queue(&self, step: WriteStep) {
        let _ = self.steps.send(step);
        // A processor with a backlog has no other reason to pause, and the runner shares its thread.
        tokio::task::yield_now().await;
    }
}

impl TransactionRunner {
    /// Runs the writer's steps until it is dropped.
    pub async fn run(&mut self, mut committed: impl FnMut(CommitReport)) -> Result<()> {
        while let Some(step) = self.steps.recv().await {
            match step {
                WriteStep::Send(batches, reservation) => {
                    for held in (1..batches.len()).map(|_| None).chain([Some(reservation)]) {
                        let _ = self.unacknowledged.send(held);
                    }
                    self.transactions.send(batches).await?;
                }
                WriteStep::Commit(report, _turn) => {
                    self.transactions.commit(&report.positions).await?;
                    committed(report);
                }
            }
        }
        Ok(())
    }
}
