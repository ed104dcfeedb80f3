//! Exactly-once processing of partitions, with state kept in a changelog. It knows nothing of words.
//!
//! A [`StreamTask`] takes one partition through a [`Processor`]: it fences its predecessor, restores, processes and commits,
//! and starts again from the last commit whenever it cannot tell whether a write succeeded.

mod buffer;
mod source;
mod task;
mod writer;

pub(super) use self::buffer::{OutputTopic, TopicBuffer};
pub(super) use self::source::{SharedSource, source_of};
pub(super) use self::task::{StreamTask, TaskContext};
pub(super) use self::writer::{CommitReport, TransactionWriter};
use crate::Result;
use crate::batch::{Loss, LossCause, Record};
use crate::kafka::Committed;

/// How much may wait between a source and its tasks, and between tasks and the brokers.
pub(super) const QUEUE_BYTES: u32 = 12 << 20;

/// What one task does with its records. A new one is made for each start, so it never has to undo anything.
pub(super) trait Processor: Send {
    /// Takes the next committed record of its changelog.
    fn restore(&mut self, _record: &Record<'_>) -> Result<()> {
        Ok(())
    }

    /// Continues from this position, or refuses if it does not match the state that was restored.
    fn resume(&mut self, position: Option<&Committed>) -> Result<()>;

    /// Takes the next record of its input.
    fn process(
        &mut self,
        record: &Record<'_>,
        writer: &mut TransactionWriter,
    ) -> impl Future<Output = Result<()>> + Send;

    /// Is told that some of its input is gone, and fails if it needs that.
    fn on_loss(&mut self, loss: &Loss) -> Result<()>;

    /// Writes all that it has held back, and gives the position to commit for this offset.
    fn flush(&mut self, offset: i64, writer: &mut TransactionWriter) -> impl Future<Output = Result<Committed>> + Send;
}

/// What one transaction did.
#[derive(Debug, Default)]
pub(super) struct WorkDone {
    /// Records read.
    pub records: u64,
    /// The size of their batches.
    pub bytes: usize,
    /// What the processor made of them, in a unit of its own.
    pub items: u64,
    /// Records that had no value.
    pub null_values: u64,
    /// Records or items that the processor had to leave out.
    pub skipped: u64,
    pub losses: Vec<Loss>,
}

impl WorkDone {
    /// Counts as lost something in a record that the processor must leave out.
    pub fn skip(&mut self, record: &Record<'_>, what: String) {
        let loss = Loss::new(record.offset..record.offset + 1, LossCause::Unrepresentable);
        self.losses.push(Loss { detail: Some(what), ..loss });
        self.skipped += 1;
    }
}
