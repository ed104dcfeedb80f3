//! Several recorders on one cassette. The group only divides the work: the index says what is done.

use std::time::Duration;

use tokio::time::Instant;

use super::recording::{Recording, Sharing};
use crate::Result;
use crate::kafka::OwnedPartitions;

/// Longer than the group takes to notice a death.
const STALL_ALLOWED: Duration = Duration::from_secs(20);

/// Pending for a recorder that works alone. Cancel-safe.
pub(super) async fn next_share(sharing: &mut Option<Sharing>) -> Result<OwnedPartitions> {
    match sharing {
        Some(sharing) => sharing.membership.next_share().await,
        None => std::future::pending().await,
    }
}

impl Recording {
    pub(super) async fn take_share(&mut self, owned: OwnedPartitions) -> Result<()> {
        self.sharing.iter_mut().for_each(|sharing| sharing.owned.clone_from(&owned));
        let before = self.held.len();
        self.assign().await?;
        if self.held.len() != before {
            tracing::info!("recording {} of the {} partitions", self.held.len(), self.partition_count());
        }
        Ok(())
    }

    /// Whether the other recorders have committed their partitions up to this run's ends.
    pub(super) async fn others_are_done(&mut self) -> Result<bool> {
        if self.sharing.is_none() {
            return Ok(true);
        }
        self.writer.refresh().await?;
        let others = self
            .chosen
            .iter()
            .filter(|(own, _)| !self.held.contains_key(own) && !self.failed_partitions.contains_key(own));
        let left = others.filter_map(|(partition, chosen)| {
            let left = self.end_of(partition)? - self.writer.index().partitions.get(&chosen.key)?.state.until;
            (left > 0).then(|| (partition.clone(), left))
        });
        let (unfinished, left): (OwnedPartitions, Vec<i64>) = left.unzip();
        let (left, Some(sharing)) = (left.iter().sum(), &mut self.sharing) else { return Ok(true) };
        sharing.waiting.take_if(|(before, _)| *before != left);
        let (_, since) = *sharing.waiting.get_or_insert((left, Instant::now()));
        // Their owner may have come to an earlier end than ours. Recording them twice does no harm.
        if since.elapsed() > self.options.seal_interval + STALL_ALLOWED {
            let owned = &sharing.owned | &unfinished;
            self.take_share(owned).await?;
        }
        Ok(left == 0)
    }
}
