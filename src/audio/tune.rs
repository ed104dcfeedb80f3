//! A tune for the demo, which needs no file and no device.

use std::f64::consts::TAU;

use super::Format;

const BEAT_S: f64 = 0.3;
/// The opening of Beethoven's "Ode to Joy": semitones above middle C, and beats.
#[rustfmt::skip]
const NOTES: [(u8, f64); 15] = [
    (4, 1.0), (4, 1.0), (5, 1.0), (7, 1.0), (7, 1.0), (5, 1.0), (4, 1.0), (2, 1.0),
    (0, 1.0), (0, 1.0), (2, 1.0), (4, 1.0), (2, 1.5), (0, 0.5), (0, 2.0),
];

/// The tune, as PCM in the default format.
pub fn tune() -> Vec<u8> {
    let (format, mut pcm) = (Format::default(), Vec::new());
    let sample_rate = f64::from(format.sample_rate);
    for (semitones, beats) in NOTES {
        let pitch_hz = 440.0 * ((f64::from(semitones) - 9.0) / 12.0).exp2();
        let times_s = (0..(beats * BEAT_S * sample_rate) as u32).map(|frame| f64::from(frame) / sample_rate);
        format.encoding.encode(times_s.map(|time_s| pluck(pitch_hz, time_s, beats * BEAT_S)), &mut pcm);
    }
    pcm
}

/// A note that starts sharply and dies away, with no click at either end.
fn pluck(pitch_hz: f64, time_s: f64, length_s: f64) -> f64 {
    let loudness = (time_s / 0.005).min(1.0) * (1.0 - time_s / length_s).powi(2);
    let overtone = |number: f64| (TAU * pitch_hz * number * time_s).sin() / (number * number);
    0.5 * loudness * (overtone(1.0) + overtone(2.0) + overtone(3.0))
}
