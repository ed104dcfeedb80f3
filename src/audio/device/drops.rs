//! Notices sound that a device dropped without a word, by comparing what it delivered with the clock. No I/O.

use std::time::Duration;

/// A delivery may be late by any amount, so only the promptest one in this long says how far behind the device is.
const WINDOW: Duration = Duration::from_secs(2);
/// Far more than two clocks drift apart in a window, and less than a device drops at once.
const TOLERANCE_S: f64 = 0.015;

#[derive(Debug, Default)]
pub(super) struct DropDetector {
    window_start: Duration,
    least_lag_s: Option<f64>,
    previous_lag_s: Option<f64>,
}

impl DropDetector {
    /// Notes that `delivered` of sound has come in `elapsed`. Returns how much has newly turned out to be missing.
    pub(super) fn note(&mut self, elapsed: Duration, delivered: Duration) -> Duration {
        let lag_s = elapsed.as_secs_f64() - delivered.as_secs_f64();
        if self.least_lag_s.is_none() {
            self.window_start = elapsed;
        }
        let least_lag_s = self.least_lag_s.take().map_or(lag_s, |least| least.min(lag_s));
        if elapsed < self.window_start + WINDOW {
            self.least_lag_s = Some(least_lag_s);
            return Duration::ZERO;
        }
        let growth_s = self.previous_lag_s.replace(least_lag_s).map(|previous| least_lag_s - previous);
        growth_s.filter(|growth_s| *growth_s > TOLERANCE_S).map_or(Duration::ZERO, Duration::from_secs_f64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The loss found in a minute of 10 ms deliveries, each of which comes at the time that `arrival_ms` gives.
    fn lost_ms(arrival_ms: impl Fn(f64) -> f64) -> u128 {
        let mut drops = DropDetector::default();
        let note =
            |ms: u64| drops.note(Duration::from_secs_f64(arrival_ms(ms as f64) / 1e3), Duration::from_millis(ms));
        (0..60_000).step_by(10).map(note).sum::<Duration>().as_millis()
    }

    #[test]
    fn drift_and_late_deliveries_are_no_loss() {
        assert_eq!(lost_ms(|ms| ms * 1.0005), 0);
        for stall_start_ms in (10_000..12_100).step_by(30).map(f64::from) {
            assert_eq!(lost_ms(|ms| if (stall_start_ms..15_000.0).contains(&ms) { 15_000.0 } else { ms }), 0);
        }
    }

    #[test]
    fn dropped_sound_is_measured() {
        assert!((299..=300).contains(&lost_ms(|ms| if ms < 7_777.0 { ms } else { ms + 300.0 })));
    }
}
