//! The header of the WAV files that we write.

use bytes::BufMut;

use crate::audio::Format;
use crate::audio::encoding::SampleKind;

const TAG_PCM: u16 = 1;
const TAG_FLOAT: u16 = 3;
const TAG_A_LAW: u16 = 6;
const TAG_MU_LAW: u16 = 7;
/// The real tag follows, in a longer `fmt ` chunk.
pub(super) const TAG_EXTENSIBLE: u16 = 0xfffe;

pub(super) fn kind_of_tag(tag: u16, sample_bytes: usize) -> Option<SampleKind> {
    match tag {
        TAG_PCM if sample_bytes == 1 => Some(SampleKind::Unsigned),
        TAG_PCM => Some(SampleKind::Signed),
        TAG_FLOAT => Some(SampleKind::Float),
        TAG_A_LAW => Some(SampleKind::ALaw),
        TAG_MU_LAW => Some(SampleKind::MuLaw),
        _ => None,
    }
}

fn tag_of_kind(kind: SampleKind) -> u16 {
    match kind {
        SampleKind::Signed | SampleKind::Unsigned => TAG_PCM,
        SampleKind::Float => TAG_FLOAT,
        SampleKind::ALaw => TAG_A_LAW,
        SampleKind::MuLaw => TAG_MU_LAW,
    }
}

/// Everything in front of the sound. Its length does not depend on `data_bytes`, so it can be written again at the
/// end: a `JUNK` chunk keeps the room for RF64's sizes.
pub(super) fn header(format: Format, data_bytes: Option<u64>) -> Vec<u8> {
    const FIXED_BYTES: usize = 4 + (8 + 28) + 8; // WAVE, JUNK or ds64, and the head of data
    let narrow = |size: Option<u64>| size.and_then(|size| u32::try_from(size).ok()).unwrap_or(u32::MAX);
    let frames = data_bytes.map(|bytes| bytes / format.frame_bytes() as u64);
    let description = description(format, narrow(frames));
    let riff_bytes = data_bytes.map(|bytes| (FIXED_BYTES + description.len()) as u64 + bytes.next_multiple_of(2));
    let wide = riff_bytes.is_some_and(|bytes| bytes >= u64::from(u32::MAX));

    let mut header = Vec::new();
    header.put_slice(if wide { b"RF64" } else { b"RIFF" });
    header.put_u32_le(narrow(riff_bytes));
    header.put_slice(if wide { b"WAVEds64" } else { b"WAVEJUNK" });
    header.put_u32_le(28);
    for size in [riff_bytes, data_bytes, frames] {
        header.put_u64_le(size.filter(|_| wide).unwrap_or(0));
    }
    header.put_u32_le(0); // no other chunk is too long for its own size field
    header.put_slice(&description);
    header.put_slice(b"data");
    header.put_u32_le(narrow(data_bytes.filter(|_| !wide)));
    header
}

/// The `fmt ` chunk, and the `fact` chunk that all but integer PCM must have.
fn description(format: Format, frames: u32) -> Vec<u8> {
    let tag = tag_of_kind(format.encoding.kind());
    let mut chunks = b"fmt ".to_vec();
    chunks.put_u32_le(if tag == TAG_PCM { 16 } else { 18 });
    chunks.put_u16_le(tag);
    chunks.put_u16_le(format.channels);
    chunks.put_u32_le(format.sample_rate);
    chunks.put_u32_le(format.sample_rate * format.frame_bytes() as u32);
    chunks.put_u16_le(format.frame_bytes() as u16);
    chunks.put_u16_le(format.encoding.bytes() as u16 * 8);
    if tag != TAG_PCM {
        chunks.put_u16_le(0); // no extension
        chunks.put_slice(b"fact");
        chunks.put_u32_le(4);
        chunks.put_u32_le(frames);
    }
    chunks
}
