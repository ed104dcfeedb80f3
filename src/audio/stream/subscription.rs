//! Follows topics by name or by pattern, as a consumer's subscription does: those that appear later too.

use std::collections::HashSet;
use std::time::Duration;

use tokio::time::{Instant, sleep_until, timeout_at};

use crate::Result;
use crate::batch::{Chunk, TopicPartition};
use crate::kafka::{Cluster, Topic};
use crate::pipeline::{Job, Position, Source, TopicFilter, Window, assignments};

const LOOK_EVERY: Duration = Duration::from_secs(2);

pub(super) struct Subscription {
    cluster: Cluster,
    filter: TopicFilter,
    known: HashSet<TopicPartition>,
    next_look: Instant,
}

impl Subscription {
    pub async fn open(cluster: &Cluster, filter: TopicFilter, from: Position, job: &Job) -> Result<(Self, Source)> {
        let mut subscription =
            Self { cluster: cluster.clone(), filter, known: HashSet::new(), next_look: Instant::now() };
        let partitions = subscription.look().await?;
        for name in &subscription.filter.names {
            if !partitions.iter().any(|partition| *partition.topic == **name) {
                tracing::warn!("there is no topic {name} yet; waiting for it");
            }
        }
        if partitions.is_empty() && subscription.filter.names.is_empty() {
            tracing::warn!("no topic matches yet; waiting for one");
        }
        let window = Window { from: Some(from), ..Window::default() };
        Ok((
            subscription,
            Source::of_topics(cluster, assignments(cluster, partitions, &window, true).await?, None, job)?,
        ))
    }

    /// The source's next chunk. New partitions join it at their beginning.
    pub async fn next(&mut self, source: &mut Source) -> Result<Chunk> {
        loop {
            if Instant::now() >= self.next_look {
                let new = self.look().await?;
                let new = assignments(&self.cluster, new, &Window::default(), true).await?.each;
                source.fetcher().map_or(Ok(()), |fetcher| new.into_iter().try_for_each(|new| fetcher.assign(new)))?;
            }
            match timeout_at(self.next_look, source.next()).await.unwrap_or(Ok(None))? {
                Some(chunk) => return Ok(chunk),
                None => sleep_until(self.next_look).await,
            }
        }
    }

    /// The partitions that have not been seen before.
    async fn look(&mut self) -> Result<Vec<TopicPartition>> {
        let topics = self.filter.find(&self.cluster).await?;
        self.next_look = Instant::now() + LOOK_EVERY;
        Ok(topics.iter().flat_map(Topic::partitions).filter(|partition| self.known.insert(partition.clone())).collect())
    }
}
