//! How a cassette stores everything but records: JSON Lines in zstd frames, then a checksum of those bytes.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::batch::{MAX_BATCH_BYTES, crc32c, zstd_compress, zstd_decompress};
use crate::{Error, Result};

/// A frame holds whole lines, so a document is never unpacked all at once.
const FRAME_BYTES: usize = 1 << 20;
pub(super) const MAX_DOCUMENT_BYTES: usize = MAX_BATCH_BYTES;
/// The start of a frame of four bytes that zstd skips.
const CHECKSUM_FRAME: [u8; 8] = [0x50, 0x2a, 0x4d, 0x18, 4, 0, 0, 0];

pub(super) fn encode<T: Serialize>(lines: impl IntoIterator<Item = T>) -> Result<Vec<u8>> {
    let (mut stored, mut text, mut lines) = (Vec::new(), Vec::new(), lines.into_iter().peekable());
    while let Some(line) = lines.next() {
        serde_json::to_writer(&mut text, &line).map_err(Error::failed)?;
        text.push(b'\n');
        if text.len() >= FRAME_BYTES || lines.peek().is_none() {
            stored.extend(zstd_compress(&text)?);
            text.clear();
        }
    }
    stored.extend(CHECKSUM_FRAME);
    stored.extend(crc32c(&stored).to_le_bytes());
    Ok(stored)
}

/// Hands each line to `visit`.
pub(super) fn read<T: DeserializeOwned>(stored: &[u8], mut visit: impl FnMut(T) -> Result<()>) -> Result<()> {
    for text in frames(stored)? {
        for line in serde_json::Deserializer::from_slice(&text?).into_iter() {
            visit(line.map_err(Error::damaged)?)?;
        }
    }
    Ok(())
}

/// The first line alone. The checksum still covers all.
pub(super) fn first<T: DeserializeOwned>(stored: &[u8]) -> Result<T> {
    let text = frames(stored)?.next().transpose()?.unwrap_or_default();
    T::deserialize(&mut serde_json::Deserializer::from_slice(&text)).map_err(Error::damaged)
}

fn frames(stored: &[u8]) -> Result<impl Iterator<Item = Result<Vec<u8>>>> {
    let (mut rest, checksum) = stored.split_last_chunk().ok_or_else(|| Error::damaged("it is cut short"))?;
    check_checksum(rest, u32::from_le_bytes(*checksum))?;
    Ok(std::iter::from_fn(move || {
        if rest == CHECKSUM_FRAME {
            return None;
        }
        let length = zstd::zstd_safe::find_frame_compressed_size(rest).ok().filter(|length| *length > 0);
        let frame = length.and_then(|length| rest.split_off(..length)).ok_or_else(|| Error::damaged("it is not zstd"));
        Some(frame.and_then(|frame| zstd_decompress(frame, MAX_DOCUMENT_BYTES).map_err(Error::damaged)))
    }))
}

pub(super) fn decode<T: DeserializeOwned>(stored: &[u8]) -> Result<Vec<T>> {
    let mut lines = Vec::new();
    read(stored, |line| {
        lines.push(line);
        Ok(())
    })?;
    Ok(lines)
}

pub(super) fn check_checksum(bytes: &[u8], expected: u32) -> Result<()> {
    match crc32c(bytes) {
        found if found == expected => Ok(()),
        found => Err(Error::damaged(format_args!("checksum is {found:08x}, expected {expected:08x}"))),
    }
}

/// For `skip_serializing_if`.
pub(super) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
