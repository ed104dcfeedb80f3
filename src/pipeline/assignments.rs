//! Turns a window on topics into offsets.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{Position, Window};
use crate::batch::{Chunk, TopicPartition, now_ms};
use crate::kafka::{Assignment, Cluster, Fetcher, OffsetSpec};
use crate::topic::check_partition_count;
use crate::{Error, Result};

/// A window's end that is still in the future.
pub(super) struct Closing {
    cluster: Cluster,
    time_ms: i64,
}

/// A window, as offsets.
pub(crate) struct Assignments {
    pub each: Vec<Assignment>,
    pub(super) closing: Option<Closing>,
}

/// The fetcher's next chunk. When the closing time comes, it gives each partition its end. Cancel-safe.
pub(super) async fn next_fetched(fetcher: &mut Fetcher, closing: &mut Option<Closing>) -> Result<Option<Chunk>> {
    while let Some(Closing { cluster, time_ms }) = closing {
        match u64::try_from(*time_ms - now_ms()) {
            Ok(wait_ms @ 1..) => {
                if let Ok(next) = tokio::time::timeout(Duration::from_millis(wait_ms), fetcher.next()).await {
                    return next;
                }
            }
            _ => {
                let partitions = &fetcher.partitions();
                let ends = cluster.offsets(partitions, OffsetSpec::StableEnd).await?;
                for (partition, until) in resolve(cluster, partitions, Position::Time(*time_ms), &ends).await? {
                    fetcher.end_at(&partition, until)?;
                }
                *closing = None;
            }
        }
    }
    fetcher.next().await
}

/// Finds the window's offsets in those of the partitions that it picks.
pub(crate) async fn assignments(
    cluster: &Cluster,
    mut partitions: Vec<TopicPartition>,
    window: &Window,
    follow: bool,
) -> Result<Assignments> {
    partitions.retain(|partition| window.has_partition(partition.index));
    window.check(&partitions.iter().map(|partition| partition.index).collect::<Vec<_>>())?;
    check_partition_count(partitions.len())?;
    let now_ms = now_ms();
    let ends = cluster.offsets(&partitions, OffsetSpec::StableEnd).await?;
    let starts =
        resolve(cluster, &partitions, window.from.unwrap_or(Position::Beginning).counted_from(now_ms), &ends).await?;
    if let Some((partition, end)) = ends.iter().find(|(partition, end)| starts.get(partition) > Some(end))
        && let Some(Position::Offset(from)) = window.from
    {
        return Err(Error::failed(format_args!("{partition}: offset {from} lies past the end, which is {end}")));
    }

    let (mut stops, mut closing) = (BTreeMap::new(), None);
    match window.until.map(|until| until.counted_from(now_ms)) {
        None if follow => {}
        Some(Position::Time(time_ms)) if follow && time_ms > now_ms => {
            closing = Some(Closing { cluster: cluster.clone(), time_ms });
        }
        Some(Position::Offset(until)) if !follow => {
            stops = ends.iter().map(|(partition, end)| (partition.clone(), until.min(*end))).collect();
        }
        until => {
            stops = resolve(cluster, &partitions, until.unwrap_or(Position::End), &ends).await?;
            held_back(cluster, &ends, &stops).await?.inspect(|note| tracing::warn!("{note}"));
        }
    }
    let each = partitions.into_iter().map(|partition| {
        let (from, until) = (starts.get(&partition).copied().unwrap_or(0), stops.get(&partition).copied());
        Assignment { partition, from, until, leader_epoch: None }
    });
    Ok(Assignments { each: each.collect(), closing })
}

async fn resolve(
    cluster: &Cluster,
    partitions: &[TopicPartition],
    position: Position,
    ends: &BTreeMap<TopicPartition, i64>,
) -> Result<BTreeMap<TopicPartition, i64>> {
    let mut offsets = ends.clone();
    match position {
        Position::End | Position::Before(_) => {}
        Position::Beginning => offsets = cluster.offsets(partitions, OffsetSpec::Beginning).await?,
        Position::Time(time_ms) => offsets.extend(cluster.offsets(partitions, OffsetSpec::Time(time_ms)).await?),
        Position::Offset(offset) => offsets.values_mut().for_each(|own| *own = offset),
    }
    Ok(offsets)
}

/// Says so if an open transaction keeps records out of the window.
async fn held_back(
    cluster: &Cluster,
    ends: &BTreeMap<TopicPartition, i64>,
    stops: &BTreeMap<TopicPartition, i64>,
) -> Result<Option<String>> {
    let at_end: Vec<_> = ends.keys().filter(|partition| ends.get(partition) == stops.get(partition)).cloned().collect();
    // In this order, records that merely arrive between the two questions cannot pass for an open transaction.
    let written = cluster.offsets(&at_end, OffsetSpec::End).await?;
    let ahead: Vec<_> = at_end.into_iter().filter(|partition| written.get(partition) > ends.get(partition)).collect();
    let stable = cluster.offsets(&ahead, OffsetSpec::StableEnd).await?;
    let mut blocked = ahead.iter().filter(|partition| stable.get(partition) == ends.get(partition));
    Ok(blocked.next().map(|first| {
        let others = Some(blocked.count()).filter(|count| *count > 0).map(|count| format!(" and {count} more"));
        format!("records behind an open transaction are left for the next run ({first}{})", others.unwrap_or_default())
    }))
}
