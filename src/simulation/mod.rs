//! Runs the real recorder, restorer and prune against a modelled cluster and store, with faults drawn from a seed.

use std::io;

use tokio::io::DuplexStream;

/// A connection to a modelled broker, if this thread runs a simulation.
pub(crate) fn connect(_address: &str, _client_id: &str) -> Option<io::Result<DuplexStream>> {
    None
}

/// The calling process's wall clock, if this thread runs a simulation.
pub(crate) fn now_ms() -> Option<i64> {
    None
}
