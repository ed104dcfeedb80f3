//! How far an earlier restore came, going by its targets alone.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};

use super::TopicPlan;
use super::compare::{Expected, read_against};
use crate::batch::TopicPartition;
use crate::cassette::{Cassette, RecordedPartition};
use crate::kafka::{Cluster, OffsetSpec};
use crate::{At, Error, Result};

/// Requests of a process that has just died may still be on their way to a broker.
const STILL_FOR: Duration = Duration::from_secs(1);
const STILL_WITHIN_READINGS: usize = 12;
const TRACKS_AT_ONCE: usize = 16;
const START_AFRESH: &str = "delete the topic, or restore under another name with --topic-map";

/// What the targets lack, and the ends of those of their partitions that are not empty.
pub(super) async fn remaining(
    cluster: &Cluster,
    cassette: &Cassette,
    plans: &[TopicPlan],
    resume: bool,
) -> Result<(Cassette, BTreeMap<TopicPartition, i64>)> {
    let mut tracks = BTreeMap::new();
    let mut partitions = Vec::new();
    for (topic, plan) in cassette.topics.iter().zip(plans).filter(|(_, plan)| plan.target.to_create.is_none()) {
        let own = topic.partitions.iter().map(|track| track.partition().index);
        partitions.extend(
            own.chain(topic.description.partitions..plan.target.partitions).map(|index| plan.target.partition(index)),
        );
        tracks.extend(
            topic.partitions.iter().map(|track| (plan.target.partition(track.partition().index), Arc::clone(track))),
        );
    }
    let mut ends = if resume {
        settled_ends(cluster, &partitions).await?
    } else {
        cluster.offsets(&partitions, OffsetSpec::End).await?
    };
    ends.retain(|_, end| *end > 0);
    if let Some((partition, end)) = ends.iter().min().filter(|_| !resume) {
        return Err(Error::failed(format_args!("{partition} is not empty: it ends at offset {end}"))
            .hint(format_args!("add --resume to finish an interrupted restore; or {START_AFRESH}")));
    }

    let begun: Vec<_> =
        ends.iter().map(|(partition, end)| (partition.clone(), tracks.get(partition).cloned(), *end)).collect();
    let splits = stream::iter(begun).map(|(partition, track, end)| split(partition, track, end));
    let (last_records, rests): (Vec<_>, Vec<_>) = splits.buffer_unordered(TRACKS_AT_ONCE).try_collect().await?;
    read_against(cluster, last_records, |_| {}).await.map_err(|error| error.at("cannot resume").hint(START_AFRESH))?;

    let mut rests: BTreeMap<_, _> =
        rests.into_iter().map(|rest: RecordedPartition| (rest.partition().clone(), rest)).collect();
    let mut remaining = cassette.clone();
    for track in remaining.topics.iter_mut().flat_map(|topic| &mut topic.partitions) {
        if let Some(rest) = rests.remove(track.partition()) {
            *track = Arc::new(rest);
        }
    }
    Ok((remaining, ends))
}

async fn settled_ends(cluster: &Cluster, partitions: &[TopicPartition]) -> Result<BTreeMap<TopicPartition, i64>> {
    let mut ends = cluster.offsets(partitions, OffsetSpec::End).await?;
    for _ in 0..STILL_WITHIN_READINGS {
        if !partitions.is_empty() {
            tokio::time::sleep(STILL_FOR).await;
        }
        if std::mem::replace(&mut ends, cluster.offsets(partitions, OffsetSpec::End).await?) == ends {
            return Ok(ends);
        }
    }
    Err(Error::failed("cannot resume: the targets keep growing").hint("stop whatever writes to them"))
}

/// The record that should be a partition's last, and the rest of its track.
async fn split(
    partition: TopicPartition,
    track: Option<Arc<RecordedPartition>>,
    end: i64,
) -> Result<(Expected, RecordedPartition)> {
    let Some(track) = track.filter(|track| track.stats().records >= end.unsigned_abs()) else {
        return Err(Error::failed(format_args!("it ends at offset {end}, which is more than the cassette has for it"))
            .hint(START_AFRESH))
        .at(format_args!("cannot resume: {partition}"));
    };
    let last = track.offset_after_records(end.unsigned_abs() - 1).await?;
    let expected = Expected::new(partition, end - 1..end, Arc::new(track.narrowed(last..last + 1).await?), false);
    Ok((expected, track.narrowed(last + 1..i64::MAX).await?))
}
