//! Several recorders on one cassette. The group only divides the work: the seals say what is done.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Recording;
use crate::Result;
use crate::batch::TopicPartition;
use crate::kafka::{Cluster, Membership, OwnedPartitions};
use crate::pipeline::{Window, assignments};

/// How often a recorder that has reached its ends looks whether the others have.
const CHECK_EVERY: Duration = Duration::from_secs(1);
/// Longer than the group takes to notice a death.
const STALL_ALLOWED: Duration = Duration::from_secs(20);

pub(super) struct Sharing {
    pub membership: Membership,
    pub share: OwnedPartitions,
    topics: Vec<Arc<str>>,
    waiting: Option<Waiting>,
}

/// What a recording with an end still lacks, once our own share is done.
struct Waiting {
    unfinished: BTreeSet<TopicPartition>,
    offsets_left: i64,
    moved_at: Instant,
    checked_at: Instant,
}

impl Sharing {
    pub fn join(cluster: &Cluster, group: &str, topics: Vec<Arc<str>>) -> Result<Self> {
        let membership = Membership::join(cluster.settings(), group, &topics)?;
        Ok(Self { membership, share: OwnedPartitions::new(), topics, waiting: None })
    }

    pub fn subscribe(&mut self, topics: Vec<Arc<str>>) {
        if topics != self.topics {
            self.membership.subscribe(&topics);
            self.topics = topics;
        }
    }
}

/// Pending for a recorder that works alone. Cancel-safe.
pub(super) async fn next_share(sharing: &mut Option<Sharing>) -> Result<OwnedPartitions> {
    match sharing {
        Some(sharing) => sharing.membership.next_share().await,
        None => std::future::pending().await,
    }
}

impl Recording {
    pub(super) async fn adopt(&mut self, share: OwnedPartitions) -> Result<()> {
        self.fix_stops().await?;
        if let Some(sharing) = &mut self.sharing {
            sharing.share = share;
        }
        let before = self.held.len();
        self.reconcile().await?;
        if self.held.len() != before {
            tracing::info!("recording {} of the {} partitions", self.held.len(), self.partition_count());
        }
        Ok(())
    }

    /// Whether every partition has been recorded to its end, by whomever. Success must mean that the tape is whole.
    pub(super) async fn others_are_done(&mut self) -> Result<bool> {
        let Some(sharing) = &mut self.sharing else { return Ok(true) };
        if sharing.waiting.as_ref().is_some_and(|waiting| waiting.checked_at.elapsed() < CHECK_EVERY) {
            return Ok(false);
        }
        let now = Instant::now();
        let (unfinished, left_before, moved_at) = match sharing.waiting.take() {
            Some(waiting) => (waiting.unfinished, waiting.offsets_left, waiting.moved_at),
            None => (self.roster.partitions(), 0, now),
        };
        self.fix_stops().await?;
        self.writer.seal().await?;
        let mut unfinished = &(&unfinished & &self.roster.partitions()) - &self.held;
        let mut tails = self.tails(&unfinished).await?.into_iter();
        let mut offsets_left = 0;
        unfinished.retain(|partition| {
            let left = self.stops.get(partition).zip(tails.next()).map_or(0, |(stop, tail)| stop - tail.sealed.until);
            offsets_left += left.max(0);
            left > 0
        });
        let moved_at = if offsets_left == left_before { moved_at } else { now };
        // Their owner may have come to an earlier end than ours. Recording them twice would do no harm.
        let is_stalled = now - moved_at > self.options.seal_interval + STALL_ALLOWED;
        let share = if is_stalled { Some(&self.held | &unfinished) } else { None };
        if let Some(sharing) = &mut self.sharing {
            sharing.waiting = Some(Waiting { unfinished, offsets_left, moved_at, checked_at: Instant::now() });
        }
        match share {
            Some(share) => self.adopt(share).await.map(|()| false),
            None => Ok(offsets_left == 0),
        }
    }

    /// Once a closing time has passed, the partitions that we may yet take over need their ends too.
    async fn fix_stops(&mut self) -> Result<()> {
        if self.stops.is_empty() && !self.is_open_ended() {
            let window = Window { from: None, ..self.options.window.clone() };
            let ends =
                assignments(&self.cluster, self.roster.partitions().into_iter().collect(), &window, true).await?;
            self.stops = super::stops_of(&ends.each);
        }
        Ok(())
    }
}
