//! Reads FLAC with `flac-codec`, which reports the damage and the changes of format that symphonia ignores.

use std::io::BufRead;

use flac_codec::Error as FlacError;
use flac_codec::decode::FlacSampleReader;
use flac_codec::metadata::Metadata;

use super::{OnSound, changes, damaged, read_error};
use crate::audio::{Encoding, Format};
use crate::{Error, Result};

/// Decodes a FLAC file, or several that were joined end to end.
pub(super) fn read(input: &mut impl BufRead, emit: &mut OnSound<'_>) -> Result<()> {
    loop {
        read_one(input, emit)?;
        match input.fill_buf()? {
            [b'f', ..] => {}
            [0xff, ..] => return Err(damaged("it has more sound than its header says")),
            _ => return Ok(()), // the end, or a tag
        }
    }
}

fn read_one(input: &mut impl BufRead, emit: &mut OnSound<'_>) -> Result<()> {
    let mut flac = FlacSampleReader::new(input).map_err(explain)?;
    let bits = flac.bits_per_sample();
    let format = Format::new(flac.sample_rate(), flac.channel_count().into(), Encoding::signed(bits))?;
    let full_scale = f64::from(1_u32 << (bits - 1));
    let mut pcm = Vec::new();
    loop {
        let samples = flac.fill_buf().map_err(explain)?;
        let count = samples.len();
        if count == 0 {
            return Ok(());
        }
        pcm.clear();
        format.encoding.encode(samples.iter().map(|sample| f64::from(*sample) / full_scale), &mut pcm);
        flac.consume(count);
        emit(format, &pcm)?;
    }
}

fn explain(error: FlacError) -> Error {
    match error {
        FlacError::Io(error) => read_error(error),
        FlacError::SampleRateMismatch => changes("sample rate"),
        FlacError::ChannelsMismatch => changes("number of channels"),
        FlacError::BitsPerSampleMismatch => changes("sample size"),
        other => damaged(other),
    }
}
