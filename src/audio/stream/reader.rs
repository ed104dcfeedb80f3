//! Reads sound from a source, a record at a time.

use std::collections::VecDeque;
use std::time::Duration;

use super::assembler::{Assembler, Sound};
use super::selection::{is_wanted, several};
use super::subscription::Subscription;
use super::{StreamId, StreamSelection};
use crate::audio::PartialFormat;
use crate::batch::{Batch, TopicPartition, Unpacked};
use crate::kafka::Cluster;
use crate::pipeline::{Job, Outcome, Position, Source, TopicFilter, Window};
use crate::{At, Result};

enum ReadScope {
    /// One stream: the first that has the key, if one is asked for. A second is an error.
    Single { key: Option<Vec<u8>>, found: Option<StreamId> },
    /// Whatever comes, in the order that it comes.
    Everything(Subscription),
}

pub(in crate::audio) struct StreamReader {
    source: Source,
    scope: ReadScope,
    assembler: Assembler,
    batches: VecDeque<(TopicPartition, Batch)>,
    /// What is left of the batch that is being read.
    unpacked: Option<(TopicPartition, Unpacked)>,
    /// Only the records of the chosen stream count against the limit.
    records_left: u64,
    job: Job,
}

impl StreamReader {
    /// Reads one stream.
    pub async fn open(selection: &StreamSelection, follow: bool, job: &Job) -> Result<Self> {
        selection.format.or_default()?;
        let source =
            Source::open(&selection.location, &Window { max_records: None, ..selection.window.clone() }, follow, job)
                .await?;
        if selection.window.from != Some(Position::End) {
            selection.check_one_stream().await?;
        }
        let scope = ReadScope::Single { key: selection.key.clone(), found: None };
        let records_left = selection.window.max_records.unwrap_or(u64::MAX);
        Ok(Self { records_left, ..Self::new(source, scope, Assembler::new(selection.format, false), job) })
    }

    /// Reads all of some topics, without end.
    pub async fn subscribe(
        cluster: &Cluster,
        topics: TopicFilter,
        from: Position,
        format: PartialFormat,
        expects_json: bool,
        job: &Job,
    ) -> Result<Self> {
        let (subscription, source) = Subscription::open(cluster, topics, from, job).await?;
        Ok(Self::new(source, ReadScope::Everything(subscription), Assembler::new(format, expects_json), job))
    }

    fn new(source: Source, scope: ReadScope, assembler: Assembler, job: &Job) -> Self {
        Self {
            source,
            scope,
            assembler,
            batches: VecDeque::new(),
            unpacked: None,
            records_left: u64::MAX,
            job: job.clone(),
        }
    }

    /// The sound of the next record that has any, or nothing at the end.
    pub async fn next(&mut self) -> Result<Option<Sound>> {
        loop {
            if let Some(sound) = self.next_in_batch()? {
                return Ok(Some(sound));
            }
            if self.records_left == 0 {
                return Ok(None);
            }
            if let Some((partition, batch)) = self.batches.pop_front() {
                let records = batch.unpack().at(&partition)?;
                self.unpacked = Some((partition, records));
                continue;
            }
            let chunk = match &mut self.scope {
                ReadScope::Single { .. } => self.source.next().await?,
                ReadScope::Everything(subscription) => Some(subscription.next(&mut self.source).await?),
            };
            let Some(chunk) = chunk else { return Ok(None) };
            self.batches.extend(chunk.batches.into_iter().map(|batch| (chunk.partition.clone(), batch)));
        }
    }

    fn next_in_batch(&mut self) -> Result<Option<Sound>> {
        let Some((partition, records)) = &mut self.unpacked else { return Ok(None) };
        while self.records_left > 0
            && let Some(record) = records.records().next().transpose().at(&partition)?
        {
            let is_ours = match &mut self.scope {
                ReadScope::Single { key, found } if is_wanted(&record, key.as_deref()) => {
                    let stream = StreamId::of(partition, &record);
                    let first = found.get_or_insert_with(|| stream.clone());
                    if *first != stream {
                        return Err(several(&[first.clone(), stream]));
                    }
                    true
                }
                ReadScope::Single { .. } => false,
                ReadScope::Everything(_) => is_wanted(&record, None),
            };
            let sound = is_ours.then(|| self.assembler.take(partition, &record)).transpose();
            let sound = sound.at(format_args!("{partition}: offset {}", record.offset))?;
            self.job.counters.add(partition, is_ours.into(), sound.as_ref().map_or(0, |sound| sound.pcm.len()));
            records.drop_first();
            self.records_left -= u64::from(is_ours);
            if let Some(sound) = sound.filter(|sound| !sound.pcm.is_empty()) {
                return Ok(Some(sound));
            }
        }
        Ok(None)
    }

    /// The outcome, and how much sound the stream lacked.
    pub fn finish(self, bounded: bool) -> (Outcome, Duration) {
        let outcome = self.job.outcome(bounded);
        if bounded && self.assembler.is_inside_frame() {
            tracing::warn!("the sound ends inside a frame, which was left out; is its format right?");
        }
        (outcome, self.assembler.lost())
    }
}
