//! Audio files as ffmpeg, phones and taggers write them.

use std::fs;
use std::process::Command;

use super::files::{decoded, distance_from_sine, import};
use super::{noise, sample};
use crate::support::{Folder, output_of};

const VIDEO: &str = "-f lavfi -i color=size=32x32:rate=5:duration=1";

/// One second of the samples' sine.
fn made_by_ffmpeg(name: &str, flags: &str) -> Vec<u8> {
    let folder = Folder::new();
    let line = format!("-v error -f lavfi -i sine=440:sample_rate=22050:duration=1 {flags} {}", folder.path(name));
    output_of(Command::new("ffmpeg").args(line.split_whitespace()));
    fs::read(folder.path(name)).unwrap()
}

/// Its picture is noise, which is full of what looks like frames of sound.
fn id3v2(picture_bytes: usize, has_footer: bool) -> Vec<u8> {
    let size = [21, 14, 7, 0].map(|shift| (picture_bytes >> shift & 0x7f) as u8);
    let fields = [&[4, 0, u8::from(has_footer) << 4][..], &size].concat();
    let footer = if has_footer { [b"3DI", &fields[..]].concat() } else { Vec::new() };
    [b"ID3", &fields[..], &noise(1, picture_bytes), &footer].concat()
}

fn ape(has_header: bool) -> Vec<u8> {
    let fields = |flags| [*b"APET", *b"AGEX"].into_iter().chain([2000, 100_032, 1, flags, 0, 0].map(u32::to_le_bytes));
    let header = fields(0xa000_0000).flatten().filter(|_| has_header);
    header.chain(noise(2, 100_000)).chain(fields(u32::from(has_header) << 31).flatten()).collect()
}

#[test]
fn tags_and_cover_art_make_no_difference() {
    let id3v1 = [b"TAG", &[b'x'; 125][..]].concat();
    let before = [id3v2(100_000, false), id3v2(50, true), vec![0; 100]].concat();
    let after = [ape(false), id3v2(100_000, true), ape(true), b"LYRICSBEGIN000011LYRICS200".into(), id3v1].concat();
    let samples = ["sine.flac", "sine.ogg", "sine.mp3", "sine.aac", "sine.m4a"]
        .map(|name| (name, sample(&format!("audio/{name}"))));
    let of_unknown_length = ["piped.wav", "piped.flac"].map(|name| (name, made_by_ffmpeg(name, "-seekable 0")));
    for (name, plain) in samples.into_iter().chain(of_unknown_length) {
        let expected = decoded(name, &plain, "");
        assert!(decoded(name, &[&before[..], &plain, &after].concat(), "") == expected, "{name}");
        assert!(decoded("-", &[&before[..], &plain].concat(), "") == expected, "{name} in a pipe");
    }
}

#[test]
fn tags_between_joined_files_are_skipped_in_a_pipe_too() {
    for plain in ["audio/sine-16k-bare.mp3", "audio/sine.aac"].map(sample) {
        let tagged = [id3v2(100_000, false), plain.clone(), ape(true)].concat();
        assert!(decoded("-", &tagged.repeat(2), "") == decoded("-", &plain.repeat(2), ""));
    }
}

#[test]
fn all_of_a_fragmented_mp4_is_imported() {
    for layout in ["frag_keyframe", "frag_keyframe+empty_moov", "dash"] {
        for video in [String::new(), format!("{VIDEO} -c:v mpeg4")] {
            let file = made_by_ffmpeg("in.mp4", &format!("{video} -movflags {layout} -frag_duration 200000"));
            let frames = decoded("in.mp4", &file, "").1.len() / 2;
            // With no edit list, the encoder's first packet and its padding count as sound.
            assert!((22_050..=23 * 1024).contains(&frames), "{layout} {video}: {frames}");
            for name in ["moof", "mdat"] {
                let inside = memchr::memmem::rfind(&file, name.as_bytes()).unwrap() + 12;
                import("in.mp4", &file[..inside], "").1.exited(1).said(&["cut short"]);
            }
        }
    }
}

#[test]
fn an_mp4_gives_exactly_its_sound_whatever_else_it_holds() {
    for (name, flags) in [
        ("in.m4a", "-movflags faststart".to_owned()),
        ("in.m4a", "-c:a alac".to_owned()),
        ("in.mp4", format!("{VIDEO} -c:v libx265 -x265-params log-level=none")),
        ("in.mov", format!("{VIDEO} -c:v mpeg4 -timecode 01:00:00:00")),
    ] {
        let (format, pcm) = decoded(name, &made_by_ffmpeg(name, &flags), "");
        assert_eq!((format.as_str(), pcm.len() / 2), ("s16le/22050/1", 22_050), "{flags}");
        assert!(distance_from_sine(&pcm, 22_050.0) < 250.0, "{flags}");
    }
    let deep = made_by_ffmpeg("in.m4a", "-c:a alac -sample_fmt s32p");
    assert_eq!(decoded("in.m4a", &deep, "").0, "s24le/22050/1");
}

#[test]
fn what_an_editor_trimmed_off_an_mp4_is_left_out() {
    let mut file = sample("audio/sine.m4a");
    let first_edit = memchr::memmem::find(&file, b"elst").unwrap() + 12;
    let length = file[first_edit..].first_chunk_mut().unwrap();
    *length = (u32::from_be_bytes(*length) / 2).to_be_bytes();
    assert_eq!(decoded("in.m4a", &file, "").1.len() / 2, 22_050 / 2);
}

#[test]
fn a_format_that_cannot_be_decoded_is_named_even_if_raw_samples_are_expected() {
    for (name, flags, format) in [
        ("in.opus", "", "Opus"),
        ("in.mp4", "-c:a libopus", "Opus"),
        ("in.mp4", "-c:a ac3", "AC-3"),
        ("in.aac", "-ac 6", "more than two channels"),
        ("in.wav", "-c:a adpcm_ms", "ADPCM"),
        ("in.aiff", "", "AIFF"),
        ("in.webm", "", "WebM"),
        ("in.wma", "", "WMA"),
    ] {
        import(name, &made_by_ffmpeg(name, flags), "--encoding s16le").1.exited(1).said(&[
            format,
            "not supported",
            "ffmpeg",
        ]);
    }
}
