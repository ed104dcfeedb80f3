//! Reads internal topics to their ends, outside any task.

use super::engine::source_of;
use super::table::{CountTable, WordState};
use crate::batch::{Chunk, Record, TopicPartition};
use crate::kafka::{Assignment, Cluster, OffsetSpec, Positions};
use crate::pipeline::Source;
use crate::{At, Error, Result};

/// A read that fails if any record is missing.
pub(super) struct Scan(Source);

impl Scan {
    /// Starts at the positions, or at the beginning of a partition that has none.
    pub async fn open(
        cluster: &Cluster,
        partitions: &[TopicPartition],
        from: &Positions,
        end: OffsetSpec,
    ) -> Result<Self> {
        let (starts, ends) =
            tokio::try_join!(cluster.offsets(partitions, OffsetSpec::Beginning), cluster.offsets(partitions, end))?;
        let each = starts.into_iter().map(|(partition, start)| {
            let from = from.get(&partition).map_or(start, |position| position.offset.max(start));
            let until = Some(ends.get(&partition).copied().unwrap_or(from));
            Assignment { partition, from, until, leader_epoch: None }
        });
        source_of(cluster, each.collect()).await.map(Self)
    }

    /// Visits the records of the next chunk, and gives that chunk.
    pub async fn next(&mut self, mut visit: impl FnMut(&Record<'_>) -> Result<()>) -> Result<Option<Chunk>> {
        let Some(mut chunk) = self.0.next_unreported().await? else { return Ok(None) };
        let loss = chunk.loss.take().map(|loss| Error::failed(loss).at(&chunk.partition));
        chunk.failure.take().or(loss).map_or(Ok(()), Err)?;
        let visited =
            chunk.batches.iter().try_for_each(|batch| batch.unpack()?.records().try_for_each(|record| visit(&record?)));
        visited.at(&chunk.partition)?;
        Ok(Some(chunk))
    }

    pub async fn for_each(mut self, mut visit: impl FnMut(&Record<'_>) -> Result<()>) -> Result<()> {
        while self.next(&mut visit).await?.is_some() {}
        Ok(())
    }
}

/// Whether a [`Scan`] would find any record.
pub(super) async fn holds_records(
    cluster: &Cluster,
    partitions: &[TopicPartition],
    from: &Positions,
    end: OffsetSpec,
) -> Result<bool> {
    let mut scan = Scan::open(cluster, partitions, from, end).await?;
    while let Some(chunk) = scan.next(|_| Ok(())).await? {
        if chunk.record_count() > 0 {
            return Ok(true);
        }
    }
    Ok(false)
}

/// The counts in a changelog whose values `decode` reads.
pub(super) async fn read_changelog(
    cluster: &Cluster,
    partitions: &[TopicPartition],
    end: OffsetSpec,
    decode: fn(&Record<'_>) -> Result<WordState>,
) -> Result<CountTable> {
    let mut table = CountTable::default();
    Scan::open(cluster, partitions, &Positions::new(), end)
        .await?
        .for_each(|record| table.apply(record, decode))
        .await?;
    Ok(table)
}
