//! The one source: chunks of whole batches, from topics or from a cassette.

use std::sync::Arc;

use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt, TryStreamExt};

use super::assignments::{Assignments, Closing, assignments, next_fetched};
use super::{Job, Selection, Window};
use crate::batch::{Chunk, first_records};
use crate::cassette::{Cassette, PartitionReader, RecordedPartition};
use crate::kafka::{Cluster, Fetcher};
use crate::{At, Error, Result};

/// What a cassette's reads ask for, and how many may be under way.
const READ_BYTES: usize = 512 << 10;
const READS_AT_ONCE: usize = 16;
const TRACKS_ABREAST: usize = 48;

/// Where records are to be read.
#[derive(Clone, Debug)]
pub enum Location {
    /// A topic of a cluster.
    Topic(Cluster, String),
    /// A cassette.
    Cassette(Selection),
}

enum Feed {
    Topics(Box<Fetcher>),
    Cassette(BoxStream<'static, Result<Chunk>>),
}

/// Each partition's chunks come in order. Between partitions there is none.
pub(crate) struct Source {
    feed: Feed,
    records_left: Option<u64>,
    closing: Option<Closing>,
    job: Job,
}

impl Source {
    /// Reads the window, from the beginning unless it says otherwise. With `follow`, a topic has no end but the window's.
    pub async fn open(location: &Location, window: &Window, follow: bool, job: &Job) -> Result<Self> {
        match location {
            Location::Topic(cluster, name) => {
                let partitions = cluster.topic(name).await?.partitions().collect();
                Self::of_topics(
                    cluster,
                    assignments(cluster, partitions, window, follow).await?,
                    window.max_records,
                    job,
                )
            }
            Location::Cassette(_) if follow => Err(Error::usage("only a topic can be followed, not a cassette")),
            Location::Cassette(tape) => Ok(Self::in_order(&tape.open(window).await?, window.max_records, job)),
        }
    }

    pub fn of_topics(cluster: &Cluster, assignments: Assignments, max_records: Option<u64>, job: &Job) -> Result<Self> {
        let Assignments { each, closing } = assignments;
        let mut fetcher = Box::new(Fetcher::new(cluster));
        each.into_iter().try_for_each(|assignment| fetcher.assign(assignment))?;
        Ok(Self { feed: Feed::Topics(fetcher), records_left: max_records, closing, job: job.clone() })
    }

    /// Takes one track after another.
    pub fn in_order(cassette: &Cassette, max_records: Option<u64>, job: &Job) -> Self {
        Self::of_cassette(cassette, 1, max_records, job)
    }

    /// Takes many tracks in turns, which is what keeps a producer's requests full.
    pub fn abreast(cassette: &Cassette, max_records: Option<u64>, job: &Job) -> Self {
        Self::of_cassette(cassette, TRACKS_ABREAST, max_records, job)
    }

    fn of_cassette(cassette: &Cassette, abreast: usize, max_records: Option<u64>, job: &Job) -> Self {
        let tracks: Vec<_> = cassette.partitions().filter(|track| track.stats().records > 0).cloned().collect();
        let ahead = READS_AT_ONCE.div_ceil(abreast.min(tracks.len()).max(1));
        let chunks = stream::iter(tracks).flat_map_unordered(abreast, move |track| read_ahead(track, ahead));
        cassette.losses().into_iter().for_each(|(partition, loss)| job.report_loss(&partition, loss));
        Self { feed: Feed::Cassette(chunks.boxed()), records_left: max_records, closing: None, job: job.clone() }
    }

    /// The next chunk, or nothing at the end. Its loss or failure has been reported to the job. Cancel-safe.
    pub async fn next(&mut self) -> Result<Option<Chunk>> {
        let Some(chunk) = self.next_unreported().await? else { return Ok(None) };
        chunk.loss.iter().for_each(|loss| self.job.report_loss(&chunk.partition, loss.clone()));
        chunk.failure.iter().for_each(|failure| self.job.report_failure(failure.clone()));
        Ok(Some(chunk))
    }

    /// As [`Self::next`], for a caller that decides itself what is a loss or a failure.
    pub async fn next_unreported(&mut self) -> Result<Option<Chunk>> {
        if self.records_left == Some(0) {
            return Ok(None);
        }
        let next = match &mut self.feed {
            Feed::Cassette(chunks) => chunks.try_next().await?,
            Feed::Topics(fetcher) => next_fetched(fetcher, &mut self.closing).await?,
        };
        let Some(mut chunk) = next else { return Ok(None) };
        if let Some(left) = &mut self.records_left {
            if chunk.record_count() > *left {
                chunk.batches = first_records(chunk.batches, *left).at(&chunk.partition)?;
                chunk.next_offset = chunk.batches.last().map_or(chunk.next_offset, |batch| batch.offsets().end);
                chunk.leader_epoch = None;
            }
            *left -= chunk.record_count();
        }
        Ok(Some(chunk))
    }

    /// Whether waiting for the next chunk means waiting for new records, and not for a slow or throttled read.
    pub fn is_caught_up(&self) -> bool {
        matches!(&self.feed, Feed::Topics(fetcher) if fetcher.is_caught_up())
    }

    /// The remaining chunks.
    pub fn into_stream(self) -> impl Stream<Item = Result<Chunk>> + Send {
        stream::try_unfold(self, |mut source| async { Ok(source.next().await?.map(|chunk| (chunk, source))) })
    }

    /// The fetcher behind a source of topics, whose partitions may be changed as it runs.
    pub fn fetcher(&mut self) -> Option<&mut Fetcher> {
        match &mut self.feed {
            Feed::Topics(fetcher) => Some(fetcher),
            Feed::Cassette(_) => None,
        }
    }
}

fn read_ahead(track: Arc<RecordedPartition>, ahead: usize) -> BoxStream<'static, Result<Chunk>> {
    let reads = stream::try_unfold(PartitionReader::new(track), |mut reader| async move {
        Ok(reader.advance(READ_BYTES).await?.map(|read| (read, reader)))
    });
    reads.map_ok(|read| async { tokio::spawn(read).await? }).try_buffered(ahead).boxed()
}
