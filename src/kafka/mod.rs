//! A Kafka client that moves whole batches.

mod api;
mod cluster;
mod connection;
mod coordinator;
mod embedded;
mod fetcher;
mod groups;
mod link;
mod membership;
mod offsets;
mod producer;
mod removal;
mod router;
pub mod settings;
mod topics;
mod transaction;

pub use cluster::{Cluster, Topic};
pub use embedded::EmbeddedCluster;
pub(crate) use fetcher::{Assignment, Fetcher};
pub(crate) use groups::{Committed, Group, Positions};
pub(crate) use membership::{Membership, Share};
pub(crate) use offsets::Mark;
pub(crate) use producer::{Ack, OnAck, Outgoing, Producer, ProducerOptions};
pub use settings::Settings;
pub use topics::NewTopic;
pub(crate) use transaction::{Transactions, doubt, is_in_doubt};
