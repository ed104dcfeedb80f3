//! A make-believe cluster inside the process, for the demo.

use std::time::Duration;

use rdkafka::mocking::MockCluster;
use rdkafka::producer::DefaultProducerContext;

use super::{Cluster, Settings};
use crate::{Error, Result};

/// librdkafka's mock cluster, on loopback. It keeps 5 MiB a partition and has no real transactions.
pub struct EmbeddedCluster(MockCluster<'static, DefaultProducerContext>);

impl EmbeddedCluster {
    /// Starts one broker with these topics and partition counts.
    pub fn start(topics: &[(&str, i32)]) -> Result<Self> {
        let failed = |cause| Error::failed(format_args!("cannot start the embedded cluster: {cause}"));
        let mock = MockCluster::new(1).map_err(failed)?;
        for (topic, partitions) in topics {
            mock.create_topic(topic, *partitions, 1).map_err(failed)?;
        }
        Ok(Self(mock))
    }

    /// Connects to it as to any other.
    pub async fn connect(&self) -> Result<Cluster> {
        let mut settings = Settings::new(vec![self.0.bootstrap_servers()]);
        // It does not wake a waiting fetch when records arrive.
        settings.fetch_max_wait = Duration::from_millis(5);
        Cluster::connect(settings).await
    }
}
