//! Real device calls, against PulseAudio. Long chunks and delays keep them exact on a loaded machine.

use std::fs;

use super::virtual_devices::VirtualDevices;
use super::{assert_only, has_run, joined, noise};
use crate::support::{Folder, Ktape, Record, Running, Signal, kafka, ktape, wait_until};

const HIGH_RESOLUTION: &str = "--encoding s24le --sample-rate 48000 --channels 2";

/// Half a second in the default format, and in `HIGH_RESOLUTION`.
fn both_formats() -> [(VirtualDevices, &'static str, Vec<u8>); 2] {
    [
        (VirtualDevices::new(), "", noise(1, 44_100)),
        (VirtualDevices::with("s24le", 48_000, 2), HIGH_RESOLUTION, noise(2, 144_000)),
    ]
}

fn start(devices: &VirtualDevices, command: Ktape, phrase: &str) -> Running {
    let mut running = devices.wire(command).spawn();
    running.wait_for_stderr(phrase);
    running
}

fn record(devices: &VirtualDevices, flags: &str) -> Running {
    start(devices, kafka().ktape(format!("audio record --chunk 100ms {flags}")), "recording")
}

fn wait_for_end_of(topic: &str, sound: &[u8]) {
    wait_until("the sound's end", || has_run(&joined(&kafka().dump(topic)), &sound[sound.len() - 60..]));
}

#[test]
fn noise_is_bit_exact_from_microphone_to_topic() {
    for (devices, format, sound) in both_formats() {
        let topic = kafka().topic("mic", 1, &[]);
        let recorder = record(&devices, &format!("--topic {topic} {format}"));
        devices.speak(&sound);
        wait_for_end_of(&topic, &sound);
        recorder.stop(Signal::INT).exited(0);
        assert_only(&joined(&kafka().dump(&topic)), &sound);
    }
}

#[test]
fn noise_is_bit_exact_from_topic_to_speakers_however_it_is_cut() {
    for (devices, format, sound) in both_formats() {
        let (mut records, mut rest) = (Vec::new(), &sound[..]);
        for size in [1, 1024, 0, 7, 20_001].into_iter().cycle() {
            let Some(piece) = rest.split_off(..size.min(rest.len())).filter(|piece| size == 0 || !piece.is_empty())
            else {
                break;
            };
            records.extend([Record::new(piece), Record { value: None, ..Record::new("").keyed("a tombstone") }]);
        }
        let (topic, ear) = (kafka().topic_with("speakers", 1, &records), devices.listen());
        devices.wire(kafka().ktape(format!("audio play --topic {topic} {format}"))).succeeds();
        ear.assert_heard_only(&sound);
    }
}

#[test]
fn a_cassette_plays_with_no_broker_and_its_format_may_change() {
    let (devices, folder, sound) = (VirtualDevices::new(), Folder::new(), noise(3, 20_000));
    let swapped: Vec<u8> = sound.as_chunks().0.iter().flat_map(|[low, high]| [*high, *low]).collect();
    for (encoding, pcm) in [("s16be", &swapped[..10_000]), ("s16le", &sound[10_000..])] {
        ktape(format!("audio import - --encoding {encoding} --cassette cassette"))
            .in_folder(folder.root())
            .stdin(pcm)
            .succeeds();
    }
    let ear = devices.listen();
    devices.wire(ktape("audio play --cassette cassette --device speakers")).in_folder(folder.root()).succeeds();
    let heard = ear.heard();
    assert!(has_run(&heard, &sound[..10_000]) && has_run(&heard, &sound[10_000..]));
}

#[test]
fn a_format_that_the_microphone_lacks_is_converted_and_a_duration_is_exact() {
    let (devices, topic) = (VirtualDevices::new(), kafka().topic("phone", 1, &[]));
    let recorder = record(&devices, &format!("--topic {topic} --encoding mulaw --sample-rate 8000 --channels 2"));
    devices.speak(&0x4000_i16.to_le_bytes().repeat(22_050));
    recorder.stop(Signal::INT).exited(0);
    let half_scale = joined(&kafka().dump(&topic)).into_iter().filter(|code| [0x8f, 0x90].contains(code)).count();
    assert!((6000..=8100).contains(&half_scale), "half a second is 8000 samples, not {half_scale}");

    let topic = kafka().topic("brief", 1, &[]);
    record(&devices, &format!("--topic {topic} --duration 250ms")).wait().exited(0).said(&["only silence"]);
    assert_eq!(joined(&kafka().dump(&topic)).len(), 22_050);
}

#[test]
fn several_keys_are_listed_before_anything_is_played() {
    let records = [Record::new(noise(4, 400_000)).keyed("alice"), Record::new([1, 1]).keyed("bob")];
    let (devices, topic) = (VirtualDevices::new(), kafka().topic_with("calls", 1, &records));
    let ear = devices.listen();
    devices.wire(kafka().ktape(format!("audio play --topic {topic}"))).fails(2, &["alice", "bob", "--key"]);
    assert!(ear.heard().iter().all(|byte| *byte == 0));
}

#[test]
fn following_plays_what_comes_later_and_live_starts_at_the_end() {
    let (old, new) = (noise(5, 10_000), noise(6, 10_000));
    for (flags, plays_old) in [("--follow", true), ("--follow --from end", false), ("--live --delay 200ms", false)] {
        let (devices, topic) = (VirtualDevices::new(), kafka().topic_with("radio", 1, &[Record::new(old.clone())]));
        let ear = devices.listen();
        let player = start(&devices, kafka().ktape(format!("audio play --topic {topic} {flags}")), "playing");
        kafka().produce(&topic, &[Record::new(new.clone())]);
        ear.wait_for(&new);
        player.stop(Signal::INT).exited(0);
        assert_eq!(has_run(&ear.heard(), &old), plays_old, "{flags}");
    }
}

#[test]
fn live_playback_jumps_over_a_backlog_and_counts_it() {
    let (devices, topic) = (VirtualDevices::new(), kafka().topic("live", 1, &[]));
    let ear = devices.listen();
    let player =
        start(&devices, kafka().ktape(format!("audio play --topic {topic} --live --delay 200ms --json")), "playing");
    let (backlog, last) = (noise(7, 20 * 88_200), noise(8, 4410));
    let records: Vec<_> = backlog.chunks(8820).chain([&last[..]]).map(Record::new).collect();
    kafka().produce(&topic, &records);
    ear.wait_for(&last);
    let summary = player.stop(Signal::INT).exited(0).json();
    assert!(summary["skips"].as_u64().unwrap() > 0 && summary["skipped_seconds"].as_f64().unwrap() > 10.0, "{summary}");
}

#[test]
fn nothing_is_lost_while_the_broker_is_away() {
    let (devices, topic, proxy, sound) =
        (VirtualDevices::new(), kafka().topic("outage", 1, &[]), kafka().proxy(), noise(9, 176_400));
    let recorder = start(&devices, proxy.ktape(format!("audio record --chunk 100ms --topic {topic}")), "recording");
    kafka().wait_for_records(&topic, 1);
    proxy.go_dark();
    devices.speak(&sound);
    proxy.heal();
    wait_for_end_of(&topic, &sound);
    recorder.stop(Signal::INT).exited(0);
    assert_only(&joined(&kafka().dump(&topic)), &sound);
}

#[test]
fn an_unplugged_microphone_ends_the_recording_and_the_speakers_are_not_recorded() {
    let (devices, folder, sound) = (VirtualDevices::new(), Folder::new(), noise(10, 20_000));
    let recorder = record(&devices, &format!("--cassette {}", folder.path("cassette")));
    devices.speak(&[&sound[..], &[0; 44_100]].concat());
    devices.unload("module-remap-source");
    devices.speak(&noise(11, 20_000));
    recorder.wait().exited(1).said(&["\"mic\" was lost"]);
    ktape("audio export out.raw --cassette cassette").in_folder(folder.root()).succeeds();
    assert_only(&fs::read(folder.path("out.raw")).unwrap(), &sound);

    devices.wire(ktape("audio record --cassette again")).in_folder(folder.root()).fails(1, &["no sound input device"]);
    assert!(!fs::exists(folder.path("again")).unwrap());
}

#[test]
fn a_sound_server_that_dies_or_freezes_is_an_error_and_no_hang() {
    for signal in [Signal::KILL, Signal::STOP] {
        let (devices, topic) = (VirtualDevices::new(), kafka().topic("doomed", 1, &[]));
        let recorder = record(&devices, &format!("--topic {topic}"));
        let player = start(&devices, kafka().ktape(format!("audio play --topic {topic} --follow")), "playing");
        devices.signal_server(signal);
        let lister = devices.wire(ktape("audio devices")).spawn();
        recorder.wait().exited(1).said(&["\"mic\" was lost"]);
        player.wait().exited(1).said(&["\"speakers\" was lost"]);
        assert!(signal == Signal::KILL || lister.wait().exited(1).stderr.contains("does not answer"));
    }
}

#[test]
fn devices_are_listed_and_a_missing_one_is_named() {
    let (devices, topic) = (VirtualDevices::new(), kafka().topic_with("any", 1, &[Record::new([1, 1])]));
    let listed = devices.wire(ktape("audio devices --json")).succeeds().json();
    let defaults = listed["devices"].as_array().unwrap().iter().filter(|device| device["default"] == true);
    let mut defaults: Vec<_> = defaults.map(|device| format!("{} {}", device["direction"], device["name"])).collect();
    defaults.sort();
    assert_eq!(defaults, [r#""input" "mic""#, r#""output" "speakers""#]);

    let run = |line: &str| devices.wire(kafka().ktape(format!("audio {line} --topic {topic}")));
    run("record --device trumpet").fails(1, &["trumpet", "\"mic\""]);
    run("play --device trumpet").fails(1, &["trumpet", "\"speakers\""]);
    devices.unload("module-null-sink");
    run("record").fails(1, &["no sound input device"]);
    run("play").fails(1, &["no sound output device"]);
}
