//! Records a microphone to a topic or a cassette.

use std::time::Duration;

use super::device::{Captured, Microphone};
use super::stream::{StreamAddress, StreamWriter};
use super::{Format, Meter, SoundReport};
use crate::Result;
use crate::batch::now_ms;
use crate::pipeline::{Destination, Job};

/// What to capture.
#[derive(Clone, Debug)]
pub struct CaptureOptions {
    /// The microphone; without one, the system's default.
    pub device: Option<String>,
    /// The format of the records.
    pub format: Format,
    /// The sound in one record.
    pub chunk: Duration,
    /// Without one, until the job is stopped.
    pub duration: Option<Duration>,
}

/// A microphone and a stream, both open.
pub struct Capture {
    microphone: Microphone,
    captured: Captured,
    writer: StreamWriter,
    options: CaptureOptions,
    meter: Meter,
    job: Job,
}

impl Capture {
    /// Opens the microphone, and only then the stream, so that a missing device leaves nothing behind.
    pub async fn open(
        destination: &Destination,
        key: Option<Vec<u8>>,
        options: CaptureOptions,
        job: &Job,
    ) -> Result<Self> {
        Self::open_at(destination, StreamAddress { key, ..StreamAddress::default() }, options, job).await
    }

    pub(super) async fn open_at(
        destination: &Destination,
        address: StreamAddress,
        options: CaptureOptions,
        job: &Job,
    ) -> Result<Self> {
        let (CaptureOptions { device, format, chunk, duration }, meter) = (&options, Meter::default());
        let (microphone, captured) = Microphone::open(device.as_deref(), *format, *chunk, *duration, &meter).await?;
        let writer = StreamWriter::open(destination, address, *format, *chunk, job).await?;
        Ok(Self { microphone, captured, writer, options, meter, job: job.clone() })
    }

    /// The microphone's name.
    pub fn device(&self) -> &str {
        self.microphone.name()
    }

    /// Follows the sound as it is captured.
    pub fn meter(&self) -> Meter {
        self.meter.clone()
    }

    /// Captures to the end. Whatever ends it, all that was captured is sent.
    pub async fn run(self) -> Result<SoundReport> {
        let Self { microphone, captured, mut writer, options, meter, job } = self;
        let (heard, sent) = tokio::join!(microphone.run_until(job.stop.cancelled()), forward(captured, &mut writer));
        let (length, lost) = (writer.length(), writer.lost());
        writer.close().await.and(sent)?;
        heard.map_err(|error| error.hint(format_args!("the {:.3} s before that were saved", length.as_secs_f64())))?;

        let outcome = job.outcome(options.duration.is_some());
        if meter.peak() == 0.0 {
            tracing::warn!("the microphone gave only silence; is it muted?");
        }
        Ok(SoundReport { outcome, format: options.format, length, lost, repairs: None })
    }
}

async fn forward(mut captured: Captured, writer: &mut StreamWriter) -> Result<()> {
    while let Some(piece) = captured.next().await {
        if piece.lost_frames > 0 {
            writer.push(piece.timestamp_ms).await?;
            writer.skip(piece.lost_frames);
        }
        writer.append(&piece.pcm);
        while writer.has_chunk() {
            writer.push(piece.timestamp_ms).await?;
        }
        if captured.is_caught_up() {
            writer.dispatch().await?;
        }
    }
    writer.push(now_ms()).await
}
