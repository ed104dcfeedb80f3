//! The sink's way to a cassette, with no broker in between.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::target::settings_for;
use super::{Counters, Creation, Timestamps};
use crate::batch::{Batch, Batcher, Chunk, Codec, Record, now_ms};
use crate::cassette::index::{Change, Index, IndexedPartition, PartitionKey, PartitionState, TopicKey};
use crate::cassette::{Origin, Recipients, Store, TopicDescription, Writer};
use crate::topic::check_partition_count;
use crate::{Error, ErrorKind, Result, TopicConfig, check_topic_name};

const BATCH_BYTES: usize = 64 << 10;
const OPEN_BYTES: usize = 8 << 20;
/// Keeps a record's way to the disk under a second.
const FLUSH_EVERY: Duration = Duration::from_millis(400);
const COMMIT_EVERY: Duration = Duration::from_secs(60);

pub(super) struct CassetteSink {
    writer: Writer,
    /// Each topic, and the slots of its partitions.
    topics: Vec<(TopicDescription, Vec<usize>)>,
    topic_places: BTreeMap<String, usize>,
    /// The topic of records that name none.
    default_topic: String,
    /// By slot, each partition and its next offset.
    ends: Vec<(PartitionKey, i64)>,
    /// The writer knows the partitions before this slot.
    declared: usize,
    batcher: Batcher,
    creation: Creation,
    timestamps: Timestamps,
    flushed_at: Instant,
    /// When the oldest record came that is not yet committed.
    uncommitted_since: Option<Instant>,
    counters: Arc<Counters>,
}

impl CassetteSink {
    /// Starts a cassette, or adds to the end of one that was made this way.
    pub async fn open(
        store: &Store,
        creation: Creation,
        timestamps: Timestamps,
        counters: Arc<Counters>,
    ) -> Result<Self> {
        let mut writer = Writer::open(store, &Origin::default(), &Recipients::default(), COMMIT_EVERY).await?;
        let keys: Vec<_> = writer.index().partitions.keys().cloned().collect();
        writer.resume(&keys).await?;
        let (mut topics, mut ends) = (Vec::new(), Vec::new());
        for (key, topic) in writer.index().topics.clone() {
            let own = keys[keys.partition_point(|own| own.topic < key)..].iter().take_while(|own| own.topic == key);
            let first = ends.len();
            ends.extend(own.map(|key| (key.clone(), writer.added(key).map_or(0, |added| added.until))));
            topics.push((topic.description, Vec::from_iter(first..ends.len())));
        }
        let default_topic = match topics.as_slice() {
            [(only, _)] => only.name.clone(),
            _ => Some(store.name()).filter(|name| check_topic_name(name).is_ok()).unwrap_or_else(|| "records".into()),
        };
        Ok(Self {
            writer,
            topic_places: topics.iter().map(|(topic, _)| topic.name.clone()).zip(0..).collect(),
            topics,
            default_topic,
            declared: ends.len(),
            ends,
            batcher: Batcher::default(),
            creation,
            timestamps,
            flushed_at: Instant::now(),
            uncommitted_since: None,
            counters,
        })
    }

    /// A topic's place. A new one is added.
    pub fn target(&mut self, topic: Option<&str>) -> Result<usize> {
        let name = topic.unwrap_or(&self.default_topic);
        if let Some(place) = self.topic_places.get(name) {
            return Ok(*place);
        }
        // The name came with the records, so the request itself was right.
        check_topic_name(name).map_err(|error| error.with_kind(ErrorKind::Failed))?;
        let (place, values) = (self.topics.len(), settings_for(&self.creation.config, name));
        let settings = TopicConfig { overridden: values.keys().cloned().collect(), values };
        self.topic_places.insert(name.to_owned(), place);
        self.topics.push((TopicDescription { name: name.to_owned(), settings, ..Default::default() }, Vec::new()));
        self.slot(place, self.creation.partitions.unwrap_or(1) - 1).map(|_| place)
    }

    pub fn partition_count(&self, target: usize) -> i32 {
        self.topics[target].1.len() as i32
    }

    /// A partition's slot. The topic grows to have it.
    fn slot(&mut self, target: usize, index: i32) -> Result<usize> {
        let index = usize::try_from(index).map_err(|_| Error::failed(format_args!("there is no partition {index}")))?;
        let (topic, slots) = &mut self.topics[target];
        if index >= slots.len() {
            check_partition_count(self.ends.len() + index + 1 - slots.len())?;
            // Only a recorder has more than one generation of a topic.
            let key = TopicKey { name: topic.name.as_str().into(), generation: 0 };
            for index in slots.len()..=index {
                slots.push(self.ends.len());
                self.ends.push((PartitionKey { topic: key.clone(), index: index as i32 }, 0));
            }
            topic.partitions = slots.len() as i32;
        }
        Ok(slots[index])
    }

    pub async fn push(&mut self, target: usize, index: i32, mut record: Record<'_>) -> Result<()> {
        if self.timestamps == Timestamps::Now {
            record.timestamp_ms = now_ms();
        }
        let slot = self.slot(target, index)?;
        self.batcher.push(slot, &record, BATCH_BYTES, ());
        self.uncommitted_since.get_or_insert_with(Instant::now);
        if self.batcher.size() >= OPEN_BYTES { self.append_open_batches().await } else { Ok(()) }
    }

    pub async fn write(&mut self, target: usize, index: i32, batches: Vec<Batch>) -> Result<()> {
        if self.timestamps == Timestamps::Now {
            for batch in batches {
                for record in batch.unpack()?.records() {
                    self.push(target, index, record?).await?;
                }
            }
            return Ok(());
        }
        let slot = self.slot(target, index)?;
        self.uncommitted_since.get_or_insert_with(Instant::now);
        self.append_open_batches().await?;
        for batch in batches {
            self.append(slot, batch.at_offset(self.ends[slot].1)).await?;
        }
        Ok(())
    }

    pub fn has_uncommitted(&self) -> bool {
        self.uncommitted_since.is_some()
    }

    /// Flushes and commits, if it is time to. Calling it often makes no small blocks.
    pub async fn dispatch(&mut self) -> Result<()> {
        let is_due = |since: &mut Instant| since.elapsed() >= COMMIT_EVERY || self.writer.is_commit_due();
        let must_commit = self.uncommitted_since.take_if(is_due).is_some();
        if must_commit || self.flushed_at.elapsed() >= FLUSH_EVERY {
            self.flush().await?;
        }
        if must_commit { self.commit().await } else { Ok(()) }
    }

    pub async fn flush(&mut self) -> Result<()> {
        self.append_open_batches().await?;
        self.flushed_at = Instant::now();
        self.writer.flush().await
    }

    pub async fn close(mut self) -> Result<()> {
        if self.topics.is_empty() {
            self.target(None)?;
        }
        if self.writer.has_failed() {
            return Ok(());
        }
        self.append_open_batches().await?;
        match self.commit().await {
            Err(error) if error.kind() == ErrorKind::Conflict => self.writer.withdraw().await.and(Err(error)),
            committed => {
                committed?;
                self.writer.close(|_, _| {}).await
            }
        }
    }

    async fn commit(&mut self) -> Result<()> {
        self.commit_with(|_, _| {}).await
    }

    async fn commit_with(&mut self, edit: impl Fn(&Index, &mut Change)) -> Result<()> {
        let moved = self.writer.commit(|index, change| {
            change.head.closed = false;
            edit(index, change);
            Ok(())
        });
        // Another sender may have added to a partition that we have not written to.
        let moved: BTreeSet<_> = moved.await?.into_iter().collect();
        for (key, end) in self.ends.iter_mut().filter(|(key, _)| moved.contains(key)) {
            *end = self.writer.added(key).map_or(*end, |added| added.until);
        }
        Ok(())
    }

    async fn append_open_batches(&mut self) -> Result<()> {
        self.declare_new_partitions().await?;
        for (slot, builder, ()) in self.batcher.take_all() {
            if let Some(batch) = builder.starting_at(self.ends[slot].1).finish(Codec::None)? {
                self.append(slot, batch).await?;
            }
        }
        Ok(())
    }

    /// Many at once, because each declaration is a durable write.
    async fn declare_new_partitions(&mut self) -> Result<()> {
        let new: Vec<_> = self.ends[self.declared..].iter().map(|(key, _)| key.clone()).collect();
        if new.is_empty() {
            return Ok(());
        }
        let grown = self.topics.iter().filter(|(_, slots)| slots.last() >= Some(&self.declared));
        let grown: Vec<_> = grown.map(|(topic, slots)| (self.ends[slots[0]].0.topic.clone(), topic.clone())).collect();
        self.commit_with(|index, change| {
            let is_larger = |(key, topic): &&(TopicKey, TopicDescription)| {
                index.topics.get(key).is_none_or(|known| known.description.partitions < topic.partitions)
            };
            change.descriptions.extend(grown.iter().filter(is_larger).cloned());
            let empty = IndexedPartition { state: PartitionState::starting(0, now_ms()), entries: Vec::new() };
            change.partitions.extend(
                new.iter().filter(|key| !index.partitions.contains_key(key)).map(|key| (key.clone(), empty.clone())),
            );
        })
        .await?;
        self.writer.resume(&new).await?;
        for (key, end) in &mut self.ends[self.declared..] {
            *end = self.writer.added(key).map_or(0, |added| added.until);
        }
        self.declared = self.ends.len();
        Ok(())
    }

    async fn append(&mut self, slot: usize, batch: Batch) -> Result<()> {
        let (key, end) = &mut self.ends[slot];
        *end = batch.offsets().end;
        self.counters.add(&key.at_source(), batch.record_count().into(), batch.size());
        self.writer.append(key, Chunk::new(key.at_source(), vec![batch], *end)).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pipeline::{Selection, Window};

    #[tokio::test(start_paused = true)]
    async fn a_record_that_nothing_follows_reaches_a_bucket_within_the_interval() {
        let store = Store::in_bucket(Arc::new(object_store::memory::InMemory::new()));
        let mut sink = CassetteSink::open(&store, Creation::default(), Timestamps::Now, Arc::default()).await.unwrap();
        let (target, start) = (sink.target(None).unwrap(), Instant::now());
        sink.push(target, 0, Record::default()).await.unwrap();
        while sink.has_uncommitted() {
            assert!(start.elapsed() <= COMMIT_EVERY);
            tokio::time::sleep(Duration::from_secs(1)).await;
            sink.dispatch().await.unwrap();
        }
        assert_eq!(Selection::whole(store).open(&Window::default()).await.unwrap().stats().records, 1);
    }
}
