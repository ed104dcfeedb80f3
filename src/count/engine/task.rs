//! The stateful loop of one partition: fence, restore, process, commit, and start again if a write is in doubt.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::{CommitReport, Processor, SharedSource, TransactionWriter};
use crate::batch::{Chunk, LossCause, TopicPartition};
use crate::budget::Budget;
use crate::kafka::{Cluster, OffsetSpec, is_in_doubt};
use crate::{At, Error, ErrorKind, Result};

const COMMIT_EVERY: Duration = Duration::from_millis(100);
/// After a pause, a commit waits only this long for more work.
const LINGER: Duration = Duration::from_millis(5);
/// At random, so that two holders of one id do not fence each other in step for ever.
const RESTART_WAIT_MS: std::ops::Range<u64> = 50..400;

/// What the tasks of one stage share.
#[derive(Clone, Debug)]
pub(in crate::count) struct TaskContext {
    pub cluster: Cluster,
    /// The consumer group that keeps their positions.
    pub group: Arc<str>,
    pub source: SharedSource,
    pub budget: Budget,
    /// Whether there are too many of them for each to have connections of its own.
    pub shares_connections: bool,
    pub reports: mpsc::UnboundedSender<CommitReport>,
}

/// One partition of one stage.
#[derive(Debug)]
pub(in crate::count) struct StreamTask {
    pub context: TaskContext,
    pub transactional_id: String,
    pub input: TopicPartition,
    pub changelog: Option<TopicPartition>,
    /// Without an end, the input is followed.
    pub until: Option<i64>,
    /// Makes it commit what it has done, and end.
    pub stop: CancellationToken,
}

/// How far a task has read, and when that must be committed.
struct TaskProgress {
    position: i64,
    due: Option<Instant>,
    committed_at: Option<Instant>,
}

impl StreamTask {
    /// Runs until it is stopped, or its input's end is committed.
    pub async fn run<S: Processor>(self, new_processor: impl Fn() -> S) -> Result<()> {
        loop {
            match self.attempt(new_processor()).await {
                Err(error) if is_in_doubt(&error) && self.stop.is_cancelled() => return Ok(()),
                Err(error) if is_in_doubt(&error) => {
                    tracing::info!("{}: {error}; starting again from the last commit", self.input);
                    tokio::time::sleep(Duration::from_millis(fastrand::u64(RESTART_WAIT_MS))).await;
                }
                outcome => return outcome,
            }
        }
    }

    async fn attempt(&self, mut processor: impl Processor) -> Result<()> {
        let TaskContext { cluster, group, budget, shares_connections, reports, .. } = &self.context;
        let open =
            || TransactionWriter::open(cluster, &self.transactional_id, group, budget.clone(), *shares_connections);
        let Some(opened) = self.stop.run_until_cancelled(open()).await else { return Ok(()) };
        let (writer, mut runner) = opened?;
        let work = async {
            match self.stop.run_until_cancelled(self.resume(&mut processor)).await {
                Some(position) => self.work(&mut processor, position?, writer).await,
                None => {
                    drop(writer);
                    Ok(())
                }
            }
        };
        let Err(error) = tokio::try_join!(work, runner.run(|report| drop(reports.send(report)))) else {
            return Ok(());
        };
        if error.kind() == ErrorKind::Failed {
            // What looks like damage may be a successor's work, seen half done.
            runner.transactions.confirm().await?;
        }
        if !is_in_doubt(&error) && error.kind() != ErrorKind::Network {
            // This aborts the open transaction, which would hold readers up until it timed out.
            let _ = open().await;
        }
        Err(error)
    }

    /// Restores the processor, and gives the offset to continue from.
    async fn resume(&self, processor: &mut impl Processor) -> Result<i64> {
        let TaskContext { cluster, group, .. } = &self.context;
        let committed = cluster.stable_position(group, &self.input).await?;
        if let Some(changelog) = &self.changelog {
            self.restore(processor, changelog).await.at(format_args!("restoring from {changelog}"))?;
        }
        processor.resume(committed.as_ref())?;
        match committed {
            Some(committed) => Ok(committed.offset),
            None => self.offset_of(&self.input, OffsetSpec::Beginning).await,
        }
    }

    async fn restore(&self, processor: &mut impl Processor, changelog: &TopicPartition) -> Result<()> {
        // Not the stable end: committed records can lie behind somebody's open transaction.
        let end = self.offset_of(changelog, OffsetSpec::End).await?;
        let (mut reader, mut position) = (self.context.source.read(changelog, 0, Some(end)), 0);
        while position < end {
            let (chunk, _reservation) = reader.next().await?;
            // Whether deleted records mattered is for the processor to say.
            if let Some(loss) = chunk.loss.filter(|loss| loss.cause != LossCause::Deleted) {
                return Err(Error::failed(loss));
            }
            for batch in &chunk.batches {
                batch.unpack()?.records().try_for_each(|record| processor.restore(&record?))?;
                tokio::task::yield_now().await;
            }
            position = chunk.next_offset;
        }
        Ok(())
    }

    async fn offset_of(&self, partition: &TopicPartition, mark: OffsetSpec) -> Result<i64> {
        let offsets = self.context.cluster.offsets(std::slice::from_ref(partition), mark).await?;
        Ok(offsets.into_values().next().unwrap_or(0))
    }

    async fn work(&self, processor: &mut impl Processor, position: i64, mut writer: TransactionWriter) -> Result<()> {
        let mut reader = self.context.source.read(&self.input, position, self.until);
        let mut progress = TaskProgress { position, due: None, committed_at: None };
        while self.until.is_none_or(|until| progress.position < until) {
            tokio::select! {
                biased;
                () = self.stop.cancelled() => break,
                () = tokio::time::sleep_until(progress.due.unwrap_or_else(Instant::now)), if progress.due.is_some() => {
                    self.commit(processor, &mut progress, &mut writer).await?;
                }
                next = reader.next() => {
                    let (chunk, _reservation) = next?;
                    self.process(processor, chunk, &mut progress, &mut writer).await.at(&self.input)?;
                }
            }
        }
        if progress.due.is_some() { self.commit(processor, &mut progress, &mut writer).await } else { Ok(()) }
    }

    async fn process(
        &self,
        processor: &mut impl Processor,
        chunk: Chunk,
        progress: &mut TaskProgress,
        writer: &mut TransactionWriter,
    ) -> Result<()> {
        writer.work.bytes += chunk.size();
        if let Some(loss) = chunk.loss {
            processor.on_loss(&loss)?;
            writer.work.losses.push(loss);
        }
        for batch in &chunk.batches {
            for record in batch.unpack()?.records() {
                let record = record?;
                processor.process(&record, writer).await?;
                writer.work.records += 1;
                if progress.advance(record.offset + 1) <= Instant::now() {
                    self.commit(processor, progress, writer).await?;
                    if self.stop.is_cancelled() {
                        return Ok(());
                    }
                }
            }
            tokio::task::coop::consume_budget().await;
        }
        // Markers are committed too, or the group would seem to lag for ever.
        if chunk.next_offset != progress.position || !writer.work.losses.is_empty() {
            progress.advance(chunk.next_offset);
        }
        Ok(())
    }

    async fn commit(
        &self,
        processor: &mut impl Processor,
        progress: &mut TaskProgress,
        writer: &mut TransactionWriter,
    ) -> Result<()> {
        let committed = processor.flush(progress.position, writer).await?;
        writer.commit([(self.input.clone(), committed)].into()).await;
        (progress.due, progress.committed_at) = (None, Some(Instant::now()));
        Ok(())
    }
}

impl TaskProgress {
    /// Moves on, and tells when the next commit is due.
    fn advance(&mut self, position: i64) -> Instant {
        self.position = position;
        *self.due.get_or_insert_with(|| {
            let soonest = Instant::now() + LINGER;
            self.committed_at.map_or(soonest, |then| soonest.max(then + COMMIT_EVERY))
        })
    }
}
