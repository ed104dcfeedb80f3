//! Decides what the speakers get from a queue that the network fills unevenly. No I/O: the only clock is the count
//! of frames that the device has asked for.
//!
//! The delay is how long a record waits in the queue before its first frame is played, which is also how much later
//! it could have come and still been in time. So it does not depend on the size of the records.

use std::ops::AddAssign;
use std::time::Duration;

use super::Format;

/// The delay is judged by its mean over this long and this many arrivals, so that one late record changes nothing.
const WINDOW: Duration = Duration::from_millis(500);
const WINDOW_ARRIVALS: u64 = 10;
/// This close to the target, playback is bit-exact.
const DEAD_BAND: Duration = Duration::from_millis(10);
/// This far from the target, one jump is better than a minute of slipping.
const FAR: Duration = Duration::from_millis(18);
/// This far behind, there is no need to wait for the mean.
const BACKLOG: Duration = Duration::from_secs(1);
/// One frame in this many may be dropped or repeated, which absorbs 500 ppm of drift.
const SLIP_SPACING_FRAMES: u64 = 2000;

/// How to answer one request of the device, in this order. The rest of the request is silence.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Adjustment {
    /// Frames to throw away.
    pub discard: u64,
    /// Frames to play.
    pub play: u64,
    /// How many more times to play the last of those.
    pub repeat: u64,
}

/// What playback had to do to the sound.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Repairs {
    /// Silences in the middle of the sound.
    pub underruns: u64,
    /// Jumps ahead.
    pub skips: u64,
    /// The sound that they skipped.
    pub skipped: Duration,
    /// Single frames dropped or repeated, to absorb the drift of two clocks.
    pub slipped_frames: u64,
}

impl AddAssign for Repairs {
    fn add_assign(&mut self, more: Self) {
        self.underruns += more.underruns;
        self.skips += more.skips;
        self.skipped += more.skipped;
        self.slipped_frames += more.slipped_frames;
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum BufferState {
    /// Nothing has come yet.
    Idle,
    /// The queue ran dry. That is an underrun only if more comes.
    Starved,
    /// Silence is played for this many more frames, while the queue fills.
    Filling(u64),
    Playing,
}

#[derive(Clone, Copy, Debug, Default)]
struct DelayWindow {
    frames: u64,
    arrivals: u64,
    total_delay_frames: u64,
}

/// The jitter buffer's decisions.
#[derive(Debug)]
pub(super) struct Jitter {
    format: Format,
    target_frames: u64,
    /// Whether sound may be dropped to hold the target.
    live: bool,
    state: BufferState,
    /// The queue's length after the last plan. Anything more has arrived since.
    left_frames: u64,
    window: DelayWindow,
    /// The first record after a silence may itself be late, so the first window puts that right with a jump.
    settled: bool,
    /// Frames still to drop, or, below zero, to repeat.
    slips_due: i64,
    frames_since_slip: u64,
    repairs: Repairs,
}

impl Jitter {
    pub(super) fn new(format: Format, target: Duration, live: bool) -> Self {
        Self {
            format,
            target_frames: format.frames_in(target),
            live,
            state: BufferState::Idle,
            left_frames: 0,
            window: DelayWindow::default(),
            settled: false,
            slips_due: 0,
            frames_since_slip: 0,
            repairs: Repairs::default(),
        }
    }

    pub(super) fn repairs(&self) -> Repairs {
        self.repairs
    }

    /// Plans the next `wanted` frames, with `queued` frames at hand.
    pub(super) fn plan(&mut self, queued: u64, wanted: u64) -> Adjustment {
        let mut plan = Adjustment::default();
        if self.live && self.state == BufferState::Playing {
            plan.discard = self.steer(queued > self.left_frames, wanted);
        }
        if self.fill(queued, wanted) {
            self.slip(&mut plan, queued, wanted);
            plan.play = (wanted - plan.repeat).min(queued - plan.discard);
            if plan.play + plan.repeat < wanted {
                self.state = BufferState::Starved;
            }
        }
        self.left_frames = queued - plan.discard - plan.play;
        plan
    }

    /// Lets new sound wait for the target delay. Returns whether it is time to play.
    fn fill(&mut self, queued: u64, wanted: u64) -> bool {
        if matches!(self.state, BufferState::Idle | BufferState::Starved) && queued > 0 {
            self.repairs.underruns += u64::from(self.state == BufferState::Starved);
            (self.window, self.settled, self.slips_due) = (DelayWindow::default(), false, 0);
            self.state = BufferState::Filling(self.target_frames);
        }
        if let BufferState::Filling(frames) = self.state {
            self.state = if frames > wanted / 2 {
                BufferState::Filling(frames.saturating_sub(wanted))
            } else {
                BufferState::Playing
            };
        }
        self.state == BufferState::Playing
    }

    /// Compares the delay with the target. Returns the number of frames to jump over.
    fn steer(&mut self, arrived: bool, wanted: u64) -> u64 {
        self.window.frames += wanted;
        if !arrived {
            return 0;
        }
        if self.left_frames > self.target_frames + self.format.frames_in(BACKLOG) {
            (self.window, self.settled) = (DelayWindow::default(), false);
            return self.skip(self.left_frames - self.target_frames);
        }
        self.window.arrivals += 1;
        self.window.total_delay_frames += self.left_frames;
        if self.window.frames < self.format.frames_in(WINDOW) || self.window.arrivals < WINDOW_ARRIVALS {
            return 0;
        }
        let window = std::mem::take(&mut self.window);
        self.correct((window.total_delay_frames / window.arrivals) as i64 - self.target_frames as i64)
    }

    fn correct(&mut self, excess_frames: i64) -> u64 {
        let (error, settled) = (self.format.length_of(excess_frames.unsigned_abs()), self.settled);
        self.settled = true;
        if error <= DEAD_BAND {
            return 0;
        }
        if settled && error <= FAR {
            self.slips_due = excess_frames;
            return 0;
        }
        if excess_frames > 0 {
            return self.skip(excess_frames.unsigned_abs().min(self.left_frames.saturating_sub(self.target_frames)));
        }
        self.repairs.underruns += 1;
        (self.state, self.slips_due) = (BufferState::Filling(excess_frames.unsigned_abs()), 0);
        0
    }

    fn skip(&mut self, frames: u64) -> u64 {
        self.slips_due = 0;
        self.repairs.skips += u64::from(frames > 0);
        self.repairs.skipped += self.format.length_of(frames);
        frames
    }

    fn slip(&mut self, plan: &mut Adjustment, queued: u64, wanted: u64) {
        self.frames_since_slip += wanted;
        let spare_frames = (queued - plan.discard).saturating_sub(wanted).min(wanted / 2);
        let slips = (self.frames_since_slip / SLIP_SPACING_FRAMES).min(self.slips_due.unsigned_abs()).min(spare_frames);
        self.frames_since_slip %= SLIP_SPACING_FRAMES;
        if self.slips_due > 0 {
            plan.discard += slips;
        } else {
            plan.repeat = slips;
        }
        self.slips_due -= self.slips_due.signum() * slips as i64;
        self.repairs.slipped_frames += slips;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::batch::testing::seeded;

    const RATE: f64 = 44_100.0;
    const TARGET_S: f64 = 0.06;
    const REQUEST_FRAMES: u64 = 300;

    /// A microphone with a clock of its own, a network that takes up to 8 ms, and speakers.
    struct Rig {
        jitter: Jitter,
        random: fastrand::Rng,
        microphone_rate: f64,
        record_frames: u64,
        now_s: f64,
        next_arrival_s: f64,
        frames_arrived: u64,
        frames_taken: u64,
    }

    impl Rig {
        fn new(drift_ppm: f64, record_frames: u64, live: bool) -> Self {
            Self {
                jitter: Jitter::new(Format::default(), Duration::from_secs_f64(TARGET_S), live),
                random: fastrand::Rng::with_seed(6),
                microphone_rate: RATE * (1.0 + drift_ppm / 1e6),
                record_frames,
                now_s: 0.0,
                next_arrival_s: record_frames as f64 / RATE,
                frames_arrived: 0,
                frames_taken: 0,
            }
        }

        /// Runs, and returns the worst distance in ms between the target and how late the sound really is.
        fn run(&mut self, seconds: f64) -> f64 {
            let (until_s, mut worst_s) = (self.now_s + seconds, 0.0_f64);
            while self.now_s < until_s {
                while self.next_arrival_s <= self.now_s {
                    self.frames_arrived += self.record_frames;
                    let captured_s = (self.frames_arrived + self.record_frames) as f64 / self.microphone_rate;
                    self.next_arrival_s = captured_s + self.random.f64() * 0.008;
                }
                let plan = self.jitter.plan(self.frames_arrived - self.frames_taken, REQUEST_FRAMES);
                self.frames_taken += plan.discard;
                if plan.play > 0 {
                    let in_transit_s = self.record_frames as f64 / RATE + 0.004;
                    let delay_s = self.now_s - self.frames_taken as f64 / self.microphone_rate - in_transit_s;
                    worst_s = worst_s.max((delay_s - TARGET_S).abs());
                }
                self.frames_taken += plan.play;
                self.now_s += REQUEST_FRAMES as f64 / RATE;
            }
            worst_s * 1000.0
        }

        fn stall(&mut self, seconds: f64) {
            self.next_arrival_s += seconds;
            self.run(seconds);
        }
    }

    #[test]
    fn an_hour_of_drift_either_way_stays_within_20_ms_and_so_does_the_time_after_a_stall() {
        for drift_ppm in [-200.0, 200.0] {
            let mut rig = Rig::new(drift_ppm, 441, true);
            let worst_ms = rig.run(3600.0);
            assert!(worst_ms < 20.0, "{worst_ms} ms at {drift_ppm} ppm");
            let Repairs { underruns, skips, slipped_frames, .. } = rig.jitter.repairs();
            assert_eq!((underruns, skips), (0, 0));
            assert!((31_000..32_500).contains(&slipped_frames), "200 ppm of an hour is 31,752, not {slipped_frames}");

            rig.stall(2.0);
            rig.run(1.0);
            assert!(rig.run(60.0) < 20.0);
            let Repairs { underruns, skipped, .. } = rig.jitter.repairs();
            assert_eq!(underruns, 1);
            assert!((1.95..2.05).contains(&skipped.as_secs_f64()), "{skipped:?}");
        }
    }

    #[test]
    fn a_short_stall_is_made_up_for_too() {
        let mut rig = Rig::new(0.0, 441, true);
        rig.run(5.0);
        rig.stall(0.2);
        rig.run(1.0);
        assert!(rig.run(10.0) < 20.0);
    }

    #[test]
    fn without_drift_nothing_is_touched_whatever_the_size_of_the_records() {
        for record_frames in [64, 441, 4096, 88_200] {
            let mut rig = Rig::new(0.0, record_frames, true);
            assert!(rig.run(120.0) < 20.0);
            assert_eq!(rig.jitter.repairs(), Repairs::default(), "records of {record_frames} frames");
        }
    }

    #[test]
    fn exact_playback_keeps_a_delay_rather_than_drop_sound() {
        let mut rig = Rig::new(200.0, 441, false);
        rig.run(5.0);
        rig.stall(2.0);
        assert!(rig.run(600.0) > 2000.0);
        assert_eq!(rig.jitter.repairs(), Repairs { underruns: 1, ..Repairs::default() });
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_plan_fits_the_queue_and_the_request(steps in prop::collection::vec((0..3000_u64, 0..3000_u64), 0..400)) {
            let (mut jitter, mut queued) = (Jitter::new(Format::default(), Duration::from_millis(40), true), 0);
            for (arrived, wanted) in steps {
                queued += arrived;
                let plan = jitter.plan(queued, wanted);
                prop_assert!(plan.discard + plan.play <= queued && plan.play + plan.repeat <= wanted);
                prop_assert!(plan.repeat == 0 || plan.play > 0);
                queued -= plan.discard + plan.play;
            }
        }
    }
}
