//! Captures sound, and keeps it for as long as whoever sends it is held up.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use tokio::sync::{Notify, mpsc};

use super::drops::DropDetector;
use super::{Callback, Device, FULL_SCALE, LONGEST_PERIOD, SHORTEST_PERIOD};
use crate::Result;
use crate::audio::{Format, Meter};
use crate::batch::now_ms;

/// The backlog holds this much, or `LEAST_BACKLOG` if that is more.
const BACKLOG_BYTES: usize = 32 << 20;
const LEAST_BACKLOG: Duration = Duration::from_secs(90);

/// One delivery of the device.
pub(in crate::audio) struct Piece {
    /// What went missing in front of it.
    pub lost_frames: u64,
    pub pcm: Vec<u8>,
    /// When it was delivered.
    pub timestamp_ms: i64,
}

#[derive(Default)]
struct CaptureState {
    /// Until this is set, the device runs but its sound is ignored.
    wanted: AtomicBool,
    backlog_frames: AtomicU64,
    /// Lost, and not yet reported with a piece.
    lost_frames: AtomicU64,
    complete: Notify,
}

/// A running microphone.
pub(in crate::audio) struct Microphone {
    device: Device,
    pieces: mpsc::UnboundedSender<Option<Piece>>,
    shared: Arc<CaptureState>,
}

/// What a [`Microphone`] has captured.
pub(in crate::audio) struct Captured {
    format: Format,
    /// `None` marks the end: a device that hangs never drops its sender.
    pieces: mpsc::UnboundedReceiver<Option<Piece>>,
    shared: Arc<CaptureState>,
}

impl Microphone {
    /// Gets ready to capture, for exactly `length` if there is one.
    pub async fn open(
        name: Option<&str>,
        format: Format,
        chunk: Duration,
        length: Option<Duration>,
        meter: &Meter,
    ) -> Result<(Self, Captured)> {
        let ((sender, pieces), shared) = (mpsc::unbounded_channel(), Arc::<CaptureState>::default());
        let mut callback = InputCallback {
            format,
            frames_left: length.map_or(u64::MAX, |length| format.frames_in(length)),
            delivered_frames: 0,
            opened: Instant::now(),
            drops: DropDetector::default(),
            pieces: sender.clone(),
            shared: shared.clone(),
            meter: meter.clone(),
        };
        let period = chunk.clamp(SHORTEST_PERIOD, LONGEST_PERIOD);
        let device =
            Device::open(name, format, period, Callback::Input(Box::new(move |samples| callback.take(samples))))
                .await?;
        Ok((Self { device, pieces: sender, shared: shared.clone() }, Captured { format, pieces, shared }))
    }

    pub fn name(&self) -> &str {
        &self.device.name
    }

    /// Captures until `stop`, the end of its length or the loss of the device, or until nobody takes the sound.
    pub async fn run_until(mut self, stop: impl Future<Output = ()>) -> Result<()> {
        self.shared.wanted.store(true, Relaxed);
        let outcome = tokio::select! {
            () = stop => Ok(()),
            () = self.shared.complete.notified() => Ok(()),
            () = self.pieces.closed() => Ok(()),
            error = self.device.lost() => Err(error),
        };
        self.device.close().await;
        let lost_frames = self.shared.lost_frames.swap(0, Relaxed);
        for last in [Some(Piece { lost_frames, pcm: Vec::new(), timestamp_ms: now_ms() }), None] {
            let _ = self.pieces.send(last);
        }
        outcome
    }
}

impl Captured {
    /// The next piece, or none once the microphone has stopped and the backlog is empty.
    pub async fn next(&mut self) -> Option<Piece> {
        let piece = self.pieces.recv().await??;
        self.shared.backlog_frames.fetch_sub(self.format.frames_of(&piece.pcm), Relaxed);
        Some(piece)
    }

    /// Whether [`Self::next`] would have to wait.
    pub fn is_caught_up(&self) -> bool {
        self.pieces.is_empty()
    }
}

/// The device's side, which never waits.
struct InputCallback {
    format: Format,
    frames_left: u64,
    delivered_frames: u64,
    opened: Instant,
    drops: DropDetector,
    pieces: mpsc::UnboundedSender<Option<Piece>>,
    shared: Arc<CaptureState>,
    meter: Meter,
}

impl InputCallback {
    fn take(&mut self, samples: &[i32]) {
        let channels = usize::from(self.format.channels);
        let frames = ((samples.len() / channels) as u64).min(self.frames_left);
        if frames > 0 && self.shared.wanted.load(Relaxed) {
            self.frames_left -= frames;
            self.delivered_frames += frames;
            let missing = self.drops.note(self.opened.elapsed(), self.format.length_of(self.delivered_frames));
            self.shared.lost_frames.fetch_add(self.format.frames_in(missing), Relaxed);
            self.keep(&samples[..frames as usize * channels], frames);
        }
        if self.frames_left == 0 {
            self.shared.complete.notify_one();
        }
    }

    fn keep(&self, samples: &[i32], frames: u64) {
        let Self { format, shared, .. } = self;
        let samples = samples.iter().map(|sample| f64::from(*sample) / FULL_SCALE);
        self.meter.note(format.length_of(frames), samples.clone().map(f64::abs).fold(0.0, f64::max));
        let room_frames = format.frames_in(LEAST_BACKLOG).max((BACKLOG_BYTES / format.frame_bytes()) as u64);
        if shared.backlog_frames.load(Relaxed) >= room_frames {
            shared.lost_frames.fetch_add(frames, Relaxed);
            return;
        }
        let mut pcm = Vec::with_capacity(frames as usize * format.frame_bytes());
        format.encoding.encode(samples, &mut pcm);
        shared.backlog_frames.fetch_add(frames, Relaxed);
        let lost_frames = shared.lost_frames.swap(0, Relaxed);
        let _ = self.pieces.send(Some(Piece { lost_frames, pcm, timestamp_ms: now_ms() }));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn the_backlog_holds_over_a_minute_and_counts_what_it_cannot() {
        let format = Format::new(8_000, 6, "f64le".parse().unwrap()).unwrap();
        let ((sender, pieces), shared) = (mpsc::unbounded_channel(), Arc::<CaptureState>::default());
        let mut callback = InputCallback {
            format,
            frames_left: u64::MAX,
            delivered_frames: 0,
            opened: Instant::now(),
            drops: DropDetector::default(),
            pieces: sender,
            shared: shared.clone(),
            meter: Meter::default(),
        };
        shared.wanted.store(true, Relaxed);
        let mut captured = Captured { format, pieces, shared };
        let second = vec![1 << 20; 8_000 * 6];

        (0..93).for_each(|_| callback.take(&second));
        for _ in 0..90 {
            assert_eq!(captured.next().await.unwrap().lost_frames, 0);
        }
        assert!(captured.is_caught_up());
        callback.take(&second);
        assert_eq!(captured.next().await.unwrap().lost_frames, 3 * 8_000);
    }
}
