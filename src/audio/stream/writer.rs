//! Cuts sound into records, and sends them.

use std::collections::VecDeque;
use std::time::Duration;

use super::{SoundHeaders, Wrapping};
use crate::audio::Format;
use crate::batch::OwnedRecord;
use crate::pipeline::{Destination, Job, Sink, Target, Timestamps};
use crate::{Error, Result};

/// Where in a topic a stream goes, and in which shape.
#[derive(Clone, Debug, Default)]
pub(in crate::audio) struct StreamAddress {
    pub key: Option<Vec<u8>>,
    /// Without one, the key's; or with no key either, partition 0.
    pub partition: Option<i32>,
    pub wrapping: Wrapping,
}

pub(in crate::audio) struct StreamWriter {
    sink: Sink,
    address: StreamAddress,
    format: Format,
    chunk_bytes: usize,
    waiting: VecDeque<u8>,
    sent_frames: u64,
    lost_frames: u64,
    unflushed_bytes: usize,
}

impl StreamWriter {
    pub async fn open(
        destination: &Destination,
        address: StreamAddress,
        format: Format,
        chunk: Duration,
        job: &Job,
    ) -> Result<Self> {
        let sink = Sink::open(destination, timestamps_for(destination).await?, job).await?;
        let chunk_bytes = format.frames_in(chunk).max(1) as usize * format.frame_bytes();
        Ok(Self {
            sink,
            address,
            format,
            chunk_bytes,
            waiting: VecDeque::new(),
            sent_frames: 0,
            lost_frames: 0,
            unflushed_bytes: 0,
        })
    }

    /// Takes whole frames, for the next records.
    pub fn append(&mut self, pcm: &[u8]) {
        self.waiting.extend(pcm);
    }

    /// Whether enough is waiting for a record of full size.
    pub fn has_chunk(&self) -> bool {
        self.waiting.len() >= self.chunk_bytes
    }

    /// How far into the sound the next record will end.
    pub fn next_end(&self) -> Duration {
        self.format.length_of(self.sent_frames + (self.next_bytes() / self.format.frame_bytes()) as u64)
    }

    /// Makes the next record, of as much as is waiting and fits, if any is.
    pub async fn push(&mut self, timestamp_ms: i64) -> Result<()> {
        let pcm: Vec<u8> = self.waiting.drain(..self.next_bytes()).collect();
        if pcm.is_empty() {
            return Ok(());
        }
        let StreamAddress { key, partition, wrapping } = &self.address;
        let position = Some(self.sent_frames + self.lost_frames);
        let headers = SoundHeaders { format: self.format, position, is_json: *wrapping != Wrapping::None }.to_headers();
        let record =
            OwnedRecord { offset: 0, timestamp_ms, key: key.clone(), value: Some(wrapping.wrap(&pcm)), headers };
        self.unflushed_bytes += pcm.len();
        self.sent_frames += self.format.frames_of(&pcm);
        self.sink.push(None, partition.or(key.is_none().then_some(0)), record.as_record(&mut Vec::new())).await
    }

    /// Leaves a gap in the positions, which tells listeners of the loss.
    pub fn skip(&mut self, lost_frames: u64) {
        self.lost_frames += lost_frames;
    }

    /// Sends the records on their way. Call it whenever the sound pauses.
    pub async fn dispatch(&mut self) -> Result<()> {
        self.sink.dispatch().await
    }

    /// Waits for the records to leave memory, once they hold this much. A file, unlike a microphone, can wait.
    pub async fn hold_at_most(&mut self, bytes: usize) -> Result<()> {
        if self.unflushed_bytes < bytes {
            return Ok(());
        }
        self.unflushed_bytes = 0;
        self.sink.flush().await
    }

    /// The sound in the records so far.
    pub fn length(&self) -> Duration {
        self.format.length_of(self.sent_frames)
    }

    pub fn lost(&self) -> Duration {
        self.format.length_of(self.lost_frames)
    }

    /// Waits until every record is durable.
    pub async fn close(self) -> Result<()> {
        self.sink.close().await
    }

    fn next_bytes(&self) -> usize {
        self.waiting.len().min(self.chunk_bytes)
    }
}

/// Refuses a topic that would not keep the sound. Records keep their own times, unless the topic insists on its.
async fn timestamps_for(destination: &Destination) -> Result<Timestamps> {
    let Destination::Topic(cluster, name, creation) = destination else { return Ok(Timestamps::Original) };
    let targets = Target::inspect(cluster, vec![(name.as_str().into(), creation.clone())]).await?;
    if targets.iter().any(|target| target.config.has_policy("compact")) {
        let loss = format_args!("{name} is compacted, so it would keep only the last record of a stream");
        return Err(Error::failed(loss).hint("use a topic with cleanup.policy=delete"));
    }
    let overwrites = targets.iter().any(|target| target.config.get("message.timestamp.type") == Some("LogAppendTime"));
    Ok(if overwrites { Timestamps::Now } else { Timestamps::Original })
}
