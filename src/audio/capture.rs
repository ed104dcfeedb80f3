//! Records a microphone to a topic or a cassette.

use std::time::Duration;

use super::device::{Captured, Microphone};
use super::stream::{Address, Sender};
use super::{Format, Meter, Report};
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
    sender: Sender,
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
        Self::open_at(destination, Address { key, ..Address::default() }, options, job).await
    }

    pub(super) async fn open_at(
        destination: &Destination,
        address: Address,
        options: CaptureOptions,
        job: &Job,
    ) -> Result<Self> {
        let (CaptureOptions { device, format, chunk, duration }, meter) = (&options, Meter::default());
        let (microphone, captured) = Microphone::open(device.as_deref(), *format, *chunk, *duration, &meter).await?;
        let sender = Sender::open(destination, address, *format, *chunk, job).await?;
        Ok(Self { microphone, captured, sender, options, meter, job: job.clone() })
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
    pub async fn run(self) -> Result<Report> {
        let Self { microphone, captured, mut sender, options, meter, job } = self;
        let (heard, sent) = tokio::join!(microphone.run_until(job.stop.cancelled()), forward(captured, &mut sender));
        let (length, lost) = (sender.length(), sender.lost());
        sender.close().await.and(sent)?;
        heard.map_err(|error| error.hint(format_args!("the {:.3} s before that were saved", length.as_secs_f64())))?;

        let outcome = job.outcome(options.duration.is_some());
        if meter.peak() == 0.0 {
            tracing::warn!("the microphone gave only silence; is it muted?");
        }
        Ok(Report { outcome, format: options.format, length, lost, repairs: None })
    }
}

async fn forward(mut captured: Captured, sender: &mut Sender) -> Result<()> {
    while let Some(piece) = captured.next().await {
        if piece.lost_frames > 0 {
            sender.push(piece.timestamp_ms).await?;
            sender.skip(piece.lost_frames);
        }
        sender.append(&piece.pcm);
        while sender.has_chunk() {
            sender.push(piece.timestamp_ms).await?;
        }
        if captured.is_caught_up() {
            sender.dispatch().await?;
        }
    }
    sender.push(now_ms()).await
}
