//! Changes the encoding, the channels and the rate of a stream of PCM.

use std::f64::consts::FRAC_1_SQRT_2;

use rubato::audioadapter_buffers::direct::InterleavedSlice;
use rubato::{Fft, FixedSync, Resampler};

use super::Format;
use crate::{Error, Result};

const RESAMPLER_BLOCK_FRAMES: usize = 512;

/// The side of each speaker (left, right, centre, or none for the subwoofer) in WAV's layouts of 3 to 8 channels.
const SURROUND_SIDES: [&str; 6] = ["LRC", "LRLR", "LRCLR", "LRC-LR", "LRC-CLR", "LRC-LRLR"];

/// Converts a stream piece by piece. Whatever needs no change is left untouched.
pub(super) struct Converter {
    from: Format,
    to: Format,
    /// For each channel that comes out, the weight of each that goes in.
    mix: Option<Vec<Vec<f64>>>,
    rate: Option<RateChanger>,
}

impl Converter {
    pub(super) fn new(from: Format, to: Format) -> Result<Self> {
        let mix = (from.channels != to.channels).then(|| mix(from.channels.into(), to.channels.into())).transpose()?;
        let rate = (from.sample_rate != to.sample_rate).then(|| RateChanger::new(from.sample_rate, to)).transpose()?;
        Ok(Self { from, to, mix, rate })
    }

    /// The format that comes out.
    pub(super) fn output(&self) -> Format {
        self.to
    }

    /// Converts whole frames. A change of rate holds some back until [`Self::finish`].
    pub(super) fn convert(&mut self, pcm: &[u8]) -> Result<Vec<u8>> {
        if self.from == self.to {
            return Ok(pcm.to_vec());
        }
        let mut samples: Vec<f64> = self.from.encoding.decode(pcm).collect();
        if let Some(mix) = &self.mix {
            let weigh = |frame: &[f64], weights: &[f64]| frame.iter().zip(weights).map(|(a, b)| a * b).sum::<f64>();
            let frames = samples.chunks_exact(self.from.channels.into());
            samples = frames.flat_map(|frame| mix.iter().map(move |weights| weigh(frame, weights))).collect();
        }
        if let Some(rate) = &mut self.rate {
            samples = rate.push(&samples)?;
        }
        Ok(self.encoded(samples))
    }

    /// The frames that were held back.
    pub(super) fn finish(mut self) -> Result<Vec<u8>> {
        let tail = self.rate.take().map(RateChanger::finish).transpose()?;
        Ok(self.encoded(tail.unwrap_or_default()))
    }

    fn encoded(&self, samples: Vec<f64>) -> Vec<u8> {
        let mut pcm = Vec::with_capacity(samples.len() * self.to.encoding.bytes());
        self.to.encoding.encode(samples, &mut pcm);
        pcm
    }
}

/// Each row adds up to 1, so a mix never clips.
fn mix(from: usize, to: usize) -> Result<Vec<Vec<f64>>> {
    if from == 1 || to == 1 {
        return Ok(vec![vec![1.0 / from as f64; from]; to]);
    }
    let sides =
        from.checked_sub(3).and_then(|index| SURROUND_SIDES.get(index)).filter(|_| to == 2).ok_or_else(|| {
            Error::usage(format_args!("there is no usual way to mix {from} channels into {to}"))
                .hint("keep them, or ask for 1")
        })?;
    let weights = |ear| {
        let weights = sides.chars().map(move |side| if side == 'C' { FRAC_1_SQRT_2 } else { f64::from(side == ear) });
        let total: f64 = weights.clone().sum();
        weights.map(|weight| weight / total).collect()
    };
    Ok(vec![weights('L'), weights('R')])
}

/// A resampler whose output starts and ends when its input does.
struct RateChanger {
    resampler: Fft<f64>,
    channels: usize,
    /// Less than a block of input.
    waiting: Vec<f64>,
    /// What is left of the silence that the filter puts in front.
    lead_in_samples: usize,
    frames_in: usize,
    samples_out: usize,
}

impl RateChanger {
    fn new(from_hz: u32, to: Format) -> Result<Self> {
        let (to_hz, channels) = (to.sample_rate as usize, usize::from(to.channels));
        let resampler = Fft::new(from_hz as usize, to_hz, RESAMPLER_BLOCK_FRAMES, channels, FixedSync::Both);
        let resampler = resampler.map_err(Error::failed)?;
        let lead_in_samples = resampler.output_delay() * channels;
        Ok(Self { resampler, channels, waiting: Vec::new(), lead_in_samples, frames_in: 0, samples_out: 0 })
    }

    fn push(&mut self, samples: &[f64]) -> Result<Vec<f64>> {
        self.frames_in += samples.len() / self.channels;
        self.waiting.extend_from_slice(samples);
        let block_frames = self.resampler.input_frames_next();
        let mut blocks = self.waiting.chunks_exact(block_frames * self.channels);
        let mut output = Vec::new();
        for block in &mut blocks {
            let block = InterleavedSlice::new(block, self.channels, block_frames).map_err(Error::failed)?;
            output.extend(self.resampler.process(&block, None).map_err(Error::failed)?.take_data());
        }
        self.waiting = blocks.remainder().to_vec();
        self.lead_in_samples -= output.drain(..self.lead_in_samples.min(output.len())).len();
        self.samples_out += output.len();
        Ok(output)
    }

    fn finish(mut self) -> Result<Vec<f64>> {
        let frames_due = (self.frames_in as f64 * self.resampler.resample_ratio()).round() as usize;
        let owed = (frames_due * self.channels).saturating_sub(self.samples_out);
        let silence = vec![0.0; self.resampler.input_frames_next() * self.channels];
        let mut tail = Vec::new();
        while tail.len() < owed {
            tail.extend(self.push(&silence)?);
        }
        tail.truncate(owed);
        Ok(tail)
    }
}

#[cfg(test)]
mod tests {
    use std::f64::consts::TAU;

    use super::*;

    fn converted(samples: &[f64], from: (u32, u16), to: (u32, u16)) -> Vec<f64> {
        let encoding = "f64le".parse().unwrap();
        let [from, to] = [from, to].map(|(rate, channels)| Format::new(rate, channels, encoding).unwrap());
        let mut pcm = Vec::new();
        encoding.encode(samples.iter().copied(), &mut pcm);
        let mut converter = Converter::new(from, to).unwrap();
        let pieces = pcm.chunks(333 * from.frame_bytes());
        let mut output: Vec<u8> = pieces.flat_map(|piece| converter.convert(piece).unwrap()).collect();
        output.extend(converter.finish().unwrap());
        encoding.decode(&output).collect()
    }

    fn sine(pitch_hz: f64, sample_rate: u32) -> Vec<f64> {
        (0..sample_rate / 5).map(|frame| (TAU * pitch_hz * f64::from(frame) / f64::from(sample_rate)).sin()).collect()
    }

    #[test]
    fn a_new_rate_keeps_length_pitch_and_timing() {
        for (from, to) in [(44_100, 16_000), (8_000, 48_000), (48_000, 44_100)] {
            let (output, expected) = (converted(&sine(100.0, from), (from, 1), (to, 1)), sine(100.0, to));
            assert_eq!(output.len(), expected.len());
            let worst = output.iter().zip(expected).map(|(got, expected)| (got - expected).abs()).fold(0.0, f64::max);
            assert!(worst < 0.05, "{from} to {to} is off by {worst}");
        }
    }

    #[test]
    fn a_lower_rate_drops_the_pitches_that_it_cannot_hold() {
        let output = converted(&sine(12_000.0, 48_000), (48_000, 1), (16_000, 1));
        assert!(output[200..3000].iter().all(|sample| sample.abs() < 1e-3));
    }

    #[test]
    fn a_sound_shorter_than_a_block_keeps_its_length() {
        assert_eq!(converted(&[0.5; 18], (8_000, 2), (16_000, 2)).len(), 36);
    }

    #[test]
    fn channels_are_mixed() {
        assert_eq!(converted(&[0.5, 0.25], (8_000, 2), (8_000, 1)), [0.375]);
        assert_eq!(converted(&[0.5], (8_000, 1), (8_000, 2)), [0.5, 0.5]);
        let centre_and_back_left = converted(&[0.0, 0.0, 1.0, 0.0, 1.0, 0.0], (8_000, 6), (8_000, 2));
        assert!(matches!(centre_and_back_left[..], [left, right] if left > 0.6 && (0.2..0.3).contains(&right)));
    }
}
