//! Exactly-once processing of partitions, with state kept in a changelog. It knows nothing of words.
//!
//! A [`Task`] takes one partition through a [`Stage`]: it fences its predecessor, restores, processes and commits,
//! and on any doubt starts again from what was committed.

mod feed;
mod outbox;
mod task;
mod writer;

use std::fmt::Display;
use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub(super) use self::feed::Feed;
pub(super) use self::outbox::{Outbox, Outlet};
pub(super) use self::task::{Task, Workshop};
pub(super) use self::writer::{Receipt, Writer};
use crate::Result;
use crate::batch::{Loss, Record, TopicPartition};
use crate::kafka::Committed;

/// What one task does with its records. A new one is made for each start, so it never has to undo anything.
pub(super) trait Stage: Send {
    /// Takes the next committed record of its changelog.
    fn restore(&mut self, _record: &Record<'_>) -> Result<()> {
        Ok(())
    }

    /// Refuses to go on from this position with the state that was restored, if the two do not belong together.
    fn check(&self, position: Option<&Committed>) -> Result<()>;

    /// Takes the next record of its input.
    fn process(&mut self, record: &Record<'_>, writer: &mut Writer) -> impl Future<Output = Result<()>> + Send;

    /// Hears that some of its input can no longer be had, and fails if it cannot do without.
    fn miss(&mut self, loss: &Loss) -> Result<()>;

    /// Writes all that it has held back, and gives the metadata to commit with the position.
    fn flush(&mut self, writer: &mut Writer) -> impl Future<Output = Result<String>> + Send;
}

/// What one transaction did.
#[derive(Debug, Default)]
pub(super) struct Work {
    /// Records read.
    pub records: u64,
    /// The size of their batches.
    pub bytes: usize,
    /// What the stage made of them, in a unit of its own.
    pub items: u64,
    /// Records that held nothing to work on.
    pub blanks: u64,
    /// Records or items that the stage had to leave out.
    pub passed_over: u64,
    pub losses: Vec<Loss>,
}

impl Work {
    /// Names and counts something in a record that the stage must leave out.
    pub fn pass_over(&mut self, input: &TopicPartition, record: &Record<'_>, what: impl Display) {
        tracing::warn!("{input} offset {}: passed over {what}", record.offset);
        self.passed_over += 1;
    }
}

/// A limit on the bytes that are on their way between two parts. One larger load is let through alone.
#[derive(Clone, Debug)]
pub(super) struct Budget(Arc<Semaphore>);

impl Budget {
    const BYTES: usize = 12 << 20;

    async fn spend(&self, bytes: usize) -> Option<OwnedSemaphorePermit> {
        self.0.clone().acquire_many_owned(bytes.min(Self::BYTES) as u32).await.ok()
    }
}

impl Default for Budget {
    fn default() -> Self {
        Self(Semaphore::new(Self::BYTES).into())
    }
}
