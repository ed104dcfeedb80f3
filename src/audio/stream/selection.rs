//! Which stream is meant.

use std::collections::BTreeSet;
use std::fmt;

use crate::audio::PartialFormat;
use crate::batch::{Record, TopicPartition};
use crate::pipeline::{Job, Location, Source, Window};
use crate::{At, Error, Parameter, Result};

/// How far to look for other streams before starting. One that lies further on is refused when it is reached.
const LOOK_AHEAD_BYTES: usize = 64 << 20;
const STREAMS_LISTED: usize = 20;

/// The sound to read.
#[derive(Clone, Debug)]
pub struct StreamSelection {
    /// A topic or a cassette.
    pub location: Location,
    /// Which of its records.
    pub window: Window,
    /// Only the records with this key. Without one, there must be no choice.
    pub key: Option<Vec<u8>>,
    /// The format of records that do not state theirs.
    pub format: PartialFormat,
}

/// One key on one partition.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct StreamId {
    /// The key of its records.
    pub key: Option<Vec<u8>>,
    /// Where they are.
    pub partition: TopicPartition,
}

impl StreamId {
    pub(in crate::audio) fn of(partition: &TopicPartition, record: &Record<'_>) -> Self {
        Self { key: record.key.map(Vec::from), partition: partition.clone() }
    }
}

impl fmt::Display for StreamId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.key {
            Some(key) => write!(f, "key \"{:.60}\" on {}", String::from_utf8_lossy(key), self.partition),
            None => write!(f, "no key on {}", self.partition),
        }
    }
}

/// Whether a record has something to play, and the key that is asked for.
pub(super) fn is_wanted(record: &Record<'_>, key: Option<&[u8]>) -> bool {
    record.value.is_some_and(|value| !value.is_empty()) && key.is_none_or(|key| record.key == Some(key))
}

impl StreamSelection {
    /// Fails, with a list, if the start of the window holds more than one stream.
    pub(super) async fn check_one_stream(&self) -> Result<()> {
        let mut source = Source::open(&self.location, &self.window, false, &Job::default()).await?;
        let (mut streams, mut read_bytes) = (BTreeSet::new(), 0);
        while read_bytes < LOOK_AHEAD_BYTES
            && streams.len() <= STREAMS_LISTED
            && let Some(chunk) = source.next().await?
        {
            for batch in &chunk.batches {
                let records = batch.unpack().at(&chunk.partition)?;
                read_bytes += records.size();
                for record in records.records() {
                    let record = record.at(&chunk.partition)?;
                    if streams.len() <= STREAMS_LISTED && is_wanted(&record, self.key.as_deref()) {
                        streams.insert(StreamId::of(&chunk.partition, &record));
                    }
                }
            }
        }
        if streams.len() > 1 { Err(several(&Vec::from_iter(streams))) } else { Ok(()) }
    }

    pub(in crate::audio) fn no_sound(&self) -> Error {
        let place = match &self.location {
            Location::Topic(_, name) => name.clone(),
            Location::Cassette(cassette) => cassette.store.to_string(),
        };
        let with_key = self.key.as_ref().map(|key| format!(" with the key \"{}\"", String::from_utf8_lossy(key)));
        let Window { from, until, partitions, max_records } = &self.window;
        let is_whole = from.is_none() && until.is_none() && partitions.is_empty() && max_records.is_none();
        let within = if is_whole { "" } else { " in this window" };
        Error::failed(format_args!("{place} has no sound{}{within}", with_key.unwrap_or_default()))
    }
}

pub(super) fn several(streams: &[StreamId]) -> Error {
    let listed: Vec<_> = streams.iter().take(STREAMS_LISTED).map(StreamId::to_string).collect();
    let more = if streams.len() > STREAMS_LISTED { ", and more" } else { "" };
    let differ = |by: fn(&StreamId, &StreamId) -> bool| streams.windows(2).any(|pair| by(&pair[0], &pair[1]));
    let parameter = match (differ(|a, b| a.key != b.key), differ(|a, b| a.partition.topic != b.partition.topic)) {
        (true, _) => Parameter::Key,
        (false, true) => Parameter::Include,
        (false, false) => Parameter::Partition,
    };
    Error::usage(format_args!("there are several streams: {}{more}", listed.join(", ")))
        .hint_with("choose one", parameter)
}
