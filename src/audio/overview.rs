//! What sound a cassette holds, from a small part of it.

use std::sync::Arc;
use std::time::Duration;

use futures::TryFutureExt;
use futures::future::try_join_all;

use super::stream::{FORMAT_HEADER, SoundHeaders};
use super::{Format, StreamId};
use crate::batch::{Chunk, Record};
use crate::cassette::{Cassette, RecordedPartition};
use crate::pipeline::{Job, Source};
use crate::{At, Result};

/// A longer partition is sampled: a few records for each column of the waveform.
const WHOLE_PARTITION_BYTES: u64 = 16 << 20;
const SAMPLE_RECORDS: i64 = 8;
const MAX_STREAMS: usize = 10;

/// One stream of a cassette, in one format.
#[derive(Clone, Debug)]
pub struct Overview {
    /// Which stream.
    pub stream: StreamId,
    /// Its format.
    pub format: Format,
    /// How long it is.
    pub length: Duration,
    /// Whether only a sample was read, which makes the length an estimate.
    pub sampled: bool,
    /// Its loudest samples from start to end, with full scale at 1.
    pub waveform: Vec<f64>,
}

/// The first few streams, with waveforms of up to `columns`. A partition that does not start with sound is not read.
pub async fn overviews(cassette: &Cassette, columns: usize) -> Result<Vec<Overview>> {
    let mut all = Vec::new();
    let has_sound =
        |partition: &&Arc<RecordedPartition>| partition.header_names.iter().any(|name| name == FORMAT_HEADER);
    for partition in cassette.partitions().filter(has_sound).take(MAX_STREAMS) {
        all.extend(of_partition(partition, columns).await?);
    }
    all.truncate(MAX_STREAMS);
    Ok(all)
}

async fn of_partition(partition: &Arc<RecordedPartition>, columns: usize) -> Result<Vec<Overview>> {
    let (stats, offsets) = (partition.stats(), partition.offsets.clone());
    let (sampled, mut parts) = (stats.bytes > WHOLE_PARTITION_BYTES, vec![Arc::clone(partition)]);
    if sampled {
        let stride = ((offsets.end - offsets.start) / columns.max(1) as i64).max(1);
        let part = |start| partition.narrowed(start..start + stride.min(SAMPLE_RECORDS)).map_ok(Arc::new);
        parts = try_join_all(offsets.step_by(stride as usize).map(part)).await?;
    }
    let (mut source, mut found, mut read_records) =
        (Source::of_partitions(parts, 1, None, &Job::default()), Vec::new(), 0);
    while let Some(chunk) = source.next().await? {
        add_records(&chunk, &mut found).at(&chunk.partition)?;
        if found.is_empty() {
            break;
        }
        read_records += chunk.record_count();
    }
    for overview in &mut found {
        if sampled {
            overview.length = overview.length.mul_f64(stats.records as f64 / read_records as f64);
        }
        (overview.sampled, overview.waveform) = (sampled, loudest_of_each(&overview.waveform, columns));
    }
    Ok(found)
}

/// Adds each record of sound to its stream, with its peak at the end of the waveform.
fn add_records(chunk: &Chunk, found: &mut Vec<Overview>) -> Result<()> {
    for batch in &chunk.batches {
        for record in batch.unpack()?.records() {
            let record = record?;
            let Some((format, frames, peak)) = measure(&record) else { continue };
            let stream = StreamId::of(&chunk.partition, &record);
            let length = format.length_of(frames);
            if let Some(known) = found.iter_mut().find(|known| known.stream == stream && known.format == format) {
                known.length += length;
                known.waveform.push(peak);
            } else if found.len() < MAX_STREAMS {
                found.push(Overview { stream, format, length, sampled: false, waveform: vec![peak] });
            }
        }
    }
    Ok(())
}

/// A record's format, frames and peak. One that does not say that it is sound, in a way that we know, has none.
fn measure(record: &Record<'_>) -> Option<(Format, u64, f64)> {
    let label = SoundHeaders::from_headers(record.headers).ok()??;
    let pcm = label.pcm_of(record.value?).ok()?;
    Some((label.format, label.format.frames_of(&pcm), label.format.encoding.peak(&pcm).min(1.0)))
}

fn loudest_of_each(peaks: &[f64], columns: usize) -> Vec<f64> {
    let columns = columns.min(peaks.len());
    let share = |column: usize| &peaks[column * peaks.len() / columns..(column + 1) * peaks.len() / columns];
    (0..columns).map(|column| share(column).iter().copied().fold(0.0, f64::max)).collect()
}
