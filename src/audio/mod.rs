//! Sound through Kafka: between devices or audio files on one side, and topics or cassettes on the other.
//!
//! `capture`, `playback`, `import` and `export` are the jobs, and `connector` sets up the first two from
//! kafka-connect-sound's files. Below them, `stream` turns PCM into records and back, `device` and `file` are its other
//! ends, and the rest is arithmetic on samples, with no I/O.

mod capture;
mod connector;
mod convert;
mod device;
mod encoding;
mod export;
mod file;
mod format;
mod g711;
mod import;
mod jitter;
mod meter;
mod overview;
mod playback;
mod report;
mod stream;
mod tune;

pub use capture::{Capture, CaptureOptions};
pub use connector::{Connector, OpenConnector};
pub use device::{DeviceInfo, Direction, Playout, devices};
pub use encoding::Encoding;
pub use export::export;
pub use file::{AudioInput, AudioOutput, OnSound, read_wav};
pub use format::{Format, PartialFormat};
pub use import::{ImportOptions, import};
pub use jitter::Repairs;
pub use meter::Meter;
pub use overview::{Overview, overviews};
pub use playback::{Playback, PlaybackOptions};
pub use report::SoundReport;
pub use stream::{StreamId, StreamSelection};
pub use tune::tune;
