//! Compares restored topics with their cassette, record by record.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use super::plan::target_names;
use crate::batch::{Chunk, Record, TopicPartition, Unpacked};
use crate::cassette::{Cassette, PartitionReader, RecordedPartition};
use crate::kafka::{Assignment, Cluster, Fetcher, OffsetSpec};
use crate::pipeline::{Job, Target, TopicMap};
use crate::{At, Error, Result};

/// What some offsets of a partition should hold.
pub(super) struct Expected {
    partition: TopicPartition,
    offsets: Range<i64>,
    reader: PartitionReader,
    records: u64,
    seen: u64,
    /// Whether the log cleaner may have taken records out since the restore.
    may_be_compacted: bool,
}

/// Fails at the first difference, and names it. Told to stop, it returns with the rest unread.
pub async fn compare(cluster: &Cluster, cassette: &Cassette, map: &TopicMap, job: &Job) -> Result<()> {
    let names = target_names(cassette, map)?;
    let found = cluster.find_topics(&names).await?;
    if let Some(name) = names.iter().find(|name| !found.iter().any(|topic| topic.name == **name)) {
        return Err(Error::failed(format_args!("there is no topic {name}")).hint("give the restore's --topic-map"));
    }
    let targets = Target::inspect(cluster, names.into_iter().map(|name| (name, None)).collect()).await?;
    let mut pairs = Vec::new();
    for (topic, target) in cassette.topics.iter().zip(&targets) {
        if target.partitions < topic.description.partitions {
            let (name, has, needs) = (&target.name, target.partitions, topic.description.partitions);
            return Err(Error::failed(format_args!(
                "{name} has too few partitions: {has}, and the cassette has {needs}"
            )));
        }
        // The recorded topic itself has the tape's own gaps, so there a gap says nothing of what is missing.
        let may_be_compacted = target.config.has_policy("compact") && target.id != topic.description.id;
        pairs.extend(
            topic.partitions.iter().map(|track| (target.partition(track.partition().index), track, may_be_compacted)),
        );
    }

    let partitions: Vec<_> = pairs.iter().map(|(partition, ..)| partition.clone()).collect();
    let (starts, ends) = (
        cluster.offsets(&partitions, OffsetSpec::Beginning).await?,
        cluster.offsets(&partitions, OffsetSpec::StableEnd).await?,
    );
    let expected = pairs.into_iter().map(|(partition, track, may_be_compacted)| {
        let [start, end] = [&starts, &ends].map(|offsets| offsets.get(&partition).copied().unwrap_or(0));
        Expected::new(partition, start..end, Arc::clone(track), may_be_compacted)
    });
    let count = |chunk: &Chunk| job.counters.add(&chunk.partition, chunk.record_count(), chunk.size());
    job.stop.run_until_cancelled(read_against(cluster, expected.collect(), count)).await.unwrap_or(Ok(()))
}

pub(super) async fn read_against(cluster: &Cluster, expected: Vec<Expected>, on_chunk: impl Fn(&Chunk)) -> Result<()> {
    let mut fetcher = Fetcher::new(cluster);
    for Expected { partition, offsets, .. } in &expected {
        fetcher.assign(Assignment {
            partition: partition.clone(),
            from: offsets.start,
            until: Some(offsets.end),
            leader_epoch: None,
        })?;
    }
    let mut expected: HashMap<_, _> = expected.into_iter().map(|one| (one.partition.clone(), one)).collect();
    while let Some(chunk) = fetcher.next_or_fail().await? {
        if let Some(loss) = &chunk.loss {
            return Err(Error::failed(loss).at(&chunk.partition));
        }
        if let Some(one) = expected.get_mut(&chunk.partition) {
            one.check(&chunk).await.at(&chunk.partition)?;
        }
        on_chunk(&chunk);
    }
    match expected.values().filter(|one| one.seen < one.records).min_by_key(|one| &one.partition) {
        Some(Expected { partition, seen, records, .. }) => {
            Err(Error::failed(format_args!("{partition}: only {seen} of the cassette's {records} records are there")))
        }
        None => Ok(()),
    }
}

impl Expected {
    pub fn new(
        partition: TopicPartition,
        offsets: Range<i64>,
        track: Arc<RecordedPartition>,
        may_be_compacted: bool,
    ) -> Self {
        Self {
            partition,
            offsets,
            records: track.stats().records,
            reader: PartitionReader::new(track),
            seen: 0,
            may_be_compacted,
        }
    }

    /// Nothing of the tape is kept between chunks, so that thousands of partitions can be compared at once.
    async fn check(&mut self, chunk: &Chunk) -> Result<()> {
        let mut tape = Unwound::default();
        for batch in &chunk.batches {
            for record in batch.unpack()?.records() {
                let record = record?;
                while self.may_be_compacted && self.seen < record.offset.unsigned_abs().min(self.records) {
                    tape.next(&mut self.reader).await?;
                    self.seen += 1;
                }
                let wanted = tape.next(&mut self.reader).await?;
                check_same(&record, wanted.as_ref()).at(format_args!("offset {}", record.offset))?;
                self.seen += 1;
            }
        }
        if let Some(last) = tape.present.records().next() {
            self.reader.seek(last?.offset + 1);
        }
        Ok(())
    }
}

/// A stretch of tape that has been read. The record last handed out is the first of `present`.
#[derive(Default)]
struct Unwound {
    present: Unpacked,
    ahead: VecDeque<crate::batch::Batch>,
}

impl Unwound {
    async fn next(&mut self, reader: &mut PartitionReader) -> Result<Option<Record<'_>>> {
        self.present.drop_first();
        while self.present.size() == 0 {
            if let Some(batch) = self.ahead.pop_front() {
                self.present = batch.unpack()?;
            } else if let Some((_, read)) = reader.advance(0).await? {
                self.ahead = read.await?.batches.into();
            } else {
                return Ok(None);
            }
        }
        self.present.records().next().transpose()
    }
}

fn check_same(found: &Record<'_>, wanted: Option<&Record<'_>>) -> Result<()> {
    let wanted = wanted.ok_or_else(|| Error::failed("the record is not on the cassette, which ends before it"))?;
    let differences = [
        ("key", found.key != wanted.key),
        ("value", found.value != wanted.value),
        ("timestamp", found.timestamp_ms != wanted.timestamp_ms),
        ("headers", !found.headers.iter().eq(wanted.headers.iter())),
    ];
    let fields: Vec<_> = differences.into_iter().filter_map(|(field, differs)| differs.then_some(field)).collect();
    if fields.is_empty() {
        return Ok(());
    }
    let (offset, fields) = (wanted.offset, fields.join(", "));
    Err(Error::failed(format_args!("the record differs from the cassette's at offset {offset}, in its {fields}")))
}
