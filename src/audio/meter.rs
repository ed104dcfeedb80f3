//! How far a job has come, and how loud it is.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

/// A job's progress, for another thread to show. Clones share it.
#[derive(Clone, Debug, Default)]
pub struct Meter(Arc<Readings>);

/// Peaks are the bits of an `f64`, which, for positive numbers, sort as the numbers do.
#[derive(Debug, Default)]
struct Readings {
    length_ns: AtomicU64,
    recent_peak: AtomicU64,
    peak: AtomicU64,
}

impl Meter {
    pub(super) fn note(&self, length: Duration, peak: f64) {
        self.0.length_ns.fetch_add(length.as_nanos() as u64, Relaxed);
        self.0.recent_peak.fetch_max(peak.to_bits(), Relaxed);
        self.0.peak.fetch_max(peak.to_bits(), Relaxed);
    }

    /// How much sound has passed.
    pub fn length(&self) -> Duration {
        Duration::from_nanos(self.0.length_ns.load(Relaxed))
    }

    /// The loudest sample since the last call, with full scale at 1.
    pub fn take_recent_peak(&self) -> f64 {
        f64::from_bits(self.0.recent_peak.swap(0, Relaxed))
    }

    /// The loudest sample of all, with full scale at 1.
    pub fn peak(&self) -> f64 {
        f64::from_bits(self.0.peak.load(Relaxed))
    }
}
