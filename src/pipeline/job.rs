//! What every long piece of work shares with whoever started it.
//!
//! A job reports losses and failures here. Notes and warnings are `tracing` events of the level `WARN`.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio_util::sync::CancellationToken;

use super::Counters;
use crate::batch::{Chunk, Loss, TopicPartition};
use crate::{Error, ErrorKind, Result};

/// The handle by which work is watched and stopped. Clones share both.
#[derive(Clone, Debug, Default)]
pub struct Job {
    /// Cancel it to make the work finish cleanly.
    pub stop: CancellationToken,
    /// How far the work has come.
    pub counters: Arc<Counters>,
    problems: Arc<Mutex<Problems>>,
}

#[derive(Debug, Default)]
struct Problems {
    losses: Vec<(TopicPartition, Loss)>,
    /// A job that reads the same offsets twice names their loss once.
    known_losses: BTreeSet<(TopicPartition, String)>,
    failures: Vec<Error>,
}

/// Why work ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Ending {
    /// It did all that it was asked to. That includes open-ended work that was told to stop.
    #[default]
    Complete,
    /// It had an end, and was stopped before it.
    Interrupted,
}

/// What every job reports.
#[derive(Clone, Debug, Default)]
pub struct Outcome {
    /// Why it ended.
    pub ending: Ending,
    /// How many records it moved.
    pub records: u64,
    /// The size of their batches.
    pub bytes: u64,
    /// How long it took.
    pub elapsed: Duration,
    /// Records that it should have moved, and could not.
    pub losses: Vec<(TopicPartition, Loss)>,
    /// Why some topics or partitions could not be done, while the others were.
    pub failures: Vec<Error>,
}

impl Job {
    /// Runs a step that leaves nothing to tidy up if a stop cuts it off.
    pub async fn unless_stopped<T>(&self, step: impl Future<Output = Result<T>>) -> Result<T> {
        let interrupted = || Err(Error::new(ErrorKind::Interrupted, "interrupted"));
        self.stop.run_until_cancelled(step).await.unwrap_or_else(interrupted)
    }

    /// Reports records that should have been moved and cannot be.
    pub(crate) fn report_loss(&self, partition: &TopicPartition, loss: Loss) {
        let mut problems = self.problems();
        if problems.known_losses.insert((partition.clone(), loss.to_string())) {
            problems.losses.push((partition.clone(), loss));
        }
    }

    /// Reports that a part of the work failed. The rest goes on.
    pub(crate) fn report_failure(&self, error: Error) {
        self.problems().failures.push(error);
    }

    /// Reports what a chunk says is missing.
    pub(super) fn report_problems(&self, chunk: &Chunk) {
        chunk.loss.iter().for_each(|loss| self.report_loss(&chunk.partition, loss.clone()));
        chunk.failure.iter().for_each(|failure| self.report_failure(failure.clone()));
    }

    /// The losses so far, in order of discovery, without the first `skip`.
    pub fn losses(&self, skip: usize) -> Vec<(TopicPartition, Loss)> {
        self.problems().losses.iter().skip(skip).cloned().collect()
    }

    /// The parts that have failed so far, in order, without the first `skip`.
    pub fn failures(&self, skip: usize) -> Vec<Error> {
        self.problems().failures.iter().skip(skip).cloned().collect()
    }

    fn problems(&self) -> MutexGuard<'_, Problems> {
        self.problems.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The outcome so far, for work that would have an end of its own (`bounded`) or not.
    pub fn outcome(&self, bounded: bool) -> Outcome {
        Outcome {
            losses: self.losses(0),
            failures: self.failures(0),
            ending: if bounded && self.stop.is_cancelled() { Ending::Interrupted } else { Ending::Complete },
            records: self.counters.records(),
            bytes: self.counters.bytes(),
            elapsed: self.counters.elapsed(),
        }
    }

    /// Waits until the work is told to stop, or for `duration` from now.
    pub(crate) fn stopped_or_after(&self, duration: Option<Duration>) -> impl Future<Output = ()> + Send + use<> {
        let (stop, timer) = (self.stop.clone(), tokio::time::sleep(duration.unwrap_or(Duration::MAX)));
        async move {
            stop.run_until_cancelled(timer).await;
        }
    }
}
