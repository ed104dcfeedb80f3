//! Finds where the sound of an MP4 really starts. An AAC encoder puts a few packets in front and says so in the
//! track's edit list, which symphonia does not apply.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;

use bytes::Buf;

use super::read_error;
use crate::Result;

/// The number of frames to drop from the start of the first audio track.
pub(super) fn priming_frames(file: &mut File) -> Result<u64> {
    let whole = 0..file.metadata()?.len();
    let Some(mut tracks) = find(file, whole, &[b"moov"])? else { return Ok(0) };
    while let Some(track) = find(file, tracks.clone(), &[b"trak"])? {
        tracks.start = track.end;
        let Some(handler) = find(file, track.clone(), &[b"mdia", b"hdlr"])? else { continue };
        if read_at::<12>(file, handler.start)?.ends_with(b"soun") {
            let Some(edits) = find(file, track, &[b"edts", b"elst"])? else { break };
            // A version, flags, a count, then the first edit's length and start: 32 bits each, or 64 in version 1.
            let width = if read_at::<1>(file, edits.start)? == [1] { 8 } else { 4 };
            let start = (&read_at::<8>(file, edits.start + 8 + width)?[..]).get_int(width as usize);
            return Ok(start.try_into().unwrap_or(0));
        }
    }
    Ok(0)
}

/// The content of the first box at this path of names.
fn find(file: &mut File, mut within: Range<u64>, path: &[&[u8; 4]]) -> Result<Option<Range<u64>>> {
    let Some((name, rest)) = path.split_first() else { return Ok(Some(within)) };
    while within.end.saturating_sub(within.start) >= 8 {
        let header = read_at::<8>(file, within.start)?;
        let (header_bytes, size) = match (&header[..]).get_u32() {
            0 => (8, within.end - within.start),
            1 => (16, u64::from_be_bytes(read_at(file, within.start + 8)?)),
            size => (8, size.into()),
        };
        let end = within.start.saturating_add(size.max(header_bytes)).min(within.end);
        if header.ends_with(*name) {
            return find(file, within.start + header_bytes..end, rest);
        }
        within.start = end;
    }
    Ok(None)
}

fn read_at<const BYTES: usize>(file: &mut File, position: u64) -> Result<[u8; BYTES]> {
    let mut bytes = [0; BYTES];
    file.seek(SeekFrom::Start(position))?;
    file.read_exact(&mut bytes).map_err(read_error)?;
    Ok(bytes)
}
