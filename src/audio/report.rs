//! What a job with sound has done.

use std::time::Duration;

use super::{Format, Repairs};
use crate::pipeline::Outcome;

/// The result of a capture, playback, import or export.
#[derive(Clone, Debug)]
pub struct SoundReport {
    /// The records that it moved.
    pub outcome: Outcome,
    /// The format of the sound; the last one, if it changed.
    pub format: Format,
    /// How much sound it moved.
    pub length: Duration,
    /// Sound that was captured, or should have been, and is not in the stream.
    pub lost: Duration,
    /// For playback, what had to be done to the sound.
    pub repairs: Option<Repairs>,
}
