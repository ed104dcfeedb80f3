//! Runs the connectors of kafka-connect-sound from their own files.

mod keys;
mod settings;

use std::path::Path;

use self::keys::ConnectorKeys;
use self::settings::{ConnectorKind, SinkSettings, SourceSettings};
use super::stream::StreamReader;
use super::{Capture, Playback, PlaybackOptions, Playout};
use crate::kafka::Cluster;
use crate::kafka::settings::Layer;
use crate::pipeline::{Destination, Job};
use crate::{Error, Result};

/// A connector whose settings have been checked.
pub struct Connector {
    /// Its `name`, or else that of its file.
    pub name: String,
    /// Its connection settings, weakest first.
    pub connection: Vec<Layer>,
    kind: ConnectorKind,
}

/// A connector that is ready to run.
pub enum OpenConnector {
    /// From the microphone to a topic.
    Source(Box<Capture>),
    /// From topics to the speakers.
    Sink(Box<Playback>),
}

impl Connector {
    /// Reads a connector's file, as properties or as JSON, over its worker's settings.
    pub fn read(path: &Path, worker: &Layer) -> Result<Self> {
        let keys = ConnectorKeys::read(path, worker)?;
        let kind = ConnectorKind::from_keys(&keys)?;
        let client = if matches!(kind, ConnectorKind::Source(_)) { "producer." } else { "consumer." };
        let connection = vec![worker.clone(), worker.under(client), keys.own.under(client).under("override.")];
        Ok(Self { name: keys.get("name").map_or_else(|| path.display().to_string(), str::to_owned), connection, kind })
    }

    /// Whether it writes to Kafka.
    pub fn is_source(&self) -> bool {
        matches!(self.kind, ConnectorKind::Source(_))
    }

    /// Opens its device and its topics.
    pub async fn open(self, cluster: &Cluster, job: &Job) -> Result<OpenConnector> {
        Ok(match self.kind {
            ConnectorKind::Source(settings) => {
                OpenConnector::Source(Box::new(open_source(settings, cluster, job).await?))
            }
            ConnectorKind::Sink(settings) => OpenConnector::Sink(Box::new(open_sink(settings, cluster, job).await?)),
        })
    }
}

async fn open_source(settings: SourceSettings, cluster: &Cluster, job: &Job) -> Result<Capture> {
    let SourceSettings { topic, creation, address, options } = settings;
    if creation.is_none() && cluster.find_topics(&[topic.as_str().into()]).await?.is_empty() {
        let advice = "create it, or add topic.creation.default.partitions=1 to the connector's file";
        return Err(Error::failed(format_args!("there is no topic {topic}")).hint(advice));
    }
    Capture::open_at(&Destination::Topic(cluster.clone(), topic, creation), address, options, job).await
}

async fn open_sink(settings: SinkSettings, cluster: &Cluster, job: &Job) -> Result<Playback> {
    let SinkSettings { topics, from, format, expects_json } = settings;
    let reader = StreamReader::subscribe(cluster, topics, from, format, expects_json, job).await?;
    let options = PlaybackOptions { device: None, playout: Playout::Exact, follow: true, duration: None };
    Playback::of(reader, format.or_default()?, options, job).await
}
