//! Notices when playback falls too far behind, even while no acknowledgement comes.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::time::Instant;

use crate::pipeline::Counters;
use crate::{Error, ErrorKind, Result};

const RESOLUTION: Duration = Duration::from_millis(10);

pub(super) struct LagWatch {
    limit: Option<Duration>,
    /// Samples of how many records came before one, and when that one was due.
    samples: Mutex<VecDeque<(u64, Instant)>>,
}

impl LagWatch {
    pub fn new(limit: Option<Duration>) -> Self {
        Self { limit, samples: Mutex::default() }
    }

    /// Notes that the record after `records_before` others was due.
    pub fn note(&self, records_before: u64, due: Instant) {
        if self.limit.is_some() {
            let mut samples = self.samples();
            if samples.back().is_none_or(|(_, last)| due >= *last + RESOLUTION) {
                samples.push_back((records_before, due));
            }
        }
    }

    /// Waits until a record that is not yet acknowledged is too late, which may never be.
    pub async fn exceeded(&self, counters: &Counters) -> Error {
        if self.limit.is_none() {
            return std::future::pending().await;
        }
        loop {
            tokio::time::sleep(RESOLUTION).await;
            let (mut samples, acknowledged) = (self.samples(), counters.records());
            while samples.pop_front_if(|(records_before, _)| *records_before < acknowledged).is_some() {}
            if let Err(error) = check(samples.front().map(|(_, due)| *due), self.limit) {
                return error;
            }
        }
    }

    fn samples(&self) -> MutexGuard<'_, VecDeque<(u64, Instant)>> {
        self.samples.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Fails if a record that is only now arriving, or has yet to, is later than the limit.
pub(super) fn check(due: Option<Instant>, limit: Option<Duration>) -> Result<()> {
    match due.map(|due| due.elapsed()).zip(limit) {
        Some((late, limit)) if late > limit => Err(Error::new(
            ErrorKind::Lagged,
            format_args!("playback fell {late:.1?} behind, and the most allowed is {limit:?}"),
        )
        .hint("play more slowly, or into a faster cluster")),
        _ => Ok(()),
    }
}
