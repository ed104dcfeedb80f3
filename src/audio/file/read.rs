//! Tells what kind of audio a file holds, and decodes it.

use std::fmt;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read, Seek};
use std::path::PathBuf;

use super::{Emit, changes, cut_short, extension, flac, lossy, read_wav};
use crate::audio::format::WholeFrames;
use crate::audio::{Format, PartialFormat};
use crate::{Error, Result};

const MAGIC_BYTES: u64 = 12;
/// Holds several frames of any MP3 or AAC.
const TRIAL_BYTES: u64 = 16 << 10;
const READ_BYTES: usize = 64 << 10;

/// Where an audio file comes from.
#[derive(Clone, Debug)]
pub enum Input {
    /// A file, or a named pipe.
    Path(PathBuf),
    /// Standard input.
    Stdin,
}

impl fmt::Display for Input {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Path(path) => path.display().fmt(f),
            Self::Stdin => f.write_str("standard input"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Container {
    Wav,
    Flac,
    Mp4,
    /// Ogg, MP3 and AAC, which are read from front to back.
    Packets,
    Raw,
}

/// Decodes all of `input`, which must keep one format. `named` is the format of raw PCM.
pub(in crate::audio) fn decode(input: &Input, named: PartialFormat, emit: &mut Emit<'_>) -> Result<()> {
    let (mut reader, extension): (Box<dyn Read + Send + Sync>, _) = match input {
        Input::Path(path) => (Box::new(File::open(path)?), extension(path)),
        Input::Stdin => (Box::new(io::stdin()), String::new()),
    };
    let mut head = Vec::new();
    let container = identify(&mut reader, &mut head, &extension, named.encoding.is_some())?;
    let mut reader = BufReader::with_capacity(READ_BYTES, Cursor::new(head).chain(reader));

    let mut first = None;
    let emit = &mut |format: Format, pcm: &[u8]| match *first.get_or_insert(format) {
        first if first == format => emit(format, pcm),
        first if first.sample_rate == format.sample_rate => {
            Err(changes(format_args!("format from {first} to {format}")))
        }
        first => Err(changes(format_args!("sample rate from {} to {} Hz", first.sample_rate, format.sample_rate))),
    };
    match container {
        Container::Wav => read_wav(&mut reader, emit),
        Container::Flac => flac::read(&mut reader, emit),
        Container::Mp4 => lossy::read_mp4(seekable(input, &mut reader)?, emit),
        Container::Packets => lossy::read_packets(reader, emit),
        Container::Raw => {
            let mut frames = WholeFrames::default();
            read_pcm(&mut reader, named.or_default()?, &mut frames, emit)?;
            if frames.remainder().is_empty() { Ok(()) } else { Err(cut_short().hint("it ends inside a frame")) }
        }
    }
}

/// Goes by the content, and by the name only where the content cannot tell. Leaves what it has read in `head`.
fn identify(reader: &mut impl Read, head: &mut Vec<u8>, extension: &str, has_encoding: bool) -> Result<Container> {
    reader.take(MAGIC_BYTES).read_to_end(head)?;
    let named_raw = matches!(extension, "raw" | "pcm");
    let named_packets = matches!(extension, "mp3" | "aac");
    let may_be_raw = has_encoding && !matches!(extension, "wav" | "flac" | "ogg" | "m4a" | "mp4");
    let not_audio = |what| Error::failed(what).hint("ktape reads WAV, FLAC, Ogg Vorbis, MP3, AAC and raw PCM");
    Ok(match &head[..] {
        [] => return Err(Error::failed("the file is empty, so it is not audio")),
        [b'R', b'I', b'F', b'F' | b'X', ..] | [b'R', b'F', b'6', b'4', ..] | [b'B', b'W', b'6', b'4', ..] => {
            Container::Wav
        }
        [b'f', b'L', b'a', b'C', ..] => Container::Flac,
        [_, _, _, _, b'f', b't', b'y', b'p', ..] => Container::Mp4,
        [b'O', b'g', b'g', b'S', ..] | [b'I', b'D', b'3', 2..=4, 0, ..] => Container::Packets,
        _ if [&b"FORM"[..], b"caff", b".snd", b"\x1a\x45\xdf\xa3"].iter().any(|magic| head.starts_with(magic)) => {
            return Err(not_audio("this kind of audio file is not supported"));
        }
        _ if named_raw => Container::Raw,
        // Plain samples often start with the 11 bits that start a frame of MP3 or AAC, so only a trial can tell.
        _ if named_packets || matches!(head[..], [0xff, 0xe0..=0xfe, ..]) => {
            reader.take(TRIAL_BYTES).read_to_end(head)?;
            match lossy::decodes(head) {
                true => Container::Packets,
                false if may_be_raw && !named_packets => Container::Raw,
                false => return Err(not_audio("the file is not audio, or is damaged")),
            }
        }
        _ if may_be_raw => Container::Raw,
        _ => return Err(not_audio("the file is not audio").hint("for raw PCM, name it *.raw or give its --encoding")),
    })
}

/// An MP4's index may be at its end, so a pipe is first copied to a temporary file.
fn seekable(input: &Input, reader: &mut impl Read) -> io::Result<File> {
    if let Input::Path(path) = input
        && path.is_file()
    {
        return File::open(path);
    }
    let mut copy = tempfile::tempfile()?;
    io::copy(reader, &mut copy)?;
    copy.rewind()?;
    Ok(copy)
}

/// Reads plain samples to the end, handing each on as soon as it comes.
pub(super) fn read_pcm(
    reader: &mut dyn BufRead,
    format: Format,
    frames: &mut WholeFrames,
    emit: &mut Emit<'_>,
) -> Result<()> {
    loop {
        let piece = reader.fill_buf()?;
        let length = piece.len();
        if length == 0 {
            return Ok(());
        }
        emit(format, &frames.complete(piece, format))?;
        reader.consume(length);
    }
}
