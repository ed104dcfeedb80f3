//! Where each record lies in a playback, as time from its start. No I/O.

use std::time::Duration;

use super::Pace;

/// What spaces the loops of a cassette that has no gaps to go by.
const DEFAULT_LOOP_GAP_SECONDS: f64 = 1.0;

/// Gives records their positions, in seconds at normal speed, over one run after another.
#[derive(Clone, Debug)]
pub(crate) struct Schedule {
    /// Whether each record is one step after the last, whatever its time.
    even: bool,
    max_gap_ms: u64,
    run_start: f64,
    /// Whole milliseconds, so that no rounding adds up within a run.
    elapsed_ms: u64,
    latest_ms: Option<i64>,
    records: u64,
}

impl Schedule {
    pub fn new(pace: Pace, max_gap: Option<Duration>) -> Self {
        let max_gap_ms = max_gap.and_then(|gap| gap.as_millis().try_into().ok()).unwrap_or(u64::MAX);
        Self {
            even: matches!(pace, Pace::PerSecond(_)),
            max_gap_ms,
            run_start: 0.0,
            elapsed_ms: 0,
            latest_ms: None,
            records: 0,
        }
    }

    /// The position of the next record. One with an earlier time, or none, goes with its predecessor.
    pub fn place(&mut self, time_ms: Option<i64>) -> f64 {
        self.records += 1;
        if self.even {
            return self.run_start + (self.records - 1) as f64;
        }
        if time_ms > self.latest_ms {
            let gap_ms = time_ms.zip(self.latest_ms).map_or(0, |(time_ms, latest_ms)| time_ms.abs_diff(latest_ms));
            self.elapsed_ms += gap_ms.min(self.max_gap_ms);
            self.latest_ms = time_ms;
        }
        self.run_start + self.elapsed_ms as f64 / 1000.0
    }

    /// Starts the next run, one mean gap after the last record.
    pub fn rewind(&mut self) {
        let length = self.elapsed_ms as f64 / 1000.0;
        self.run_start += match self.records {
            records if self.even => records as f64,
            records if length > 0.0 => length + length / (records - 1) as f64,
            _ => DEFAULT_LOOP_GAP_SECONDS.min(self.max_gap_ms as f64 / 1000.0),
        };
        (self.elapsed_ms, self.latest_ms, self.records) = (0, None, 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn two_runs(pace: Pace, max_gap_seconds: Option<u64>, times: &[Option<i64>]) -> Vec<f64> {
        let mut schedule = Schedule::new(pace, max_gap_seconds.map(Duration::from_secs));
        let mut positions: Vec<_> = times.iter().map(|time_ms| schedule.place(*time_ms)).collect();
        schedule.rewind();
        positions.push(schedule.place(times[0]));
        positions
    }

    #[test]
    fn earlier_and_missing_times_go_with_their_predecessor() {
        let times = [None, Some(5000), Some(7000), Some(6000), None, Some(10_000)];
        assert_eq!(two_runs(Pace::Rate(1.0), None, &times), [0.0, 0.0, 2.0, 2.0, 2.0, 5.0, 6.0]);
    }

    #[test]
    fn long_silences_are_shortened_and_short_ones_kept() {
        let times = [Some(1000), Some(2000), Some(900_000)];
        assert_eq!(two_runs(Pace::Rate(1.0), Some(3), &times), [0.0, 1.0, 4.0, 6.0]);
    }

    #[test]
    fn a_cassette_with_no_gaps_loops_once_a_second() {
        assert_eq!(two_runs(Pace::Rate(1.0), None, &[Some(7), Some(7)]), [0.0, 0.0, 1.0]);
    }

    #[test]
    fn an_even_pace_ignores_times() {
        assert_eq!(two_runs(Pace::PerSecond(9.0), None, &[Some(900), Some(5), None]), [0.0, 1.0, 2.0, 3.0]);
    }
}
