//! Skips the tags that taggers put around any kind of audio file. Cover art would pass for sound, or for damage.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use bytes::Buf;

/// Enough to tell the length of a tag from its first bytes.
const HEADER_BYTES: usize = 32;
const ID3V1_BYTES: u64 = 128;
const READ_BYTES: usize = 16 << 10;

/// The length of the ID3v2 or APE tag that starts here.
pub(super) fn length_at(bytes: &[u8]) -> Option<u64> {
    bytes.strip_prefix(b"ID3").and_then(id3v2_length).or_else(|| ape_length(bytes).filter(|_| bytes[23] & 0x20 != 0))
}

/// From what follows the signature of the header or the footer.
fn id3v2_length(fields: &[u8]) -> Option<u64> {
    let &[2..=4, 0, flags, ref size @ ..] = fields.first_chunk::<7>()? else { return None };
    let size = size.iter().try_fold(0, |size, byte| (*byte < 0x80).then_some(size << 7 | u64::from(*byte)))?;
    (flags & 0x0f == 0).then_some(size + if flags & 0x10 == 0 { 10 } else { 20 })
}

/// From the header or the footer, whose size leaves out the header.
fn ape_length(bytes: &[u8]) -> Option<u64> {
    let mut fields = bytes.strip_prefix(b"APETAGEX")?.get(4..16)?;
    let (size, _items, flags) = (fields.get_u32_le(), fields.get_u32_le(), fields.get_u32_le());
    Some(u64::from(size).max(32) + u64::from(flags >> 31) * 32)
}

/// Where a regular file's sound ends, and its ID3v1, ID3v2, APE and Lyrics3 tags begin.
pub(super) fn end_of_sound(file: &File, Range { start, mut end }: Range<u64>) -> io::Result<u64> {
    while end.saturating_sub(start) >= ID3V1_BYTES {
        let mut tail = [0; ID3V1_BYTES as usize];
        file.read_exact_at(&mut tail, end - ID3V1_BYTES)?;
        let last = |count: usize| &tail[tail.len() - count..];
        let lyrics = || Some(str::from_utf8(last(15).strip_suffix(b"LYRICS200")?).ok()?.parse::<u64>().ok()? + 15);
        let length = ape_length(last(32))
            .or_else(|| last(10).strip_prefix(b"3DI").and_then(id3v2_length))
            .or_else(lyrics)
            .or(tail.starts_with(b"TAG").then_some(ID3V1_BYTES));
        match length {
            Some(length) if length <= end - start => end -= length,
            _ => break,
        }
    }
    Ok(end)
}

/// MP3 or AAC frames without the tags between them, as in a pipe or in files that were joined end to end.
pub(super) struct Untagged<R> {
    input: R,
    buffer: Vec<u8>,
}

impl<R> Untagged<R> {
    pub fn new(input: R) -> Self {
        Self { input, buffer: Vec::new() }
    }
}

impl<R: Read> Read for Untagged<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        loop {
            let (mut more, mut has_ended) = ([0; READ_BYTES], false);
            while self.buffer.len() <= HEADER_BYTES && !has_ended {
                let length = self.input.read(&mut more)?;
                self.buffer.extend_from_slice(&more[..length]);
                has_ended = length == 0;
            }
            let Some(length) = length_at(&self.buffer) else {
                // The last bytes are held back, as they may be the start of a tag.
                let ready = out.len().min(self.buffer.len() - if has_ended { 0 } else { HEADER_BYTES });
                let ready = (1..ready).find(|at| length_at(&self.buffer[*at..]).is_some()).unwrap_or(ready);
                out[..ready].copy_from_slice(self.buffer.drain(..ready).as_slice());
                return Ok(ready);
            };
            let buffered = self.buffer.drain(..self.buffer.len().min(length as usize)).len();
            io::copy(&mut self.input.by_ref().take(length - buffered as u64), &mut io::sink())?;
        }
    }
}
