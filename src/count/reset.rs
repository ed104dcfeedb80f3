//! Forgets an application's counts and positions, so that it starts from the beginning.

use std::sync::Arc;

use super::Application;
use super::streams::StreamsTopics;
use crate::Result;
use crate::kafka::Cluster;

/// What a reset would delete. The input and the output are never among it.
#[derive(Debug)]
pub struct Reset {
    cluster: Cluster,
    application: Application,
    /// The internal topics, with any that Kafka Streams left.
    pub topics: Vec<Arc<str>>,
    /// How many offsets the consumer group has.
    pub offsets: usize,
}

impl Reset {
    /// Changes nothing, and refuses while an instance runs.
    pub async fn prepare(cluster: &Cluster, application: &Application) -> Result<Self> {
        application.require_stopped(cluster).await?;
        let own = cluster.find_topics(&[application.repartition(), application.changelog()]).await?;
        let streams = StreamsTopics::find(cluster, application).await?;
        Ok(Self {
            cluster: cluster.clone(),
            application: application.clone(),
            topics: own.into_iter().map(|topic| topic.name).chain(streams.names()).collect(),
            offsets: cluster.latest_positions(&application.id).await?.len(),
        })
    }

    /// Whether there is nothing to delete.
    pub fn is_empty(&self) -> bool {
        self.topics.is_empty() && self.offsets == 0
    }

    /// Deletes it. If this is cut short, another reset finishes the work.
    pub async fn run(&self) -> Result<()> {
        // An instance may have started since. The group goes first, as the broker then checks that too.
        self.application.require_stopped(&self.cluster).await?;
        self.cluster.delete_group(&self.application.id).await?;
        if self.topics.is_empty() { Ok(()) } else { self.cluster.delete_topics(&self.topics).await }
    }
}
