//! What symphonia lacks for MP4: it ignores the edit list, and fails on video tracks and tags that it cannot parse.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use bytes::Buf;
use symphonia::core::io::MediaSource;

use super::{cut_short, read_error, unsupported};
use crate::{Error, Result};

/// An MP4 file in which all but the first audio track looks like free space.
pub(super) struct AudioOnly {
    file: File,
    /// The part of the file that is the MP4. All other positions count from its start.
    extent: Range<u64>,
    position: u64,
    /// Where the names of the hidden boxes are.
    hidden: Vec<u64>,
}

/// Which part of the track is meant to be heard, in the track's units of time.
pub(super) struct Edit {
    /// An AAC encoder puts a few packets in front of the sound, and an editor may trim it.
    start: u64,
    end: u64,
    units_per_second: u64,
}

impl Edit {
    /// The first frame to keep, and the one after the last.
    pub fn frames(&self, sample_rate: u32) -> [u64; 2] {
        let frames = |units| u128::from(units) * u128::from(sample_rate) / u128::from(self.units_per_second);
        [self.start, self.end].map(|units| frames(units).try_into().unwrap_or(u64::MAX))
    }
}

/// What the format calls a box.
struct Atom {
    name: [u8; 4],
    start: u64,
    content: Range<u64>,
}

impl AudioOnly {
    pub fn open(file: File, extent: Range<u64>) -> Result<(Self, Edit)> {
        let mut mp4 = Self { file, extent, position: 0, hidden: Vec::new() };
        let whole = 0..mp4.length();
        let no_index = || cut_short().hint("it has no index, so the recording may never have been finished");
        let movie = mp4.find(&whole, &[b"moov"])?.ok_or_else(no_index)?;
        let (mut audio, mut hidden) = (None, Vec::new());
        for atom in mp4.atoms(&movie)? {
            match &atom.name {
                b"trak" if audio.is_none() && mp4.is_audio(&atom.content)? => audio = Some(atom.content),
                b"trak" | b"udta" | b"meta" => hidden.push(atom),
                _ => {}
            }
        }
        let audio = audio.ok_or_else(|| Error::failed("the file has no audio track"))?;
        if let Some(samples) = mp4.find(&audio, &[b"mdia", b"minf", b"stbl", b"stsd"])? {
            match &mp4.array(samples.start + 12)? {
                b"samr" | b"sawb" => return Err(unsupported("AMR")),
                b"enca" | b"drms" | b"aavd" => return Err(Error::failed("the sound is encrypted (DRM)")),
                _ => {}
            }
        }
        let fragments = mp4.find(&movie, &[b"mvex"])?;
        let id = mp4.number_after_times(&audio, &[b"tkhd"])?;
        for atom in mp4.atoms(fragments.as_ref().unwrap_or(&(0..0)))? {
            if &atom.name == b"trex" && mp4.number(atom.content.start + 4, 4)? != id {
                hidden.push(atom);
            }
        }
        mp4.hidden = hidden.iter().map(|atom| atom.start + 4).collect();
        let mut edit = mp4.edit(&movie, &audio)?;
        if fragments.is_some() {
            // The index was written before the fragments, so its lengths leave them out.
            edit.end = u64::MAX;
        }
        Ok((mp4, edit))
    }

    /// Symphonia takes a fragment that was cut off for the end of the file.
    pub fn ends_inside_fragment(&self) -> Result<bool> {
        let atoms = self.atoms(&(0..self.length()))?;
        let is_cut = |last: &Atom| &last.name == b"moof" || (&last.name == b"mdat" && last.content.end > self.length());
        Ok(atoms.iter().any(|atom| &atom.name == b"moof") && atoms.last().is_some_and(is_cut))
    }

    fn length(&self) -> u64 {
        self.extent.end - self.extent.start
    }

    fn is_audio(&self, track: &Range<u64>) -> Result<bool> {
        let Some(handler) = self.find(track, &[b"mdia", b"hdlr"])? else { return Ok(false) };
        Ok(self.array(handler.start + 8)? == *b"soun")
    }

    fn edit(&self, movie: &Range<u64>, track: &Range<u64>) -> Result<Edit> {
        let units_per_second = self.number_after_times(track, &[b"mdia", b"mdhd"])?.max(1);
        let mut edit = Edit { start: 0, end: 0, units_per_second };
        if let Some(times) = self.find(track, &[b"mdia", b"minf", b"stbl", b"stts"])? {
            for at in times.skip(8).step_by(8) {
                edit.end = edit.end.saturating_add(self.number(at, 4)? * self.number(at + 4, 4)?);
            }
        }
        let Some(list) = self.find(track, &[b"edts", b"elst"])? else { return Ok(edit) };
        // A version, flags and a count; then each edit's length, start and speed. A start of all ones is a pause.
        let (width, mut parts) = (if self.array(list.start)? == [1] { 8 } else { 4 }, Vec::new());
        for at in list.skip(8).step_by(2 * width + 4) {
            let (length, start) = (self.number(at, width)?, self.number(at + width as u64, width)?);
            parts.extend((start >> (8 * width - 1) == 0).then_some((start, length)));
        }
        edit.start = parts.iter().map(|(start, _)| *start).min().unwrap_or(0);
        if let [(start, length @ 1..)] = parts[..] {
            let movie_units = self.number_after_times(movie, &[b"mvhd"])?.max(1);
            edit.end =
                edit.end.min(start.saturating_add(length.saturating_mul(units_per_second).div_ceil(movie_units)));
        }
        Ok(edit)
    }

    /// The field after a header's two times: a track's id, or how many units of time a second has.
    fn number_after_times(&self, within: &Range<u64>, path: &[&[u8; 4]]) -> Result<u64> {
        let header = self.find(within, path)?.ok_or_else(cut_short)?;
        self.number(header.start + if self.array(header.start)? == [1] { 20 } else { 12 }, 4)
    }

    /// The content of the first box at this path of names.
    fn find(&self, within: &Range<u64>, path: &[&[u8; 4]]) -> Result<Option<Range<u64>>> {
        let Some((name, rest)) = path.split_first() else { return Ok(Some(within.clone())) };
        match self.atoms(within)?.into_iter().find(|atom| atom.name == **name) {
            Some(atom) if atom.content.end > within.end => Err(cut_short()),
            atom => atom.map_or(Ok(None), |atom| self.find(&atom.content, rest)),
        }
    }

    /// The boxes side by side in a range. The last may reach past its end.
    fn atoms(&self, within: &Range<u64>) -> Result<Vec<Atom>> {
        let (mut atoms, mut start) = (Vec::<Atom>::new(), within.start);
        while within.end.saturating_sub(start) >= 8 {
            let (header_bytes, size) = match self.number(start, 4)? {
                0 => (8, within.end - start),
                1 => (16, self.number(start + 8, 8)?),
                size => (8, size),
            };
            let end = start.saturating_add(size.max(header_bytes));
            atoms.push(Atom { name: self.array(start + 4)?, start, content: start + header_bytes..end });
            start = end;
        }
        Ok(atoms)
    }

    fn number(&self, position: u64, width: usize) -> Result<u64> {
        let mut bytes = [0; 8];
        self.file.read_exact_at(&mut bytes[..width], self.extent.start + position).map_err(read_error)?;
        Ok((&bytes[..]).get_uint(width))
    }

    fn array<const COUNT: usize>(&self, position: u64) -> Result<[u8; COUNT]> {
        let mut bytes = [0; COUNT];
        self.file.read_exact_at(&mut bytes, self.extent.start + position).map_err(read_error)?;
        Ok(bytes)
    }
}

impl Read for AudioOnly {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let room = self.length().saturating_sub(self.position).min(out.len() as u64) as usize;
        let length = self.file.read_at(&mut out[..room], self.extent.start + self.position.min(self.length()))?;
        for (at, letter) in self.hidden.iter().flat_map(|name| (*name..).zip(b"free")) {
            if let Some(byte) = at.checked_sub(self.position).and_then(|at| out[..length].get_mut(at as usize)) {
                *byte = *letter;
            }
        }
        self.position += length as u64;
        Ok(length)
    }
}

impl Seek for AudioOnly {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.position = match to {
            SeekFrom::Start(position) => position,
            SeekFrom::End(step) => self.length().saturating_add_signed(step),
            SeekFrom::Current(step) => self.position.saturating_add_signed(step),
        };
        Ok(self.position)
    }
}

impl MediaSource for AudioOnly {
    fn is_seekable(&self) -> bool {
        true
    }

    fn byte_len(&self) -> Option<u64> {
        Some(self.length())
    }
}
