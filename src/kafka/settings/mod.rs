//! How to reach a cluster and how to behave towards it.

use std::time::Duration;

use crate::batch::Codec;

/// The settings of every connection to one cluster.
#[derive(Clone, Debug)]
pub struct Settings {
    /// Brokers to ask for the rest of the cluster, as `host:port`.
    pub bootstrap_servers: Vec<String>,
    /// The name that brokers log, and apply quotas to.
    pub client_id: String,
    /// Whether a write waits for every in-sync replica, or only for the leader.
    pub acks_from_all: bool,
    /// The codec of all that is sent. Without one, each batch keeps its own.
    pub compression: Option<Codec>,
    /// How long a broker may take to accept a connection and a login.
    pub connect_timeout: Duration,
    /// How long a broker may stay silent while it owes an answer.
    pub request_timeout: Duration,
    /// How long failures that may pass are retried.
    pub patience: Duration,
    /// How long a broker holds a fetch that finds nothing.
    pub fetch_max_wait: Duration,
    /// The most that one fetch asks for.
    pub fetch_max_bytes: usize,
    /// The most that one fetch asks of one partition.
    pub partition_fetch_max_bytes: usize,
    /// The largest request to send, if less than the topics allow.
    pub max_request_bytes: Option<usize>,
}

impl Settings {
    /// The defaults, for these brokers.
    pub fn new(bootstrap_servers: Vec<String>) -> Self {
        Self {
            bootstrap_servers,
            client_id: "ktape".to_owned(),
            acks_from_all: true,
            compression: None,
            connect_timeout: Duration::from_secs(6),
            request_timeout: Duration::from_secs(30),
            patience: Duration::from_secs(120),
            fetch_max_wait: Duration::from_millis(500),
            fetch_max_bytes: 4 << 20,
            partition_fetch_max_bytes: 4 << 20,
            max_request_bytes: None,
        }
    }
}
