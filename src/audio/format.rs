//! The shape of a stream of PCM.

use std::fmt;
use std::ops::RangeInclusive;
use std::time::Duration;

use serde::{Serialize, Serializer};

use super::Encoding;
use crate::{Error, Result};

pub(super) const SAMPLE_RATES_HZ: RangeInclusive<u32> = 1_000..=768_000;
pub(super) const CHANNELS: RangeInclusive<u16> = 1..=32;

/// Sample rate, channels and encoding. A frame is one sample of each channel, interleaved.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Format {
    pub(super) sample_rate: u32,
    pub(super) channels: u16,
    #[serde(serialize_with = "by_name")]
    pub(super) encoding: Encoding,
}

fn by_name<S: Serializer>(encoding: &Encoding, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(encoding)
}

impl Default for Format {
    /// The default of kafka-connect-sound.
    fn default() -> Self {
        Self { sample_rate: 44_100, channels: 1, encoding: Encoding::S16LE }
    }
}

impl Format {
    /// Checks the rate and the channels against their limits.
    pub(super) fn new(sample_rate: u32, channels: u16, encoding: Encoding) -> Result<Self> {
        if !SAMPLE_RATES_HZ.contains(&sample_rate) {
            let (least, most) = SAMPLE_RATES_HZ.into_inner();
            return Err(Error::failed(format_args!("a sample rate must be {least} to {most} Hz, not {sample_rate}")));
        }
        if !CHANNELS.contains(&channels) {
            return Err(Error::failed(format_args!("there must be 1 to {} channels, not {channels}", CHANNELS.end())));
        }
        Ok(Self { sample_rate, channels, encoding })
    }

    /// The size of one sample of every channel.
    pub fn frame_bytes(self) -> usize {
        usize::from(self.channels) * self.encoding.bytes()
    }

    /// The number of whole frames in `pcm`.
    pub(super) fn frames_of(self, pcm: &[u8]) -> u64 {
        (pcm.len() / self.frame_bytes()) as u64
    }

    /// The number of frames that last this long, to the nearest.
    pub(super) fn frames_in(self, length: Duration) -> u64 {
        (length.as_secs_f64() * f64::from(self.sample_rate)).round() as u64
    }

    /// How long this many frames last.
    pub(super) fn length_of(self, frames: u64) -> Duration {
        Duration::from_secs(frames) / self.sample_rate
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { sample_rate, channels, encoding } = self;
        match channels {
            1 => write!(f, "{sample_rate} Hz mono {encoding}"),
            2 => write!(f, "{sample_rate} Hz stereo {encoding}"),
            _ => write!(f, "{sample_rate} Hz {channels}-channel {encoding}"),
        }
    }
}

/// The parts of a format that the user has named.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PartialFormat {
    /// Frames a second.
    pub sample_rate: Option<u32>,
    /// Samples in a frame.
    pub channels: Option<u16>,
    /// The layout of a sample.
    pub encoding: Option<Encoding>,
}

impl PartialFormat {
    /// Takes the rest from `base`.
    pub(super) fn over(self, base: Format) -> Result<Format> {
        let (sample_rate, channels) =
            (self.sample_rate.unwrap_or(base.sample_rate), self.channels.unwrap_or(base.channels));
        Format::new(sample_rate, channels, self.encoding.unwrap_or(base.encoding)).map_err(Error::usage)
    }

    /// Takes the rest from the default format.
    pub fn or_default(self) -> Result<Format> {
        self.over(Format::default())
    }
}

/// Joins pieces of PCM that may end anywhere, and hands on whole frames.
#[derive(Debug, Default)]
pub(super) struct WholeFrames {
    remainder: Vec<u8>,
}

impl WholeFrames {
    pub(super) fn complete(&mut self, piece: &[u8], format: Format) -> Vec<u8> {
        let mut pcm = std::mem::take(&mut self.remainder);
        pcm.extend_from_slice(piece);
        self.remainder = pcm.split_off(pcm.len() - pcm.len() % format.frame_bytes());
        pcm
    }

    /// The bytes of the frame that has only begun.
    pub(super) fn remainder(&self) -> &[u8] {
        &self.remainder
    }
}
