//! How one sample is laid out in bytes.

use std::fmt;
use std::str::FromStr;

use super::g711;
use crate::{Error, Result};

/// What the bits of a sample mean.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum SampleKind {
    Signed,
    Unsigned,
    Float,
    MuLaw,
    ALaw,
}

/// A sample's layout, under the name that ffmpeg gives it: `s16le`, `u8`, `f32be`, `mulaw`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Encoding {
    kind: SampleKind,
    bytes: usize,
    big_endian: bool,
}

impl Encoding {
    pub(super) const S16LE: Self = Self { kind: SampleKind::Signed, bytes: 2, big_endian: false };

    /// The encoding with these traits, if there is one.
    pub(super) fn new(kind: SampleKind, bytes: usize, big_endian: bool) -> Option<Self> {
        let exists = match kind {
            SampleKind::Signed | SampleKind::Unsigned => (1..=4).contains(&bytes),
            SampleKind::Float => bytes == 4 || bytes == 8,
            SampleKind::MuLaw | SampleKind::ALaw => bytes == 1,
        };
        exists.then_some(Self { kind, bytes, big_endian: big_endian && bytes > 1 })
    }

    /// The narrowest signed, little-endian encoding that holds this many bits.
    pub(super) fn signed(bits: u32) -> Self {
        Self { bytes: bits.div_ceil(8).clamp(1, 4) as usize, ..Self::S16LE }
    }

    /// The encoding in which a WAV file holds the same samples.
    pub(super) fn in_wav(self) -> Self {
        let kind = match (self.kind, self.bytes) {
            (SampleKind::Signed, 1) => SampleKind::Unsigned,
            (SampleKind::Unsigned, 2..) => SampleKind::Signed,
            (kind, _) => kind,
        };
        Self { kind, big_endian: false, ..self }
    }

    fn all() -> impl Iterator<Item = Self> {
        let kinds = [SampleKind::Signed, SampleKind::Unsigned, SampleKind::Float, SampleKind::MuLaw, SampleKind::ALaw]
            .into_iter();
        let little = kinds.flat_map(|kind| (1..=8).filter_map(move |bytes| Self::new(kind, bytes, false)));
        little
            .flat_map(|little| [Some(little), (little.bytes > 1).then_some(Self { big_endian: true, ..little })])
            .flatten()
    }

    pub(super) fn kind(self) -> SampleKind {
        self.kind
    }

    pub(super) fn bytes(self) -> usize {
        self.bytes
    }

    /// The samples in `pcm`, with full scale at 1. An `f64` holds every encoding's samples exactly.
    pub(super) fn decode(self, pcm: &[u8]) -> impl Iterator<Item = f64> {
        let (half_range, shift_in) = (self.half_range(), |word: u64, byte: &u8| word << 8 | u64::from(*byte));
        pcm.chunks_exact(self.bytes).map(move |bytes| {
            let word = if self.big_endian { bytes.iter().fold(0, shift_in) } else { bytes.iter().rfold(0, shift_in) };
            match self.kind {
                SampleKind::Signed => (word ^ half_range) as f64 / half_range as f64 - 1.0,
                SampleKind::Unsigned => word as f64 / half_range as f64 - 1.0,
                SampleKind::Float if self.bytes == 4 => f32::from_bits(word as u32).into(),
                SampleKind::Float => f64::from_bits(word),
                SampleKind::MuLaw => f64::from(g711::expand_mu(word as u8)) / 32768.0,
                SampleKind::ALaw => f64::from(g711::expand_a(word as u8)) / 32768.0,
            }
        })
    }

    /// Appends samples to `pcm`. Integers are rounded to the nearest, and clipped.
    pub(super) fn encode(self, samples: impl IntoIterator<Item = f64>, pcm: &mut Vec<u8>) {
        let half_range = self.half_range();
        let quantise = |sample: f64, half: i64| ((sample * half as f64).round() as i64).clamp(-half, half - 1);
        for sample in samples {
            let word = match self.kind {
                SampleKind::Signed => quantise(sample, half_range as i64) as u64,
                SampleKind::Unsigned => quantise(sample, half_range as i64) as u64 ^ half_range,
                SampleKind::Float if self.bytes == 4 => (sample as f32).to_bits().into(),
                SampleKind::Float => sample.to_bits(),
                SampleKind::MuLaw => g711::compress_mu(quantise(sample, 32768) as i16).into(),
                SampleKind::ALaw => g711::compress_a(quantise(sample, 32768) as i16).into(),
            };
            if self.big_endian {
                pcm.extend_from_slice(&word.to_be_bytes()[8 - self.bytes..]);
            } else {
                pcm.extend_from_slice(&word.to_le_bytes()[..self.bytes]);
            }
        }
    }

    /// The loudest sample in `pcm`, with full scale at 1.
    pub(super) fn peak(self, pcm: &[u8]) -> f64 {
        self.decode(pcm).map(f64::abs).fold(0.0, f64::max)
    }

    fn half_range(self) -> u64 {
        1 << (self.bytes * 8 - 1)
    }
}

impl fmt::Display for Encoding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let letter = match self.kind {
            SampleKind::Signed => 's',
            SampleKind::Unsigned => 'u',
            SampleKind::Float => 'f',
            SampleKind::MuLaw => return f.write_str("mulaw"),
            SampleKind::ALaw => return f.write_str("alaw"),
        };
        let order = match (self.bytes, self.big_endian) {
            (1, _) => "",
            (_, true) => "be",
            (_, false) => "le",
        };
        write!(f, "{letter}{}{order}", self.bytes * 8)
    }
}

impl FromStr for Encoding {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::all().find(|encoding| encoding.to_string().eq_ignore_ascii_case(name)).ok_or_else(|| {
            let names: Vec<_> = Self::all().map(|encoding| encoding.to_string()).collect();
            Error::usage(format_args!("{name:?} is not an encoding")).hint(format_args!("use {}", names.join(", ")))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn encoded(name: &str, samples: &[f64]) -> Vec<u8> {
        let mut pcm = Vec::new();
        name.parse::<Encoding>().unwrap().encode(samples.iter().copied(), &mut pcm);
        pcm
    }

    #[test]
    fn samples_have_the_usual_bytes() {
        assert_eq!(encoded("s16le", &[-1.0, 0.5]), [0x00, 0x80, 0x00, 0x40]);
        assert_eq!(encoded("S24BE", &[-0.5]), [0xc0, 0, 0]);
        assert_eq!(encoded("u8", &[-1.0, 0.0, 0.5]), [0x00, 0x80, 0xc0]);
        assert_eq!(encoded("u16be", &[0.0]), [0x80, 0]);
        assert_eq!(encoded("f32le", &[0.25]), 0.25_f32.to_le_bytes());
        assert_eq!(encoded("mulaw", &[0.0, 1.0, -1.0]), [0xff, 0x80, 0x00]);
        assert_eq!(encoded("alaw", &[0.0, 1.0, -1.0]), [0xd5, 0xaa, 0x2a]);
    }

    #[test]
    fn loud_samples_clip_and_do_not_wrap() {
        assert_eq!(encoded("s16le", &[1.0, 7.0, -7.0, f64::NAN]), [0xff, 0x7f, 0xff, 0x7f, 0x00, 0x80, 0, 0]);
    }

    #[test]
    fn every_encoding_gives_back_what_it_decoded() {
        // Without 0x7f and 0xff there is no NaN, and no negative zero of mu-law's.
        let pcm: Vec<u8> = (0..=255).filter(|byte| byte & 0x7f != 0x7f).cycle().take(24 * 254).collect();
        for encoding in Encoding::all() {
            let samples: Vec<_> = encoding.decode(&pcm).collect();
            assert_eq!(encoded(&encoding.to_string(), &samples), pcm, "{encoding}");
        }
    }
}
