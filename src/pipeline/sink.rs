//! The one sink for records that are made rather than replayed: to a topic or to a cassette.

use std::sync::Arc;

use super::cassette_sink::CassetteSink;
use super::{Creation, Job, Route, Target, TopicSink};
use crate::batch::{Codec, Record, is_time, now_ms, partition_for_key};
use crate::cassette::{Stats, Store};
use crate::kafka::Cluster;
use crate::{Error, Result};

/// Records with neither key nor partition stay on one partition for this long, so that their batches are full.
const STICKY_BYTES: usize = 1 << 20;

/// Which time a record is stamped with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Timestamps {
    /// The time of sending.
    Now,
    /// The one that it came with.
    Original,
}

/// Where records are to be written.
#[derive(Clone, Debug)]
pub enum Destination {
    /// A topic of a cluster, and how to create it if it is missing and may be.
    Topic(Cluster, String, Option<Creation>),
    /// A cassette, and the shape of the topics that it gains.
    Cassette(Store, Creation),
}

enum Outlet {
    Topic(TopicSink),
    Cassette(CassetteSink),
}

pub(crate) struct Sink {
    outlet: Outlet,
    timestamps: Timestamps,
    sticky_bytes: usize,
    /// The times that the topic is known to keep.
    cleared: Option<(i64, i64)>,
}

impl Sink {
    pub async fn open(destination: &Destination, timestamps: Timestamps, job: &Job) -> Result<Self> {
        let counters = Arc::clone(&job.counters);
        let outlet = match destination {
            Destination::Topic(cluster, name, creation) => {
                let targets = Target::inspect(cluster, vec![(name.as_str().into(), creation.clone())]).await?;
                Outlet::Topic(TopicSink::open(cluster, targets, timestamps, counters, |_| Ok(())).await?)
            }
            Destination::Cassette(store, creation) => {
                Outlet::Cassette(CassetteSink::open(store, creation.clone(), counters).await?)
            }
        };
        Ok(Self { outlet, timestamps, sticky_bytes: usize::from(fastrand::u8(..)) * STICKY_BYTES, cleared: None })
    }

    /// Adds a record. Only a cassette heeds `topic`. Without a partition, the key is hashed as Java does.
    pub async fn push(&mut self, topic: Option<&str>, partition: Option<i32>, mut record: Record<'_>) -> Result<()> {
        let count = match &self.outlet {
            Outlet::Topic(sink) => sink.targets()[0].partitions,
            Outlet::Cassette(sink) => sink.partition_count(topic),
        };
        let partition = partition.or(record.key.map(|key| partition_for_key(key, count))).unwrap_or_else(|| {
            self.sticky_bytes += record.value.map_or(0, <[u8]>::len);
            (self.sticky_bytes / STICKY_BYTES % count.max(1) as usize) as i32
        });
        match &mut self.outlet {
            Outlet::Topic(sink) => {
                let target = &sink.targets()[0];
                if partition >= count {
                    return Err(Error::failed(format_args!(
                        "{} has no partition {partition}, only 0 to {}",
                        target.name,
                        count - 1
                    ))
                    .hint("use a topic with more (--create-topic --partitions N makes one)"));
                }
                if self.timestamps == Timestamps::Original {
                    check_time(target, record.timestamp_ms, &mut self.cleared)?;
                }
                sink.push(Route { target: 0, partition }, record, Codec::None, None).await
            }
            Outlet::Cassette(sink) => {
                if self.timestamps == Timestamps::Now {
                    record.timestamp_ms = now_ms();
                }
                sink.push(topic, partition, record).await
            }
        }
    }

    /// Whether [`Self::dispatch`] has work to do.
    pub fn has_pending(&self) -> bool {
        match &self.outlet {
            Outlet::Topic(sink) => sink.has_open_batches(),
            Outlet::Cassette(sink) => sink.has_unwritten(),
        }
    }

    /// Sends what was pushed on its way. Call it whenever the input pauses; it waits only while the queue is full.
    pub async fn dispatch(&mut self) -> Result<()> {
        match &mut self.outlet {
            Outlet::Topic(sink) => sink.dispatch().await,
            Outlet::Cassette(sink) => sink.dispatch().await,
        }
    }

    /// Waits until all that was pushed has left memory.
    pub async fn flush(&mut self) -> Result<()> {
        match &mut self.outlet {
            Outlet::Topic(sink) => sink.flush().await,
            Outlet::Cassette(sink) => sink.write().await,
        }
    }

    /// Waits for a failure in the background, which may never come.
    pub async fn failed(&self) -> Error {
        match &self.outlet {
            Outlet::Topic(sink) => sink.failed().await,
            Outlet::Cassette(_) => std::future::pending().await,
        }
    }

    /// Waits until every record is durable.
    pub async fn close(self) -> Result<()> {
        match self.outlet {
            Outlet::Topic(mut sink) => sink.flush().await,
            Outlet::Cassette(sink) => sink.close().await,
        }
    }
}

/// A stream's times are not known beforehand, so each that widens their range is checked as it comes.
fn check_time(target: &Target, time_ms: i64, cleared: &mut Option<(i64, i64)>) -> Result<()> {
    let (low, high) = cleared.unwrap_or((i64::MAX, i64::MIN));
    if time_ms < 0 || (low..=high).contains(&time_ms) {
        return Ok(());
    }
    let (time, now_ms) = (Some(time_ms).filter(|time_ms| is_time(*time_ms)), now_ms());
    let record =
        Stats { records: 1, earliest_ms: time, latest_ms: time, has_zero_time: time_ms == 0, ..Stats::default() };
    target.check_timestamps(&record, now_ms)?;
    *cleared = Some((low.min(time_ms), high.max(time_ms).max(now_ms)));
    Ok(())
}
