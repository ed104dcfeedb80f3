//! Tells what kind of audio a file holds, and decodes it.

use std::fmt;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read, Seek};
use std::os::fd::AsFd;
use std::path::PathBuf;

use super::{OnSound, changes, cut_short, extension, flac, lossy, read_wav, tags, unsupported};
use crate::audio::format::WholeFrames;
use crate::audio::{Format, PartialFormat};
use crate::{Error, Parameter, Result};

/// Reaches the name of the codec in an Ogg file.
const HEAD_BYTES: usize = 36;
/// Holds several frames of any MP3 or AAC.
const TRIAL_BYTES: u64 = 16 << 10;
const READ_BYTES: usize = 64 << 10;
/// Formats that we can name but not decode, by where their signatures are.
const OTHER_FORMATS: [(usize, &[u8], &str); 16] = [
    (0, b"FORM", "AIFF"),
    (0, b"caff", "CAF"),
    (0, b".snd", "AU"),
    (0, b"\x1a\x45\xdf\xa3", "WebM or Matroska"),
    (0, b"\x30\x26\xb2\x75", "WMA"),
    (0, b"#!AMR", "AMR"),
    (0, b"wvpk", "WavPack"),
    (0, b"MAC ", "Monkey's Audio"),
    (0, b"TTA1", "True Audio"),
    (0, b"DSD ", "DSD"),
    (0, b"MThd", "MIDI"),
    (0, b"FLV\x01", "FLV"),
    (0, b"riff\x2e\x91", "Wave64"),
    (8, b"AVI LIST", "AVI"),
    (28, b"Speex   ", "Speex"),
    (28, b"OpusHead", "Opus"),
];
/// The same, for signatures that are so short that plain samples may have them.
const OTHER_EXTENSIONS: [(&str, &str); 5] =
    [("ac3", "AC-3"), ("eac3", "E-AC-3"), ("dts", "DTS"), ("ts", "MPEG-TS"), ("latm", "AAC in LATM")];

/// Where an audio file comes from.
#[derive(Clone, Debug)]
pub enum AudioInput {
    /// A file, or a named pipe.
    Path(PathBuf),
    /// Standard input.
    Stdin,
}

impl fmt::Display for AudioInput {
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
    Ogg,
    /// MP3 and AAC, which have no signature.
    Frames,
    Raw,
}

/// Decodes all of `input`, which must keep one format. `named` is the format of raw PCM.
pub(in crate::audio) fn decode(input: &AudioInput, named: PartialFormat, emit: &mut OnSound<'_>) -> Result<()> {
    let (mut file, extension) = match input {
        AudioInput::Path(path) => (File::open(path)?, extension(path)),
        AudioInput::Stdin => (File::from(io::stdin().as_fd().try_clone_to_owned()?), String::new()),
    };
    let mut head = Vec::new();
    let is_tagged = read_past_tags(&mut file, &mut head)?;
    let container = identify(&mut file, &mut head, &extension, named.encoding.is_some(), is_tagged)?;
    let mut extent = None;
    if container != Container::Raw && file.metadata()?.is_file() {
        let start = file.stream_position()? - head.len() as u64;
        extent = Some(start..tags::end_of_sound(&file, start..file.metadata()?.len())?);
    }
    let length = extent.as_ref().map_or(u64::MAX, |extent| extent.end - extent.start);
    let mut reader = BufReader::with_capacity(READ_BYTES, Cursor::new(head).chain(file.try_clone()?).take(length));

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
        Container::Mp4 if let Some(extent) = extent => lossy::read_mp4(file, extent, emit),
        Container::Mp4 => {
            // The index may be at the end, so a pipe is first copied to a file.
            let mut copy = tempfile::tempfile()?;
            let length = io::copy(&mut reader, &mut copy)?;
            lossy::read_mp4(copy, 0..length, emit)
        }
        Container::Ogg => lossy::read_packets(reader, emit),
        Container::Frames => lossy::read_packets(tags::Untagged::new(reader), emit),
        Container::Raw => {
            let mut frames = WholeFrames::default();
            read_pcm(&mut reader, named.or_default()?, &mut frames, emit)?;
            if frames.remainder().is_empty() { Ok(()) } else { Err(cut_short().hint("it ends inside a frame")) }
        }
    }
}

/// Leaves the first bytes after any tags in `head`, and tells whether there were tags.
fn read_past_tags(file: &mut File, head: &mut Vec<u8>) -> io::Result<bool> {
    let mut is_tagged = false;
    loop {
        file.take((HEAD_BYTES - head.len()) as u64).read_to_end(head)?;
        // Some taggers pad with zeros that their tag's size leaves out. An MP4 starts with zeros of its own.
        let is_padding = is_tagged && head.first() == Some(&0) && head.get(4..8) != Some(b"ftyp");
        let Some(length) = tags::length_at(head).or(is_padding.then_some(1)) else { return Ok(is_tagged) };
        let in_head = head.drain(..head.len().min(length as usize)).len();
        io::copy(&mut file.take(length - in_head as u64), &mut io::sink())?;
        is_tagged = true;
    }
}

/// Goes by the content, and by the name only where the content cannot tell. Adds what it reads to `head`.
fn identify(
    file: &mut File,
    head: &mut Vec<u8>,
    extension: &str,
    has_encoding: bool,
    is_tagged: bool,
) -> Result<Container> {
    let named_frames = matches!(extension, "mp3" | "aac");
    let may_be_raw = has_encoding && !named_frames && !matches!(extension, "wav" | "flac" | "ogg" | "m4a" | "mp4");
    let not_audio = |what| Error::failed(what).hint("ktape reads WAV, FLAC, ALAC, Ogg Vorbis, MP3, AAC and raw PCM");
    let is_here = |(at, signature, _): &&(usize, &[u8], &str)| head.get(*at..at + signature.len()) == Some(signature);
    if let Some((_, _, name)) = OTHER_FORMATS.iter().find(is_here) {
        return Err(unsupported(name));
    }
    Ok(match &head[..] {
        [] if is_tagged => return Err(cut_short().hint("it has tags, but no sound")),
        [] => return Err(Error::failed("the file is empty, so it is not audio")),
        [b'R', b'I', b'F', b'F' | b'X', ..] | [b'R', b'F', b'6', b'4', ..] | [b'B', b'W', b'6', b'4', ..] => {
            Container::Wav
        }
        [b'f', b'L', b'a', b'C', ..] => Container::Flac,
        [_, _, _, _, b'f', b't', b'y', b'p', ..] => Container::Mp4,
        [b'O', b'g', b'g', b'S', ..] => Container::Ogg,
        _ if is_tagged => Container::Frames,
        _ if matches!(extension, "raw" | "pcm") => Container::Raw,
        // Plain samples often start with the 11 bits that start a frame of MP3 or AAC, so only a trial can tell.
        _ if named_frames || matches!(head[..], [0xff, 0xe0..=0xfe, ..]) => {
            file.take(TRIAL_BYTES).read_to_end(head)?;
            match lossy::decodes(head) {
                Ok(true) => Container::Frames,
                _ if may_be_raw => Container::Raw,
                outcome => {
                    return Err(outcome.err().unwrap_or_else(|| not_audio("the file is not audio, or is damaged")));
                }
            }
        }
        _ if let Some((_, name)) = OTHER_EXTENSIONS.iter().find(|(own, _)| *own == extension) => {
            return Err(unsupported(name));
        }
        _ if may_be_raw => Container::Raw,
        _ => {
            let raw = "for raw PCM, name it *.raw or say what it holds";
            return Err(not_audio("the file is not audio of a known format").hint_with(raw, Parameter::Encoding));
        }
    })
}

/// Reads plain samples to the end, handing each on as soon as it comes.
pub(super) fn read_pcm(
    reader: &mut dyn BufRead,
    format: Format,
    frames: &mut WholeFrames,
    emit: &mut OnSound<'_>,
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
