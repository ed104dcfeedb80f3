//! Sends an audio file to a topic or a cassette.

use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until, timeout};

use super::convert::Converter;
use super::stream::{StreamAddress, StreamWriter};
use super::{AudioInput, Format, PartialFormat, SoundReport, file};
use crate::batch::now_ms;
use crate::pipeline::{Destination, Job};
use crate::{At, Error, Result};

/// Small, so that even a steep rise in the rate makes no large piece.
const PIECE_FRAMES: usize = 4096;
const PIECES_AHEAD: usize = 16;
/// Less than a minute of any common sound, so that a long file takes no more memory than a short one.
const HELD_BYTES: usize = 2 << 20;
/// How long records wait for more sound to share their batch.
const LINGER: Duration = Duration::from_millis(5);

type Decoded = Result<(Format, Vec<u8>)>;

/// How to import.
#[derive(Clone, Debug)]
pub struct ImportOptions {
    /// The key of the records.
    pub key: Option<Vec<u8>>,
    /// What to convert the file to. For raw PCM, what it holds.
    pub format: PartialFormat,
    /// The sound in one record.
    pub chunk: Duration,
    /// Whether each record waits until its sound has passed.
    pub real_time: bool,
}

/// Sends all of a file. If it turns out to be damaged, the sound before the damage is delivered.
pub async fn import(
    input: &AudioInput,
    destination: &Destination,
    options: &ImportOptions,
    job: &Job,
) -> Result<SoundReport> {
    let mut pieces = decode_in_background(input.clone(), options.format)?;
    let first =
        async { pieces.recv().await.unwrap_or_else(|| Err(Error::failed("the file holds no sound").at(input))) };
    let (format, pcm) = job.unless_stopped(first).await?;

    let address = StreamAddress { key: options.key.clone(), ..StreamAddress::default() };
    let mut writer = StreamWriter::open(destination, address, format, options.chunk, job).await?;
    writer.append(&pcm);
    let clock = RecordClock {
        started: options.real_time.then(Instant::now),
        cassette_start_ms: matches!(destination, Destination::Cassette(..)).then(now_ms),
    };
    let sent = forward(&mut pieces, &mut writer, &clock, job).await;
    let length = writer.length();
    writer.close().await?;
    sent.map_err(|error| error.hint(format_args!("the first {:.3} s were sent", length.as_secs_f64())))?;
    Ok(SoundReport { outcome: job.outcome(true), format, length, lost: Duration::ZERO, repairs: None })
}

struct RecordClock {
    /// Set if records are to wait for their time.
    started: Option<Instant>,
    /// On a cassette, records are stamped by their place in the sound, so that `play` finds their rhythm. A topic
    /// might refuse times in the future.
    cassette_start_ms: Option<i64>,
}

impl RecordClock {
    async fn push_when_due(&self, writer: &mut StreamWriter, job: &Job) -> Result<()> {
        let end = writer.next_end();
        if let Some(started) = self.started {
            writer.dispatch().await?;
            job.stop.run_until_cancelled(sleep_until(started + end)).await;
        }
        writer.push(self.cassette_start_ms.map_or_else(now_ms, |start_ms| start_ms + end.as_millis() as i64)).await
    }
}

async fn forward(
    pieces: &mut mpsc::Receiver<Decoded>,
    writer: &mut StreamWriter,
    clock: &RecordClock,
    job: &Job,
) -> Result<()> {
    while !job.stop.is_cancelled() {
        if writer.has_chunk() {
            clock.push_when_due(writer, job).await?;
            writer.hold_at_most(HELD_BYTES).await?;
            continue;
        }
        match timeout(LINGER, pieces.recv()).await {
            Ok(Some(Ok((_, pcm)))) => writer.append(&pcm),
            Ok(end) => return clock.push_when_due(writer, job).await.and(end.transpose().map(drop)),
            Err(_) => writer.dispatch().await?,
        }
    }
    Ok(())
}

/// A read of a pipe cannot be called off, so it gets a thread that nobody waits for.
fn decode_in_background(input: AudioInput, named: PartialFormat) -> Result<mpsc::Receiver<Decoded>> {
    let (sender, pieces) = mpsc::channel(PIECES_AHEAD);
    std::thread::Builder::new().spawn(move || {
        // If a decoder panics, the end of its pieces must not pass for the end of the file.
        let decoded = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| decode(&input, named, &sender)));
        if let Err(error) = decoded.unwrap_or_else(|_| Err(Error::failed("the file is damaged"))).at(&input) {
            let _ = sender.blocking_send(Err(error));
        }
    })?;
    Ok(pieces)
}

fn decode(input: &AudioInput, named: PartialFormat, pieces: &mpsc::Sender<Decoded>) -> Result<()> {
    let send = |format, pcm: Vec<u8>| match pcm.is_empty() {
        true => Ok(()),
        false => pieces.blocking_send(Ok((format, pcm))).map_err(Error::failed),
    };
    let mut converter = None;
    let decoded = file::decode(input, named, &mut |format, pcm| {
        let converter = match &mut converter {
            Some(converter) => converter,
            None => converter.insert(Converter::new(format, named.over(format)?)?),
        };
        pcm.chunks(PIECE_FRAMES * format.frame_bytes())
            .try_for_each(|pcm| send(converter.output(), converter.convert(pcm)?))
    });
    let flushed = converter.map_or(Ok(()), |converter| send(converter.output(), converter.finish()?));
    decoded.and(flushed)
}
