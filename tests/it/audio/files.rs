//! Audio files in and out, through a cassette.

use std::f64::consts::TAU;
use std::fs;

use super::{noise, sample};
use crate::support::{Finished, Folder, files_under, ktape};

/// A WAV file with the plainest header.
fn wav(tag: u16, sample_rate: u32, channels: u16, bits: u16, sound: &[u8]) -> Vec<u8> {
    let (frame_bytes, size) = (channels * bits / 8, sound.len() as u32);
    let fields = [
        &tag.to_le_bytes()[..],
        &channels.to_le_bytes(),
        &sample_rate.to_le_bytes(),
        &(sample_rate * u32::from(frame_bytes)).to_le_bytes(),
        &frame_bytes.to_le_bytes(),
        &bits.to_le_bytes(),
    ];
    [
        b"RIFF",
        &(36 + size).to_le_bytes()[..],
        b"WAVEfmt \x10\0\0\0",
        &fields.concat(),
        b"data",
        &size.to_le_bytes(),
        sound,
    ]
    .concat()
}

pub(super) fn import(name: &str, content: &[u8], flags: &str) -> (Folder, Finished) {
    let folder = Folder::new();
    let file = if name == "-" { name.to_owned() } else { folder.write(name, content) };
    let run = ktape(format!("audio import {file} --cassette cassette --json {flags}"))
        .in_folder(folder.root())
        .stdin(content)
        .run();
    (folder, run)
}

fn export(folder: &Folder, name: &str) -> Vec<u8> {
    ktape(format!("audio export {name} --cassette cassette")).in_folder(folder.root()).succeeds();
    fs::read(folder.path(name)).unwrap()
}

/// The format that a file is imported in, and its samples.
#[track_caller]
pub(super) fn decoded(name: &str, content: &[u8], flags: &str) -> (String, Vec<u8>) {
    let (folder, run) = import(name, content, flags);
    let format = &run.exited(0).json()["format"];
    let format = format!("{}/{}/{}", format["encoding"].as_str().unwrap(), format["sample_rate"], format["channels"]);
    (format, export(&folder, "out.raw"))
}

/// The mean distance from the samples' sine, whose amplitude is 4096.
pub(super) fn distance_from_sine(pcm: &[u8], sample_rate: f64) -> f64 {
    let samples = pcm.as_chunks().0.iter().map(|bytes| f64::from(i16::from_le_bytes(*bytes)));
    let distances =
        samples.enumerate().map(|(frame, got)| (got - 4096.0 * (TAU * 440.0 * frame as f64 / sample_rate).sin()).abs());
    distances.sum::<f64>() / (pcm.len() / 2) as f64
}

#[test]
fn every_kind_of_wav_keeps_its_format_and_samples() {
    let kinds = [
        (1, 1, 8, "u8/8000/1"),
        (1, 2, 16, "s16le/8000/2"),
        (1, 3, 24, "s24le/8000/3"),
        (1, 1, 32, "s32le/8000/1"),
        (3, 2, 32, "f32le/8000/2"),
        (3, 1, 64, "f64le/8000/1"),
        (6, 1, 8, "alaw/8000/1"),
        (7, 1, 8, "mulaw/8000/1"),
    ];
    for (tag, channels, bits, format) in kinds {
        let sound = noise(1, 999 * usize::from(channels * bits / 8));
        let original = wav(tag, 8000, channels, bits, &sound);
        let written = export(&import("in.wav", &original, "").0, "out.wav");
        assert!(super::has_run(&written, &original[20..36]), "{format}: the format's fields");
        assert_eq!(u32::from_le_bytes(written[4..8].try_into().unwrap()) as usize, written.len() - 8);
        assert_eq!(decoded("-", &written, ""), (format.into(), sound));
    }
}

#[test]
fn big_endian_samples_are_turned_round_for_wav() {
    let header = b"RIFX\0\0\0\x28WAVEfmt \0\0\0\x10\0\x01\0\x01\0\0\x1f\x40\0\0\x3e\x80\0\x02\0\x10data\0\0\0\x04";
    let (folder, _) = import("in.wav", &[&header[..], &[1, 2, 3, 4]].concat(), "");
    assert_eq!(export(&folder, "out.raw"), [1, 2, 3, 4]);
    assert!(export(&folder, "out.wav").ends_with(b"data\x04\0\0\0\x02\x01\x04\x03"));
}

#[test]
fn flac_holds_every_depth_without_loss() {
    for (encoding, channels) in [("s8", 2), ("s16le", 6), ("s24le", 2), ("s32le", 1)] {
        let sound = noise(2, 60_000);
        let (folder, _) = import("in.raw", &sound, &format!("--encoding {encoding} --channels {channels}"));
        assert_eq!(decoded("-", &export(&folder, "out.flac"), ""), (format!("{encoding}/44100/{channels}"), sound));
    }
    let (folder, _) = import("in.raw", &[0; 8], "--encoding f32le");
    ktape("audio export out.flac --cassette cassette")
        .in_folder(folder.root())
        .fails(2, &["FLAC cannot hold f32le", ".wav"]);
}

#[test]
fn compressed_files_have_their_length_and_their_sound_from_a_file_or_a_pipe() {
    for (name, tolerance) in [("sine.flac", 1.0), ("sine.ogg", 250.0), ("sine.mp3", 250.0), ("sine.m4a", 250.0)] {
        let content = sample(&format!("audio/{name}"));
        let (format, pcm) = decoded(name, &content, "");
        assert_eq!((format.as_str(), pcm.len() / 2), ("s16le/22050/1", 22_050), "{name}");
        assert!(distance_from_sine(&pcm, 22_050.0) < tolerance, "{name}: {}", distance_from_sine(&pcm, 22_050.0));
        assert_eq!(decoded("-", &content, "").1, pcm, "{name}");
    }
}

#[test]
fn files_that_state_no_length_give_all_their_packets() {
    assert_eq!(decoded("-", &sample("audio/sine.aac"), "").1.len() / 2, 23 * 1024);
    assert_eq!(decoded("-", &sample("audio/sine-16k-bare.mp3"), "--encoding s16le").1.len() / 2, 30 * 576);
}

#[test]
fn files_joined_end_to_end_lose_nothing() {
    for name in ["sine.flac", "sine.ogg", "sine.mp3"] {
        let frames = decoded(name, &sample(&format!("audio/{name}")).repeat(2), "").1.len() / 2;
        assert!((44_100..46_500).contains(&frames), "{name}: {frames}");
    }
}

#[test]
fn a_format_on_the_command_line_converts() {
    let (format, pcm) = decoded("sine.flac", &sample("audio/sine.flac"), "--sample-rate 16000");
    assert_eq!((format.as_str(), pcm.len() / 2), ("s16le/16000/1", 16_000));
    assert!(distance_from_sine(&pcm, 16_000.0) < 10.0);

    let stereo = wav(1, 8000, 2, 16, &[0, 0x10, 0, 0x30]);
    assert_eq!(decoded("in.wav", &stereo, "--channels 1 --encoding s24be"), ("s24be/8000/1".into(), vec![0x20, 0, 0]));
}

#[test]
fn raw_samples_that_start_like_an_mp3_are_still_raw() {
    let sound = [&[0xff, 0xfb], &noise(3, 20_000)[..]].concat();
    assert_eq!(decoded("-", &sound, "--encoding mulaw --sample-rate 8000"), ("mulaw/8000/1".into(), sound));
}

#[test]
fn what_is_not_audio_is_named_and_leaves_no_cassette() {
    let (text, random) = (b"Dear diary,\ntoday I wrote no sound.\n".to_vec(), noise(4, 50_000));
    let files =
        [("notes.txt", &text), ("-", &text), ("empty.wav", &Vec::new()), ("fake.mp3", &random), ("fake.wav", &random)];
    for (name, content) in files {
        let (folder, run) = import(name, content, "--sample-rate 16000");
        run.exited(1).said(&["not audio", if name == "-" { "standard input" } else { name }]);
        assert!(!fs::exists(folder.path("cassette")).unwrap());
    }
}

#[test]
fn a_file_that_is_cut_short_is_named() {
    let compressed = ["sine.flac", "sine.ogg", "sine.mp3", "sine.m4a", "sine.aac"]
        .map(|name| (name, sample(&format!("audio/{name}"))));
    for (name, content) in compressed.into_iter().chain([("in.raw", noise(5, 1002))]) {
        import(name, &content[..content.len() - 333], "").1.exited(1).said(&[name, "cut short"]);
    }
    let sound = noise(5, 8000);
    let (folder, run) = import("in.wav", &wav(1, 8000, 1, 16, &sound)[..44 + 6000], "");
    run.exited(1).said(&["in.wav", "cut short", "the first 0.375 s"]);
    assert_eq!(export(&folder, "out.raw"), sound[..6000]);
}

#[test]
fn a_file_that_changes_its_rate_is_named() {
    let slower_flac = export(&import("in.raw", &noise(6, 20_000), "--sample-rate 16000").0, "out.flac");
    let pairs = [
        ("in.ogg", sample("audio/sine.ogg"), sample("audio/sine-16k.ogg")),
        ("in.mp3", sample("audio/sine.mp3"), sample("audio/sine-16k-bare.mp3")),
        ("in.flac", sample("audio/sine.flac"), slower_flac),
        ("in.wav", wav(1, 8000, 1, 16, &[1, 2]), wav(1, 16_000, 1, 16, &[1, 2])),
    ];
    for (name, first, second) in pairs {
        import(name, &[first, second].concat(), "").1.exited(1).said(&[name, "changes its sample rate"]);
    }
}

#[test]
fn export_overwrites_only_when_asked_and_leaves_nothing_when_it_fails() {
    let (folder, _) = import("in.raw", &[1, 2], "");
    let precious = folder.write("out/take.raw", "precious");
    let export =
        |flags: &str| ktape(format!("audio export {precious} --cassette cassette {flags}")).in_folder(folder.root());

    export("").fails(1, &["exists", "--force"]);
    export("--force --key nobody").fails(1, &["no sound"]);
    assert_eq!(fs::read(&precious).unwrap(), b"precious");
    export("--force").succeeds();
    assert_eq!(fs::read(&precious).unwrap(), [1, 2]);
    assert_eq!(files_under(folder.path("out"), "").len(), 1);
}

#[test]
fn export_to_a_pipe_is_a_wav_that_can_be_imported() {
    let sound = noise(7, 9000);
    let (folder, _) = import("in.raw", &sound, "--encoding s24le");
    let piped = ktape("audio export - --cassette cassette").in_folder(folder.root()).succeeds().stdout;
    assert_eq!(decoded("-", &piped, ""), ("s24le/44100/1".into(), sound));
}

#[test]
fn info_shows_format_length_and_waveform() {
    let loud_then_quiet = [[0, 0x40].repeat(8000), [0, 0x08].repeat(8000)].concat();
    let (folder, _) = import("in.raw", &loud_then_quiet, "--sample-rate 8000 --key 42");
    let info = ktape("info cassette").in_folder(folder.root()).succeeds();
    assert!(info.text().contains("2.00 s of 8000 Hz mono s16le, key \"42\" on cassette/0"), "{}", info.text());
    assert!(info.text().contains(&("█".repeat(30) + &"▁".repeat(30))), "{}", info.text());
}

#[test]
fn info_estimates_a_long_stream_from_a_sample() {
    let (folder, _) = import("in.raw", &vec![0; 18_000_000], "--encoding f64le --sample-rate 22500");
    let sound = &ktape("info cassette --json").in_folder(folder.root()).succeeds().json()["sound"][0];
    assert_eq!((&sound["estimated"], sound["sound_seconds"].as_f64().unwrap().round()), (&true.into(), 100.0));
}
