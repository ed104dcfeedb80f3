//! Reads every byte of a cassette, and checks it.

use futures::{StreamExt, TryStreamExt, stream};

use super::restore::compare;
use crate::cassette::Cassette;
use crate::kafka::Cluster;
use crate::pipeline::{Job, Outcome, Source, TopicMap};
use crate::{Error, Result};

const TRACKS_AT_ONCE: usize = 8;

/// Fails at the first damage, and names it. Opening the cassette has checked its chains of seals already.
///
/// With a `copy`, the records are also compared with those that were restored there.
pub async fn verify(cassette: &Cassette, copy: Option<(&Cluster, &TopicMap)>, job: &Job) -> Result<Outcome> {
    job.counters.expect_records(Some(cassette.stats().records));
    let checks = async {
        match copy {
            Some((cluster, map)) => compare(cluster, cassette, map, job).await?,
            None => read_records(cassette, job).await?,
        }
        read_the_rest(cassette).await
    };
    job.stop.run_until_cancelled(checks).await.transpose()?;
    cassette.losses().into_iter().for_each(|(partition, loss)| job.report_loss(&partition, loss));
    if !cassette.has_seals().await? {
        tracing::warn!("kcr's format has no checksums: every record could be read, and no more can be known");
    }
    Ok(job.outcome(true))
}

async fn read_records(cassette: &Cassette, job: &Job) -> Result<()> {
    let mut source = Source::interleaved(cassette, None, job);
    while let Some(chunk) = source.next().await? {
        job.counters.add(&chunk.partition, chunk.record_count(), chunk.size());
    }
    let (counts, tracks) = (job.counters.by_partition(), cassette.partitions().collect::<Vec<_>>());
    // An edited kcr cassette may have several tracks of one partition.
    for own in tracks.chunk_by(|a, b| a.partition() == b.partition()) {
        let (partition, promised) = (own[0].partition(), own.iter().map(|track| track.stats().records).sum::<u64>());
        let found = counts.get(partition).copied().unwrap_or(0);
        if found != promised {
            return Err(
                Error::failed(format_args!("it has {found} records, and its seals say {promised}")).at(partition)
            );
        }
    }
    Ok(())
}

async fn read_the_rest(cassette: &Cassette) -> Result<()> {
    if !cassette.has_seals().await? {
        return Ok(());
    }
    cassette.groups().await?;
    let checks = stream::iter(cassette.partitions()).map(|track| track.check_spares());
    checks.buffer_unordered(TRACKS_AT_ONCE).try_collect().await
}
