//! A tape deck for Kafka: the library behind the `ktape` command.
//!
//! Everything moves as whole Kafka record batches, from a source to a sink. The library never prints or exits.
//! `ARCHITECTURE.md` has the map.

pub mod audio;
pub mod batch;
pub mod cassette;
pub mod count;
pub mod deck;
mod error;
pub mod flow;
pub mod kafka;
mod retry;
mod topic;

pub use error::{At, Error, ErrorKind, Result};
pub use topic::{MAX_PARTITIONS, TopicConfig, check_topic_name};
