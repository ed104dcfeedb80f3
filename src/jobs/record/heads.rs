//! Puts partitions under the recording head where their tapes end, and takes them away again.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};

use super::Recording;
use super::roster::source_of;
use crate::Result;
use crate::batch::{Chunk, Loss, LossCause, TopicPartition};
use crate::cassette::{RecordedPartition, Runs, Store};
use crate::kafka::{Assignment, OffsetSpec};

const TOPICS_AT_ONCE: usize = 8;
/// A pattern never finds these, though they may have been recorded by name.
const KAFKAS_OWN: [&str; 3] = ["__consumer_offsets", "__transaction_state", "__share_group_state"];

impl Recording {
    /// Makes the partitions that we hold those that we should.
    pub(super) async fn reconcile(&mut self) -> Result<()> {
        let mut wanted = self.roster.partitions();
        if let Some(sharing) = &self.sharing {
            wanted.retain(|partition| sharing.share.contains(partition));
        }
        self.release(&self.held - &wanted).await?;
        self.take(&wanted - &self.held).await
    }

    /// Seals at once, so that whoever takes over has little to fetch again.
    async fn release(&mut self, partitions: BTreeSet<TopicPartition>) -> Result<()> {
        if let Some(fetcher) = self.source.fetcher().filter(|_| !partitions.is_empty()) {
            partitions.iter().for_each(|partition| fetcher.unassign(partition));
            self.held = &self.held - &partitions;
            self.writer.seal().await?;
        }
        Ok(())
    }

    async fn take(&mut self, partitions: BTreeSet<TopicPartition>) -> Result<()> {
        if partitions.is_empty() {
            return Ok(());
        }
        let tails = self.tails(&partitions).await?;
        // A log that now ends before its tape does would never be asked for anything.
        let past_stop = |(partition, tail): &(&TopicPartition, &Arc<RecordedPartition>)| {
            self.stops.get(*partition).is_some_and(|stop| *stop < tail.offsets.end)
        };
        let ahead: Vec<_> = partitions.iter().zip(&tails).filter(past_stop).map(|(own, _)| own.clone()).collect();
        let log_ends = self.cluster.offsets(&ahead, OffsetSpec::End).await?;
        for (partition, tail) in partitions.into_iter().zip(tails) {
            self.follow(&partition, &tail).await?;
            if let Some(end) = log_ends.get(&partition).filter(|end| **end < tail.offsets.end) {
                self.lose(&tail, Loss::new(*end..tail.offsets.end, LossCause::Truncated)).await?;
            }
            self.held.insert(partition);
        }
        self.writer.announce().await
    }

    async fn follow(&mut self, partition: &TopicPartition, tail: &Arc<RecordedPartition>) -> Result<()> {
        let leader_epoch = self.writer.resume(tail).await?;
        let (from, until) = (tail.offsets.end, self.stops.get(partition).copied());
        self.expected_records += until.map_or(0, |until| (until - from).max(0).unsigned_abs());
        let (Some(fetcher), Some(entry)) = (self.source.fetcher(), self.roster.entries.get(&partition.topic)) else {
            return Ok(());
        };
        fetcher.assign_by_id(Assignment { partition: partition.clone(), from, until, leader_epoch }, entry.topic.id)?;
        Ok(())
    }

    /// The tapes' ends, in the order of the partitions.
    pub(super) async fn tails(&self, partitions: &BTreeSet<TopicPartition>) -> Result<Vec<Arc<RecordedPartition>>> {
        tails(&self.store, partitions.iter().map(|partition| self.roster.on_tape(partition)).collect()).await
    }

    /// Stops recording a topic that has gone.
    pub(super) async fn retire(&mut self, topic: &str) -> Result<()> {
        self.release(self.held.iter().filter(|partition| *partition.topic == *topic).cloned().collect()).await?;
        let Some(entry) = self.roster.entries.remove(topic) else { return Ok(()) };
        let tape = (0..entry.description.partitions).filter(|index| entry.description.has_partition(*index));
        self.end_tapes(tape.map(|index| TopicPartition::new(Arc::clone(&entry.tape_name), index)).collect()).await
    }

    /// Ends the tapes whose topics have gone while nobody was recording.
    pub(super) async fn end_orphans(&mut self, runs: &Runs) -> Result<()> {
        let live: BTreeSet<_> = self.roster.entries.values().map(|entry| &entry.tape_name).collect();
        let is_orphan = |partition: &&TopicPartition| {
            let source = source_of(&partition.topic);
            self.options.topics.accepts(source) && !KAFKAS_OWN.contains(&source) && !live.contains(&partition.topic)
        };
        self.end_tapes(runs.partitions.keys().filter(is_orphan).cloned().collect()).await
    }

    async fn end_tapes(&mut self, partitions: Vec<TopicPartition>) -> Result<()> {
        if partitions.is_empty() {
            return Ok(());
        }
        for tail in tails(&self.store, partitions).await? {
            let loss = Loss::new(tail.offsets.end..tail.offsets.end, LossCause::TopicGone);
            if !tail.losses.contains(&loss) {
                self.writer.resume(&tail).await?;
                self.lose(&tail, loss).await?;
            }
        }
        self.writer.seal().await.map(drop)
    }

    async fn lose(&mut self, tail: &RecordedPartition, loss: Loss) -> Result<()> {
        let chunk = Chunk::new(tail.partition().clone(), Vec::new(), tail.offsets.end);
        self.losses.push((tail.partition().clone(), loss.clone()));
        self.writer.append(Chunk { loss: Some(loss), ..chunk }).await
    }
}

async fn tails(store: &Store, partitions: Vec<TopicPartition>) -> Result<Vec<Arc<RecordedPartition>>> {
    let topics: Vec<_> = partitions.chunk_by(|a, b| a.topic == b.topic).map(<[_]>::to_vec).collect();
    stream::iter(topics).map(|partitions| store.tails(partitions)).buffered(TOPICS_AT_ONCE).try_concat().await
}
