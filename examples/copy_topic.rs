//! Copies a topic to a new one, batch for batch: `cargo run --example copy_topic -- HOST:PORT FROM TO`.

use ktape::kafka::{Cluster, Settings};
use ktape::pipeline::{Creation, Destination, Job, Location, Outcome, Sink, Source, Timestamps, Window};
use ktape::{Error, Result};

/// Copies all that `from` holds now.
pub async fn copy_topic(broker: &str, from: &str, to: &str) -> Result<Outcome> {
    let (cluster, job) = (Cluster::connect(Settings::new(vec![broker.to_owned()])).await?, Job::default());
    let creation = Creation { partitions: Some(cluster.topic(from).await?.partition_count()), ..Creation::default() };

    let location = Location::Topic(cluster.clone(), from.to_owned());
    let source = Source::open(&location, &Window::default(), false, &job).await?;
    let destination = Destination::Topic(cluster, to.to_owned(), Some(creation));
    let mut sink = Sink::open(&destination, Timestamps::Original, &job).await?;
    // A stage is a function from chunk to chunk, which runs on every core. `Ok` changes nothing.
    sink.copy(source, Ok).await?;
    sink.close().await?;
    Ok(job.outcome(true))
}

#[tokio::main]
async fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [broker, from, to] = arguments.as_slice() else { return Err(Error::usage("expected HOST:PORT FROM TO")) };
    let Outcome { records, losses, failures, .. } = copy_topic(broker, from, to).await?;
    println!("copied {records} records");
    let loss = losses.first().map(|(partition, loss)| Error::failed(loss).at(partition));
    failures.into_iter().next().or(loss).map_or(Ok(()), Err)
}
