//! The cassette format (see `docs/cassette.md`), its stores, and the open formats beside it.

mod catalog;
mod chain;
mod documents;
mod groups;
pub(crate) mod kcr;
mod layout;
mod listing;
mod partition;
mod reader;
mod recovery;
mod runs;
mod seal;
mod segment;
mod stats;
mod store;
#[cfg(test)]
mod tests;
mod traffic;
mod upkeep;
mod writer;

pub use catalog::{Cassette, RecordedTopic};
pub use documents::{FORMAT_VERSION, Origin, TopicDescription};
pub use groups::GroupPosition;
pub(crate) use groups::Positions;
pub use partition::RecordedPartition;
pub(crate) use reader::PartitionReader;
pub(crate) use runs::Runs;
pub use stats::Stats;
pub use store::Store;
pub use traffic::Traffic;
pub use upkeep::Dropped;
pub(crate) use writer::{Opening, Writer};
