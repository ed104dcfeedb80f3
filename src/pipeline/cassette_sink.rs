//! Takes records straight to a cassette, with no broker in between.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Counters, Creation};
use crate::batch::{BatchBuilder, Chunk, Codec, Record, TopicPartition};
use crate::cassette::{Opening, Origin, RecordedTopic, Store, TopicDescription, Writer};
use crate::topic::check_partition_count;
use crate::{Result, TopicConfig, check_topic_name};

const BATCH_BYTES: usize = 64 << 10;
const OPEN_BYTES: usize = 8 << 20;
/// Keeps a record's way to the disk under a second.
const WRITE_EVERY: Duration = Duration::from_millis(400);
const SEAL_EVERY: Duration = Duration::from_secs(60);

struct OpenTrack {
    builder: BatchBuilder,
    next_offset: i64,
}

impl OpenTrack {
    fn at(next_offset: i64) -> Self {
        Self { builder: BatchBuilder::default(), next_offset }
    }
}

struct OpenTopic {
    name: Arc<str>,
    settings: TopicConfig,
    tracks: Vec<OpenTrack>,
}

pub(crate) struct CassetteSink {
    writer: Writer,
    topics: BTreeMap<String, OpenTopic>,
    /// The topic of records that name none.
    default_topic: String,
    /// The least partition count of a new topic.
    partitions: i32,
    config: BTreeMap<String, String>,
    open_bytes: usize,
    written_at: Instant,
    sealed_at: Instant,
    unwritten: bool,
    counters: Arc<Counters>,
}

impl CassetteSink {
    /// Starts a cassette, or adds to the end of one that was made this way.
    pub async fn open(store: &Store, creation: Creation, counters: Arc<Counters>) -> Result<Self> {
        let (mut writer, existing) = Writer::open(store, &Origin::default()).await?;
        let mut topics = BTreeMap::new();
        for RecordedTopic { description, partitions: tracks, .. } in
            existing.into_iter().flat_map(|cassette| cassette.topics)
        {
            for track in &tracks {
                writer.resume(track).await?;
            }
            let tracks = tracks.iter().map(|track| OpenTrack::at(track.offsets.end)).collect();
            let (name, settings) = (description.name.as_str().into(), description.settings);
            topics.insert(description.name, OpenTopic { name, settings, tracks });
        }
        writer.announce().await?;
        let sole_topic = topics.keys().next().filter(|_| topics.len() == 1).cloned();
        let default_topic = sole_topic.unwrap_or_else(|| topic_named_after(store));
        let (now, partitions) = (Instant::now(), creation.partitions.unwrap_or(1));
        Ok(Self {
            writer,
            topics,
            default_topic,
            partitions,
            config: creation.config,
            open_bytes: 0,
            written_at: now,
            sealed_at: now,
            unwritten: false,
            counters,
        })
    }

    /// How many partitions the topic has, or will start with.
    pub fn partition_count(&self, topic: Option<&str>) -> i32 {
        self.topics.get(topic.unwrap_or(&self.default_topic)).map_or(self.partitions, |topic| topic.tracks.len() as i32)
    }

    /// Adds a record at its partition's next offset. The topic grows to have the partition.
    pub async fn push(&mut self, topic: Option<&str>, index: i32, record: Record<'_>) -> Result<()> {
        let has_track = |open: &OpenTopic| (index as usize) < open.tracks.len();
        if !self.topics.get(topic.unwrap_or(&self.default_topic)).is_some_and(has_track) {
            self.grow(topic.unwrap_or(&self.default_topic).to_owned(), index.saturating_add(1)).await?;
        }
        let Some(open) = self.topics.get_mut(topic.unwrap_or(&self.default_topic)) else { return Ok(()) };
        let track = &mut open.tracks[index as usize];
        if !track.builder.has_room(&record, BATCH_BYTES) {
            close_batch(&open.name, index, track, &mut self.writer, &self.counters).await?;
        }
        let size = track.builder.size();
        track.builder.push_at_offset(&Record { offset: track.next_offset, ..record })?;
        track.next_offset += 1;
        self.open_bytes += track.builder.size() - size;
        self.unwritten = true;
        if self.open_bytes >= OPEN_BYTES { self.write().await } else { Ok(()) }
    }

    pub fn has_unwritten(&self) -> bool {
        self.unwritten
    }

    /// Writes and seals, if it is time to. Calling it often makes no small blocks.
    pub async fn dispatch(&mut self) -> Result<()> {
        if self.written_at.elapsed() >= WRITE_EVERY {
            self.write().await?;
        }
        if self.sealed_at.elapsed() >= SEAL_EVERY {
            self.sealed_at = Instant::now();
            self.writer.seal().await?;
        }
        Ok(())
    }

    pub async fn close(mut self) -> Result<()> {
        if self.topics.is_empty() {
            self.grow(self.default_topic.clone(), 1).await?;
        }
        self.write().await?;
        self.writer.close().await
    }

    pub async fn write(&mut self) -> Result<()> {
        for topic in self.topics.values_mut() {
            for (index, track) in (0..).zip(&mut topic.tracks) {
                close_batch(&topic.name, index, track, &mut self.writer, &self.counters).await?;
            }
        }
        (self.open_bytes, self.unwritten, self.written_at) = (0, false, Instant::now());
        self.writer.flush().await
    }

    async fn grow(&mut self, name: String, least_partitions: i32) -> Result<()> {
        check_topic_name(&name).map_err(crate::Error::failed)?;
        let partitions = least_partitions.max(self.partitions);
        check_partition_count(partitions as usize)?;
        let topic = self.topics.entry(name.clone()).or_insert_with(|| OpenTopic {
            name: name.as_str().into(),
            settings: TopicConfig { values: self.config.clone(), overridden: self.config.keys().cloned().collect() },
            tracks: Vec::new(),
        });
        let added =
            (topic.tracks.len() as i32..partitions).map(|index| TopicPartition::new(Arc::clone(&topic.name), index));
        let openings: Vec<_> = added.map(|partition| Opening { partition, offset: 0 }).collect();
        let description =
            TopicDescription { name, partitions, settings: topic.settings.clone(), ..TopicDescription::default() };
        self.writer.begin(&[description], &openings).await?;
        topic.tracks.resize_with(partitions as usize, || OpenTrack::at(0));
        Ok(())
    }
}

async fn close_batch(
    topic: &Arc<str>,
    index: i32,
    track: &mut OpenTrack,
    writer: &mut Writer,
    counters: &Counters,
) -> Result<()> {
    let Some(batch) = track.builder.finish(Codec::None)? else { return Ok(()) };
    let chunk = Chunk::new(TopicPartition::new(Arc::clone(topic), index), vec![batch], track.next_offset);
    counters.add(&chunk.partition, chunk.record_count(), chunk.size());
    writer.append(chunk).await
}

fn topic_named_after(store: &Store) -> String {
    Some(store.name()).filter(|name| check_topic_name(name).is_ok()).unwrap_or_else(|| "records".to_owned())
}
