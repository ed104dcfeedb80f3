//! The cassette format (see `docs/cassette.md`), its stores, and the open formats beside it.

pub(crate) mod avro;
mod catalog;
mod chain;
mod documents;
mod groups;
pub mod jsonl;
pub(crate) mod kcr;
mod layout;
mod listing;
mod recovery;
mod reel;
mod runs;
mod seal;
mod segment;
mod store;
mod tally;
#[cfg(test)]
mod tests;
mod track;
mod traffic;
mod upkeep;
mod writer;

pub use catalog::{Cassette, RecordedTopic};
pub use documents::{FORMAT_VERSION, Origin, TopicDescription};
pub use groups::GroupPosition;
pub(crate) use groups::Positions;
pub(crate) use reel::Reel;
pub(crate) use runs::Runs;
pub use store::Store;
pub use tally::Tally;
pub use track::Track;
pub use traffic::Traffic;
pub use upkeep::Dropped;
pub(crate) use writer::{Opening, Writer};
