//! The word count of Kafka Streams, exactly once.
//!
//! ```text
//! sentences ─> splitter ─> <app>-repartition ─> counter ─> word-count
//!                                                  └─> <app>-changelog
//! ```
//!
//! `engine` is the stateful loop, `splitter` and `counter` are its two stages, and `instance` runs them.
//! `setup` and `recovery` decide where they start.

mod application;
mod changelog;
mod checkpoint;
mod counter;
mod engine;
mod instance;
mod recovery;
mod reset;
mod scan;
mod setup;
mod split;
mod splitter;
mod streams;
mod table;
mod task_set;
mod top;
mod topology;
mod word_list;
mod word_map;

pub use application::Application;
pub use instance::Count;
pub use reset::Reset;
pub use split::Split;
pub use top::Ranking;

use crate::pipeline::Outcome;

/// Which counts go to the output.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Emit {
    /// One for each occurrence of a word.
    #[default]
    Every,
    /// At each commit, the last of each word that has changed.
    Latest,
}

/// What to count, and how.
#[derive(Clone, Debug)]
pub struct CountOptions {
    /// Whose counts they are.
    pub application: Application,
    /// The topic of sentences.
    pub input: String,
    /// The topic of counts, which is created if it is missing.
    pub output: String,
    /// What a word is.
    pub split: Split,
    /// Which counts are written.
    pub emit: Emit,
    /// Ends once the sentences that there are at the start have been counted.
    pub until_now: bool,
    /// Continues from the counts and the position of a Kafka Streams program with the same application id.
    pub take_over: bool,
}

/// What one instance is known to have committed.
#[derive(Clone, Debug, Default)]
pub struct Counted {
    /// Its records are the sentences.
    pub outcome: Outcome,
    /// Occurrences of words.
    pub words: u64,
    /// Records that had no sentence.
    pub null_values: u64,
    /// Words and sentences that were too large for the output. Their records are among the losses.
    pub skipped: u64,
}
