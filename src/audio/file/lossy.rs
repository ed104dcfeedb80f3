//! Reads Ogg, MP3, AAC and MP4 with symphonia.

use std::fs::File;
use std::io::{Cursor, Read};
use std::ops::Range;

use symphonia::core::codecs::audio::{AudioDecoder, well_known as codecs};
use symphonia::core::errors::Error as SymphoniaError;
use symphonia::core::formats::probe::Hint;
use symphonia::core::formats::{FormatReader, Track, TrackType};
use symphonia::core::io::{MediaSource, MediaSourceStream, ReadOnlySource};
use symphonia::core::packet::Packet;
use symphonia::core::units::Duration as Ticks;

use super::mp4::{AudioOnly, Edit};
use super::{OnSound, changes, cut_short, damaged, read_error, unsupported};
use crate::audio::{Encoding, Format};
use crate::{Error, Result};

/// How many packets in a row must decode for a file with no signature to count as audio.
const TRIAL_PACKETS: usize = 3;

/// Symphonia is not told that the input can seek: it would guess an MP3's length, and drop whatever lies past that.
pub(super) fn read_packets(input: impl Read + Send + Sync + 'static, emit: &mut OnSound<'_>) -> Result<()> {
    let mut reader = open(Box::new(ReadOnlySource::new(input)))?;
    while read_track(reader.as_mut(), None, emit)? {}
    Ok(())
}

pub(super) fn read_mp4(file: File, extent: Range<u64>, emit: &mut OnSound<'_>) -> Result<()> {
    let (mp4, edit) = AudioOnly::open(file, extent)?;
    let is_cut = mp4.ends_inside_fragment()?;
    let read = read_track(open(Box::new(mp4))?.as_mut(), Some(edit), emit);
    if is_cut { Err(cut_short()) } else { read.map(drop) }
}

/// Whether `head` is the start of an MP3 or AAC file. It is an error if it is one that we cannot decode.
pub(super) fn decodes(head: &[u8]) -> Result<bool> {
    let Ok(mut reader) = open(Box::new(ReadOnlySource::new(Cursor::new(head.to_vec())))) else { return Ok(false) };
    decoder_for(audio_track(reader.as_ref())?)?;
    let mut packets = 0;
    let outcome = read_track(reader.as_mut(), None, &mut |_, _| {
        packets += 1;
        Ok(())
    });
    Ok(packets >= TRIAL_PACKETS || (packets > 0 && outcome.is_ok()))
}

fn open(source: Box<dyn MediaSource>) -> Result<Box<dyn FormatReader>> {
    let stream = MediaSourceStream::new(source, Default::default());
    symphonia::default::get_probe().probe(&Hint::new(), stream, Default::default(), Default::default()).map_err(explain)
}

fn audio_track(reader: &dyn FormatReader) -> Result<&Track> {
    reader.first_track(TrackType::Audio).ok_or_else(|| Error::failed("the file has no audio track"))
}

fn decoder_for(track: &Track) -> Result<(Box<dyn AudioDecoder>, Encoding)> {
    let parameters = track.codec_params.as_ref().and_then(|parameters| parameters.audio());
    let name = match parameters.map(|parameters| parameters.codec) {
        Some(codecs::CODEC_ID_AAC) => "HE-AAC, or AAC with more than two channels,",
        Some(codecs::CODEC_ID_OPUS) => "Opus",
        Some(codecs::CODEC_ID_AC3) => "AC-3",
        Some(codecs::CODEC_ID_EAC3) => "E-AC-3",
        Some(codecs::CODEC_ID_DCA) => "DTS",
        _ => "the file's codec",
    };
    let parameters = parameters.ok_or_else(|| unsupported(name))?;
    let decoder = symphonia::default::get_codecs().make_audio_decoder(parameters, &Default::default());
    let decoder = decoder.map_err(|_| unsupported(name))?;
    // ALAC states its depth in the 6th byte of its settings. A lossy codec has none.
    let alac_bits = parameters.extra_data.as_ref().filter(|_| parameters.codec == codecs::CODEC_ID_ALAC);
    let bits = alac_bits.and_then(|settings| settings.get(5)).map(|bits| u32::from(*bits));
    Ok((decoder, Encoding::signed(bits.or(parameters.bits_per_sample).unwrap_or(16))))
}

/// Decodes the audio track, or the part of it that `edit` picks. Returns whether another track is chained to it.
fn read_track(reader: &mut dyn FormatReader, edit: Option<Edit>, emit: &mut OnSound<'_>) -> Result<bool> {
    let track = audio_track(reader)?.clone();
    let (mut decoder, encoding) = decoder_for(&track)?;
    let (mut position, mut samples, mut pcm) = (0, Vec::<f64>::new(), Vec::new());
    loop {
        let mut packet = match reader.next_packet() {
            Ok(Some(packet)) if packet.track_id == track.id => packet,
            Ok(Some(_)) => continue,
            Ok(None) if track.num_frames.is_some_and(|frames| position < frames) => return Err(cut_short()),
            Ok(None) => return Ok(false),
            Err(SymphoniaError::ResetRequired) => return Ok(true),
            Err(error) => return Err(explain(error)),
        };
        keep_joined_sound(&mut packet, &track);
        let decoded = decoder.decode(&packet).map_err(explain)?;
        let (channels, frames) = (decoded.spec().channels().count(), decoded.frames() as u64);
        let format = Format::new(decoded.spec().rate(), channels as u16, encoding)?;
        decoded.copy_to_vec_interleaved(&mut samples);
        let keep = edit.as_ref().map_or([0, u64::MAX], |edit| edit.frames(format.sample_rate));
        let [start, end] = keep.map(|at| at.saturating_sub(position).min(frames) as usize * channels);
        position += frames;
        pcm.clear();
        encoding.encode(samples.iter().copied().take(end).skip(start), &mut pcm);
        emit(format, &pcm)?;
    }
}

/// Where MP3s were joined end to end, symphonia takes all but the first for the first one's padding.
fn keep_joined_sound(packet: &mut Packet, track: &Track) {
    let padded_end = track.num_frames.map(|frames| frames.saturating_add(track.padding.unwrap_or(0).into()));
    if padded_end.is_some_and(|end| u64::try_from(packet.pts.get()).is_ok_and(|start| start >= end)) {
        packet.trim_end = Ticks::ZERO;
    }
}

fn explain(error: SymphoniaError) -> Error {
    match error {
        SymphoniaError::IoError(error) => read_error(error),
        SymphoniaError::DecodeError(cause) if cause.contains("signal spec") => changes("sample rate or channels"),
        SymphoniaError::Unsupported(what) => {
            Error::failed(format_args!("the file is cut short, or is not audio that ktape can read ({what})"))
        }
        other => damaged(other),
    }
}
