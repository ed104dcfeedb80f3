//! Plays a cassette into topics, in its own rhythm or another.

mod lag;
mod options;
mod plan;
mod player;

pub use self::options::{Partitioning, PlayOptions, PlayTarget, Repeat};
pub use self::plan::Replay;
