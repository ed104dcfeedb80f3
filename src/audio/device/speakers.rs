//! Plays sound through a queue, at the pace of the device.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rtrb::{Consumer, Producer, RingBuffer};

use super::{Callback, Device, FULL_SCALE, LONGEST_PERIOD, SHORTEST_PERIOD};
use crate::audio::jitter::{Jitter, Repairs};
use crate::audio::{Format, Meter};
use crate::{Error, Result};

/// What the queue holds beyond the target delay. Kafka holds the rest.
const QUEUE: Duration = Duration::from_secs(3);
const EXACT_DELAY: Duration = Duration::from_millis(100);
/// A device cannot be drained, so the end of the sound is pushed out of it with this much silence.
const RUN_OUT: Duration = Duration::from_millis(400);

/// What matters more: every sample, or the delay.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Playout {
    /// Never drop sound, however far behind that leaves us.
    Exact,
    /// Keep sound waiting for this long, and drop what is needed to stay there.
    Live(Duration),
}

#[derive(Default)]
struct PlaybackState {
    repairs: Mutex<Repairs>,
    /// The silence played since the last sound.
    idle_frames: AtomicU64,
}

pub(in crate::audio) struct Speakers {
    device: Device,
    format: Format,
    period: Duration,
    queue: Producer<i32>,
    used: bool,
    shared: Arc<PlaybackState>,
}

impl Speakers {
    pub async fn open(name: Option<&str>, format: Format, playout: Playout, meter: &Meter) -> Result<Self> {
        let (delay, period) = match playout {
            Playout::Exact => (EXACT_DELAY, LONGEST_PERIOD),
            Playout::Live(delay) => (delay, (delay / 2).clamp(SHORTEST_PERIOD, LONGEST_PERIOD)),
        };
        let (queue, queued) = RingBuffer::new(format.frames_in(delay + QUEUE) as usize * usize::from(format.channels));
        let (jitter, shared) = (Jitter::new(format, delay, playout != Playout::Exact), Arc::<PlaybackState>::default());
        let mut callback = OutputCallback { format, queued, jitter, shared: shared.clone(), meter: meter.clone() };
        let device =
            Device::open(name, format, period, Callback::Output(Box::new(move |out| callback.fill(out)))).await?;
        Ok(Self { device, format, period, queue, used: false, shared })
    }

    pub fn name(&self) -> &str {
        &self.device.name
    }

    pub fn format(&self) -> Format {
        self.format
    }

    /// Queues whole frames, waiting for room.
    pub async fn play(&mut self, pcm: &[u8]) -> Result<()> {
        self.used = true;
        let mut samples = self.format.encoding.decode(pcm).map(|sample| (sample * FULL_SCALE) as i32).peekable();
        loop {
            // The device takes whole frames, so the room is whole frames too.
            self.queue.write_chunk_uninit(self.queue.slots()).map_err(Error::failed)?.fill_from_iter(&mut samples);
            if samples.peek().is_none() {
                return Ok(());
            }
            self.wait().await?;
        }
    }

    /// Waits until all that is queued has been heard.
    pub async fn drain(&mut self) -> Result<()> {
        while self.queue.slots() < self.queue.buffer().capacity() {
            self.wait().await?;
        }
        while self.used && self.shared.idle_frames.load(Relaxed) < self.format.frames_in(RUN_OUT) {
            self.wait().await?;
        }
        Ok(())
    }

    async fn wait(&mut self) -> Result<()> {
        tokio::time::timeout(self.period, self.lost()).await.map_or(Ok(()), Err)
    }

    /// Waits until the device is lost.
    pub async fn lost(&mut self) -> Error {
        self.device.lost().await
    }

    /// Stops at once, and hands over the repairs that were made.
    pub async fn close(&mut self) -> Repairs {
        self.device.close().await;
        self.shared.repairs.lock().map(|mut repairs| std::mem::take(&mut *repairs)).unwrap_or_default()
    }
}

/// The device's side, which neither waits nor allocates.
struct OutputCallback {
    format: Format,
    queued: Consumer<i32>,
    jitter: Jitter,
    shared: Arc<PlaybackState>,
    meter: Meter,
}

impl OutputCallback {
    fn fill(&mut self, out: &mut [i32]) {
        let channels = usize::from(self.format.channels);
        let wanted = (out.len() / channels) as u64;
        let plan = self.jitter.plan((self.queued.slots() / channels) as u64, wanted);
        if plan.play > 0 {
            self.shared.idle_frames.store(0, Relaxed);
        } else {
            self.shared.idle_frames.fetch_add(wanted, Relaxed);
        }
        if let Ok(discarded) = self.queued.read_chunk(plan.discard as usize * channels) {
            discarded.commit_all();
        }
        let (sound, rest) = out.split_at_mut(plan.play as usize * channels);
        let (sound, _) = self.queued.pop_partial_slice(sound);
        rest.fill(0);
        if let Some(last) = sound.rchunks_exact(channels).next() {
            rest.chunks_exact_mut(channels).take(plan.repeat as usize).for_each(|frame| frame.copy_from_slice(last));
        }
        let peak = sound.iter().map(|sample| sample.unsigned_abs()).max().unwrap_or(0);
        self.meter.note(self.format.length_of(plan.play), f64::from(peak) / FULL_SCALE);
        if let Ok(mut repairs) = self.shared.repairs.try_lock() {
            *repairs = self.jitter.repairs();
        }
    }
}
