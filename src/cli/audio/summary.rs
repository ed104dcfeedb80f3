//! The level meter, and what is said when a job with sound ends.

use ktape::Result;
use ktape::audio::{Meter, Repairs, SoundReport};
use serde_json::{Value, json};

use crate::cli::progress::ProgressDisplay;
use crate::cli::{Context, Status, report, show};

const METER_COLUMNS: usize = 30;
/// The quietest level that the meter shows.
const METER_FLOOR_DB: f64 = -60.0;

/// Says that a device is running, and shows its level until the result is dropped.
pub fn announce(doing: &'static str, preposition: &str, device: &str, meter: Meter) -> ProgressDisplay {
    report::say(format_args!("{doing} {preposition} \"{device}\"; Ctrl-C ends"));
    ProgressDisplay::line(doing, move || {
        format!("{}  {}", level(meter.take_recent_peak()), show::duration(meter.length()))
    })
}

fn level(peak: f64) -> String {
    let decibels = (20.0 * peak.log10()).clamp(METER_FLOOR_DB, 0.0);
    let lit = ((1.0 - decibels / METER_FLOOR_DB) * METER_COLUMNS as f64).round() as usize;
    format!("{:·<METER_COLUMNS$} {decibels:>3.0} dB", "█".repeat(lit))
}

pub fn print(context: &Context, done: &str, report: &SoundReport) -> Result<Status> {
    let done = format!("{done} {}:", sound(report));
    let status = report::summary(context, &done, &report.outcome, fields(report))?;
    Ok(with_remarks(status, report))
}

/// How much sound, and of which kind.
pub fn sound(report: &SoundReport) -> String {
    format!("{} of {}", show::duration(report.length), report.format)
}

/// Tells what was repaired and what was lost, and worsens the status for a loss.
pub fn with_remarks(status: Status, report: &SoundReport) -> Status {
    if let Some(Repairs { underruns, skips, skipped, slipped_frames }) = report.repairs {
        let (underruns, skips) = (show::counted(underruns, "underrun"), show::counted(skips, "skip"));
        let (skipped_s, slipped) = (skipped.as_secs_f64(), show::counted(slipped_frames, "frame"));
        report::say(format_args!("{underruns}, {skips} ({skipped_s:.3} s), {slipped} slipped for drift"));
    }
    if report.lost.is_zero() {
        return status;
    }
    report::say(format_args!("lost: {:.3} s of sound are missing from the stream", report.lost.as_secs_f64()));
    if status == Status::Done { Status::Lost } else { status }
}

pub fn fields(report: &SoundReport) -> Value {
    let mut fields = json!({
        "format": report.format,
        "sound_seconds": report.length.as_secs_f64(),
        "lost_seconds": report.lost.as_secs_f64(),
    });
    if let Some(repairs) = report.repairs {
        fields["underruns"] = repairs.underruns.into();
        fields["skips"] = repairs.skips.into();
        fields["skipped_seconds"] = repairs.skipped.as_secs_f64().into();
        fields["slipped_frames"] = repairs.slipped_frames.into();
    }
    fields
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_meter_is_in_decibels_and_keeps_its_width() {
        assert_eq!(level(0.0), format!("{} -60 dB", "·".repeat(30)));
        assert_eq!(level(0.1), format!("{}{} -20 dB", "█".repeat(20), "·".repeat(10)));
        assert_eq!(level(7.0), format!("{}   0 dB", "█".repeat(30)));
    }
}
