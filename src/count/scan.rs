//! Reads internal topics to their ends, outside any task.

use super::table::{Entry, Table};
use crate::batch::{Record, TopicPartition};
use crate::kafka::{Assignment, Cluster, Fetcher, OffsetSpec, Positions};
use crate::{At, Error, Result};

/// Whether any committed record lies at or after the positions, or anywhere in a partition that has none.
pub(super) async fn holds_records(cluster: &Cluster, partitions: &[TopicPartition], from: &Positions) -> Result<bool> {
    let mut fetcher = fetch_to(cluster, partitions, from, OffsetSpec::End).await?;
    while let Some(chunk) = fetcher.next_or_fail().await? {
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
    decode: fn(&Record<'_>) -> Result<Entry>,
) -> Result<Table> {
    let (mut fetcher, mut table) = (fetch_to(cluster, partitions, &Positions::new(), end).await?, Table::default());
    while let Some(chunk) = fetcher.next_or_fail().await? {
        if let Some(loss) = &chunk.loss {
            return Err(Error::failed(loss).at(&chunk.partition));
        }
        for batch in &chunk.batches {
            let unpacked = batch.unpack().at(&chunk.partition)?;
            unpacked.records().try_for_each(|record| table.apply(&record?, decode)).at(&chunk.partition)?;
        }
    }
    Ok(table)
}

async fn fetch_to(
    cluster: &Cluster,
    partitions: &[TopicPartition],
    from: &Positions,
    end: OffsetSpec,
) -> Result<Fetcher> {
    let (starts, ends) =
        tokio::try_join!(cluster.offsets(partitions, OffsetSpec::Beginning), cluster.offsets(partitions, end))?;
    let mut fetcher = Fetcher::new(cluster);
    for (partition, start) in starts {
        let from = from.get(&partition).map_or(start, |position| position.offset.max(start));
        let until = Some(ends.get(&partition).copied().unwrap_or(from));
        fetcher.assign(Assignment { partition, from, until, leader_epoch: None })?;
    }
    Ok(fetcher)
}
