//! Records topics to a cassette.

use std::time::Duration;

use crate::batch::TopicPartition;
use crate::cassette::{Cassette, Opening, Origin, Store, TopicDescription, Writer};
use crate::flow::{Job, Outcome, Position, Source, TopicFilter, Window, assignments};
use crate::kafka::{Cluster, Mark, Topic};
use crate::{Error, Result, TopicConfig};

/// Keeps a record's way from the broker to the disk under a second.
const WRITE_EVERY: Duration = Duration::from_millis(400);

/// What to record.
#[derive(Clone, Debug)]
pub struct RecordOptions {
    /// Which topics.
    pub topics: TopicFilter,
    /// Without `from`, it starts at the end, or at the beginning if there is an `until`.
    pub window: Window,
    /// Stops after this much wall time.
    pub duration: Option<Duration>,
    /// The header whose time will set the pace of playback.
    pub header_timestamp: Option<String>,
    /// How often what was recorded is made durable.
    pub seal_interval: Duration,
}

impl RecordOptions {
    /// The defaults, for these topics.
    pub fn new(topics: TopicFilter) -> Self {
        Self {
            topics,
            window: Window::default(),
            duration: None,
            header_timestamp: None,
            seal_interval: Duration::from_secs(60),
        }
    }
}

/// A recording whose starting offsets are durable: whatever is produced from now on will be on it.
pub struct Recording {
    options: RecordOptions,
    source: Source,
    writer: Writer,
    partition_count: usize,
    expected_records: Option<u64>,
}

impl Recording {
    /// Starts a cassette, or continues one from its seals.
    pub async fn start(cluster: &Cluster, store: &Store, mut options: RecordOptions) -> Result<Self> {
        let default_from = if options.window.until.is_some() { Position::Beginning } else { Position::End };
        options.window.from.get_or_insert(default_from);
        let topics = choose(cluster, &options.topics).await?;
        let configs = cluster.topic_configs(&topics.iter().map(|topic| topic.name.clone()).collect::<Vec<_>>()).await?;
        let partitions = topics.iter().flat_map(Topic::partitions).collect();
        let mut assignments = assignments(cluster, partitions, &options.window, true).await?;

        let origin = Origin {
            cluster_id: Some(cluster.id().unwrap_or_default()),
            header_timestamp: options.header_timestamp.clone(),
        };
        let (mut writer, existing) = Writer::open(store, &origin, |name| options.topics.accepts(name)).await?;
        let descriptions = topics
            .iter()
            .zip(configs)
            .map(|(topic, config)| describe(topic, config, &options.window, existing.as_ref()));
        let descriptions = descriptions.collect::<Result<Vec<_>>>()?;
        let mut openings = Vec::new();
        let beginnings = match existing.as_ref().filter(|cassette| !cassette.topics.is_empty()) {
            Some(_) => {
                let partitions: Vec<_> =
                    assignments.each.iter().map(|assignment| assignment.partition.clone()).collect();
                cluster.offsets(&partitions, Mark::Beginning).await?
            }
            None => Default::default(),
        };
        for assignment in &mut assignments.each {
            let sealed = existing
                .as_ref()
                .and_then(|cassette| track_of(cassette, &assignment.partition))
                .map(|track| track.sealed);
            let later_start = beginnings.get(&assignment.partition).copied();
            assignment.from = sealed.map(|sealed| sealed.until).or(later_start).unwrap_or(assignment.from);
            assignment.leader_epoch = sealed.and_then(|sealed| sealed.leader_epoch);
            openings.push(Opening {
                partition: assignment.partition.clone(),
                offset: assignment.from,
                is_new: sealed.is_none(),
            });
        }
        writer.begin(&descriptions, &openings).await?;

        let expected_records = assignments.offset_count().into_iter().chain(options.window.max_records).min();
        let source = Source::of_topics(cluster, assignments, options.window.max_records)?;
        Ok(Self { options, source, writer, partition_count: openings.len(), expected_records })
    }

    /// How many partitions are being recorded.
    pub fn partition_count(&self) -> usize {
        self.partition_count
    }

    /// Records to the window's end, or until it is stopped, and closes the cassette.
    pub async fn run(mut self, job: &Job) -> Result<Outcome> {
        job.counters.expect_records(self.expected_records);
        let copied = self.copy(job).await;
        // What was fetched is kept even if the fetching has failed.
        let closed = self.writer.close().await;
        copied.and(closed)?;
        let RecordOptions { window, duration, .. } = self.options;
        Ok(self.source.outcome(job, window.until.is_some() || window.max_records.is_some() || duration.is_some()))
    }

    async fn copy(&mut self, job: &Job) -> Result<()> {
        let mut end = std::pin::pin!(job.stopped_or_after(self.options.duration));
        let (mut writes, mut seals) = (every(WRITE_EVERY), every(self.options.seal_interval));
        loop {
            tokio::select! {
                biased;
                () = &mut end => return Ok(()),
                _ = writes.tick() => {
                    job.counters.set_lag(self.source.fetcher().map_or(0, |fetcher| fetcher.lag()));
                    self.writer.flush().await?;
                }
                _ = seals.tick() => {
                    self.writer.seal().await?;
                    seals.reset();
                }
                chunk = self.source.next() => {
                    let Some(chunk) = chunk? else { return Ok(()) };
                    job.counters.add(&chunk.partition, chunk.record_count(), chunk.size());
                    self.writer.append(chunk).await?;
                }
            }
        }
    }
}

fn every(period: Duration) -> tokio::time::Interval {
    let period = period.max(Duration::from_millis(1));
    let mut interval = tokio::time::interval_at(tokio::time::Instant::now() + period, period);
    interval.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    interval
}

async fn choose(cluster: &Cluster, filter: &TopicFilter) -> Result<Vec<Topic>> {
    let mut topics = if filter.names.is_empty() {
        cluster.all_topics().await?.into_iter().filter(|topic| !topic.internal).collect()
    } else {
        cluster.find_topics(&filter.names.iter().map(|name| name.as_str().into()).collect::<Vec<_>>()).await?
    };
    if let Some(name) = filter.names.iter().find(|name| !topics.iter().any(|topic| *topic.name == ***name)) {
        return Err(Error::failed(format_args!("there is no topic {name}")));
    }
    topics.retain(|topic| filter.accepts(&topic.name));
    topics.dedup_by(|a, b| a.name == b.name);
    if topics.is_empty() {
        return Err(Error::failed("no topic matches").hint("a pattern must match a whole name, as in 'orders.*'"));
    }
    Ok(topics)
}

fn describe(
    topic: &Topic,
    settings: TopicConfig,
    window: &Window,
    existing: Option<&Cassette>,
) -> Result<TopicDescription> {
    let id = topic.id.map(|id| id.to_string());
    let before = existing.and_then(|cassette| cassette.topic(&topic.name));
    if before.is_some_and(|before| before.description.id != id) {
        return Err(Error::failed(format_args!("{} was re-created since the cassette recorded it", topic.name))
            .hint("choose another cassette"));
    }
    let is_left_out = |partition: &TopicPartition| {
        !window.has_partition(partition.index) && existing.and_then(|cassette| track_of(cassette, partition)).is_none()
    };
    let left_out = topic.partitions().filter(is_left_out).map(|partition| partition.index).collect();
    Ok(TopicDescription { name: topic.name.to_string(), id, partitions: topic.partition_count(), left_out, settings })
}

fn track_of<'a>(cassette: &'a Cassette, partition: &TopicPartition) -> Option<&'a crate::cassette::Track> {
    let tracks = &cassette.topic(&partition.topic)?.tracks;
    Some(&tracks[tracks.binary_search_by_key(&partition.index, |track| track.partition().index).ok()?])
}
