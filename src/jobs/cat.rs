//! Hands out the records of a topic or a cassette, one by one.

use std::time::Duration;

use regex::bytes::Regex;

use crate::batch::{Record, TopicPartition};
use crate::pipeline::{Job, Location, Outcome, Source, Window};
use crate::{At, Result};

/// Which records to read.
#[derive(Clone, Debug, Default)]
pub struct CatOptions {
    /// Its `max_records` counts only those that `grep` lets through.
    pub window: Window,
    /// Waits for more at the end.
    pub follow: bool,
    /// Ends once all has been read, and nothing has come for this long.
    pub timeout: Option<Duration>,
    /// Only records with a match in their key or value.
    pub grep: Option<Regex>,
}

/// Takes what [`cat`] reads.
pub trait Viewer {
    /// The next record of a partition.
    fn record(&mut self, partition: &TopicPartition, record: &Record<'_>) -> Result<()>;

    /// No more records are at hand, and the next may be long in coming.
    fn pause(&mut self) -> Result<()> {
        Ok(())
    }
}

impl<F: FnMut(&TopicPartition, &Record<'_>) -> Result<()>> Viewer for F {
    fn record(&mut self, partition: &TopicPartition, record: &Record<'_>) -> Result<()> {
        self(partition, record)
    }
}

/// Shows the viewer each record, every partition's in order.
pub async fn cat(location: &Location, options: &CatOptions, viewer: &mut impl Viewer, job: &Job) -> Result<Outcome> {
    let window = Window { max_records: None, ..options.window.clone() };
    let mut source = Source::open(location, &window, options.follow, job).await?;
    let mut left = options.window.max_records.unwrap_or(u64::MAX);
    while left > 0 {
        let chunk = tokio::select! {
            biased;
            () = job.stop.cancelled() => None,
            chunk = source.next() => chunk?,
            () = job.stopped_or_after(options.timeout) => if source.is_caught_up() { None } else { continue },
        };
        let Some(chunk) = chunk else { break };
        let before = left;
        for batch in chunk.batches.iter() {
            for record in batch.unpack().at(&chunk.partition)?.records() {
                let record = record.at(&chunk.partition)?;
                let mut fields = [record.key, record.value].into_iter().flatten();
                if left > 0 && options.grep.as_ref().is_none_or(|grep| fields.any(|field| grep.is_match(field))) {
                    viewer.record(&chunk.partition, &record)?;
                    left -= 1;
                }
            }
        }
        job.counters.add(&chunk.partition, before - left, chunk.size());
        viewer.pause()?;
    }
    Ok(job.outcome(!options.follow))
}
