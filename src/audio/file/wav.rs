//! Reads WAV files as programs really write them: piped, unfinished, RF64 and big-endian ones too.

use std::io::{self, BufRead, Read};

use super::read::read_pcm;
use super::wav_header::{TAG_EXTENSIBLE, kind_of_tag};
use super::{OnSound, cut_short, damaged, read_error, unsupported};
use crate::audio::format::WholeFrames;
use crate::audio::{Encoding, Format};
use crate::{Error, Result};

/// All that we need of `fmt ` and `ds64`.
const FIELDS_BYTES: u64 = 40;

/// Decodes a WAV file, or several that were joined end to end, without seeking.
pub fn read_wav(input: &mut dyn BufRead, emit: &mut OnSound<'_>) -> Result<()> {
    let mut wav = Wav { input, big_endian: false, left_bytes: None, wide_data_bytes: None, format: None };
    let mut has_sound = false;
    loop {
        let header = wav.read_up_to(8)?;
        let Some((id, size)) = header.split_first_chunk::<4>().filter(|_| header.len() == 8) else {
            return if has_sound { Ok(()) } else { Err(cut_short()) };
        };
        match id {
            b"RIFF" | b"RIFX" | b"RF64" | b"BW64" => wav.begin(id, size)?,
            b"data" => {
                wav.read_data(wav.number(size), emit)?;
                has_sound = true;
            }
            _ => wav.read_chunk(id, wav.number(size))?,
        }
    }
}

/// Whether a size is what a writer puts when it cannot seek back to fill it in: 2 or 4 GiB, or a little less.
fn is_placeholder(size: u64) -> bool {
    matches!(size, 0x7fff_0000..=0x8000_0024 | 0xffff_0000..=0xffff_ffff)
}

struct Wav<'a> {
    input: &'a mut dyn BufRead,
    big_endian: bool,
    /// How much more the file's header promises, if it knows.
    left_bytes: Option<u64>,
    /// RF64's size of the sound.
    wide_data_bytes: Option<u64>,
    format: Option<Format>,
}

impl Wav<'_> {
    fn begin(&mut self, id: &[u8], size: &[u8]) -> Result<()> {
        self.big_endian = id == b"RIFX";
        self.left_bytes = Some(self.number(size)).filter(|size| !is_placeholder(*size));
        (self.wide_data_bytes, self.format) = (None, None);
        let mut form = [0; 4];
        self.input.read_exact(&mut form).map_err(read_error)?;
        self.advance(4);
        if &form == b"WAVE" { Ok(()) } else { Err(Error::failed("the file is not audio, but another kind of RIFF")) }
    }

    fn read_chunk(&mut self, id: &[u8], size: u64) -> Result<()> {
        let fields = self.read_up_to(size.min(FIELDS_BYTES))?;
        let skipped = io::copy(&mut self.input.take(size + size % 2 - fields.len() as u64), &mut io::sink())?;
        self.advance(skipped);
        match id {
            b"fmt " if (fields.len() as u64) < size.min(FIELDS_BYTES) => return Err(cut_short()),
            b"fmt " => self.format = Some(self.format_of(&fields)?),
            b"ds64" => self.wide_data_bytes = fields.get(8..16).map(|size| self.number(size)),
            _ => {}
        }
        Ok(())
    }

    fn format_of(&self, fields: &[u8]) -> Result<Format> {
        let field = |at: usize, bytes: usize| {
            fields
                .get(at..at + bytes)
                .map(|field| self.number(field))
                .ok_or_else(|| damaged("its format is incomplete"))
        };
        let tag = if field(0, 2)? == u64::from(TAG_EXTENSIBLE) { field(24, 4)? } else { field(0, 2)? };
        let (channels, sample_rate, frame_bytes) = (field(2, 2)?, field(4, 4)?, field(12, 2)?);
        // Samples sit at the top of their bytes, so the number of bits in use does not matter.
        let sample_bytes = frame_bytes.checked_div(channels).filter(|bytes| bytes * channels == frame_bytes);
        let sample_bytes = sample_bytes.ok_or_else(|| damaged("its frames do not fit its channels"))? as usize;
        let kind = kind_of_tag(tag as u16, sample_bytes);
        let encoding = kind.and_then(|kind| Encoding::new(kind, sample_bytes, self.big_endian)).ok_or_else(|| {
            unsupported(match tag {
                0x02 | 0x11 => "WAV with ADPCM".to_owned(),
                0x31 => "WAV with GSM".to_owned(),
                0x50 | 0x55 => "WAV with MP2 or MP3".to_owned(),
                _ => format!("WAV of format {tag:#x} in blocks of {sample_bytes} bytes"),
            })
        })?;
        Format::new(sample_rate as u32, channels as u16, encoding)
    }

    fn read_data(&mut self, size: u64, emit: &mut OnSound<'_>) -> Result<()> {
        let format = self.format.ok_or_else(|| damaged("its sound comes before its format"))?;
        let size = match self.wide_data_bytes {
            Some(wide) if size == u64::from(u32::MAX) => Some(wide),
            _ => Some(size).filter(|size| !is_placeholder(*size)),
        };
        // No sound at all is trusted only if the file's header says that something else follows.
        let size = size.filter(|size| *size > 0 || self.left_bytes.is_some_and(|left| left > 0));
        let mut frames = WholeFrames::default();
        if let Some(size) = size {
            let mut data = self.input.take(size);
            read_pcm(&mut data, format, &mut frames, emit)?;
            if data.limit() > 0 {
                return Err(cut_short());
            }
            self.advance(size);
            if !self.sound_goes_on(size % 2)? {
                return self.read_up_to(size % 2).map(drop);
            }
        }
        read_pcm(self.input, format, &mut frames, emit)
    }

    /// A recorder that updates its header now and then, and dies, leaves sound past the stated end of the file.
    fn sound_goes_on(&mut self, pad_bytes: u64) -> Result<bool> {
        let at_stated_end = self.left_bytes.is_some_and(|left| left <= pad_bytes);
        let next = self.input.fill_buf()?.get(pad_bytes as usize..).and_then(|next| next.first_chunk::<8>());
        let is_sound = |next: &[u8; 8]| {
            let is_chunk = next[..4].iter().all(|byte| byte.is_ascii_alphanumeric() || *byte == b' ');
            !is_chunk && !next.starts_with(b"ID3") && !next.starts_with(b"TAG")
        };
        Ok(at_stated_end && next.is_some_and(is_sound))
    }

    fn read_up_to(&mut self, limit_bytes: u64) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.input.take(limit_bytes).read_to_end(&mut bytes)?;
        self.advance(bytes.len() as u64);
        Ok(bytes)
    }

    fn advance(&mut self, bytes: u64) {
        self.left_bytes = self.left_bytes.map(|left| left.saturating_sub(bytes));
    }

    fn number(&self, bytes: &[u8]) -> u64 {
        let shift_in = |number: u64, byte: &u8| number << 8 | u64::from(*byte);
        if self.big_endian { bytes.iter().fold(0, shift_in) } else { bytes.iter().rfold(0, shift_in) }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::super::wav_header::header;
    use super::*;
    use crate::batch::testing::seeded;

    const SOUND: &[u8] = &[1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16];
    const FMT: &[u8] = b"fmt \x10\0\0\0\x01\0\x01\0\x44\xac\0\0\x88\x58\x01\0\x02\0\x10\0";

    fn wav(riff_bytes: u32, before: &[u8], data_bytes: u32, rest: &[u8]) -> Vec<u8> {
        [b"RIFF", &riff_bytes.to_le_bytes()[..], b"WAVE", FMT, before, b"data", &data_bytes.to_le_bytes(), rest]
            .concat()
    }

    fn read(mut file: &[u8]) -> Result<(String, Vec<u8>)> {
        let (mut name, mut sound) = (String::new(), Vec::new());
        read_wav(&mut file, &mut |format, pcm| {
            name = format.to_string();
            sound.extend(pcm);
            Ok(())
        })?;
        Ok((name, sound))
    }

    #[test]
    fn every_real_header_gives_the_same_sound() {
        let with_tags = [SOUND, b"LIST\x04\0\0\0INFO"].concat();
        let files = [
            ("plain", wav(52, b"", 16, SOUND)),
            ("piped by ffmpeg", wav(u32::MAX, b"", u32::MAX, SOUND)),
            ("piped by sox", wav(0x7fff_f024, b"", 0x7fff_f000, SOUND)),
            ("piped by arecord", wav(0x8000_0024, b"", 0x8000_0000, SOUND)),
            ("never finished", wav(36, b"", 0, &[SOUND, &[17]].concat())),
            ("never begun", wav(0, b"", 0, SOUND)),
            ("last updated early", wav(40, b"", 4, SOUND)),
            ("with a short outer size", wav(44, b"", 16, SOUND)),
            ("with an odd chunk", wav(64, b"junk\x03\0\0\0abc\0", 16, SOUND)),
            ("with tags", wav(64, b"", 16, &with_tags)),
            ("with uncounted tags", wav(52, b"", 16, &with_tags)),
            ("joined", [wav(44, b"", 8, &SOUND[..8]), wav(44, b"", 8, &SOUND[8..])].concat()),
        ];
        for (name, file) in files {
            assert_eq!(read(&file).unwrap(), ("44100 Hz mono s16le".into(), SOUND.into()), "{name}");
        }
    }

    #[test]
    fn tags_after_no_sound_are_not_sound() {
        assert!(read(&wav(48, b"", 0, b"LIST\x04\0\0\0INFO")).unwrap().1.is_empty());
    }

    #[test]
    fn a_finished_file_cut_anywhere_is_named_as_cut() {
        let file = wav(52, b"", 16, SOUND);
        for length in 0..file.len() {
            assert_eq!(read(&file[..length]).unwrap_err().to_string(), "the file is cut short", "at {length}");
        }
    }

    #[test]
    fn past_4_gib_our_header_is_rf64_with_the_whole_size() {
        let size = (4 << 30) + 16;
        let header = header(Format::default(), Some(size));
        assert_eq!(
            (&header[..4], &header[12..16], &header[28..36]),
            (&b"RF64"[..], &b"ds64"[..], &size.to_le_bytes()[..])
        );
        // A reader that kept only 32 bits of the size would take this file for whole.
        assert_eq!(read(&[&header, SOUND].concat()).unwrap_err().to_string(), "the file is cut short");

        let mut small = header;
        small[32] = 0;
        assert_eq!(read(&[&small, SOUND, b"LIST\x04\0\0\0INFO"].concat()).unwrap().1, SOUND);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn any_damage_gives_whole_frames_or_an_error(changes in prop::collection::vec((0..60_usize, any::<u8>()), 1..4)) {
            let mut file = wav(52, b"", 16, SOUND);
            changes.into_iter().for_each(|(at, byte)| file[at] = byte);
            let mut whole = true;
            let _ = read_wav(&mut &file[..], &mut |format, pcm| {
                whole &= pcm.len() % format.frame_bytes() == 0;
                Ok(())
            });
            prop_assert!(whole);
        }
    }
}
