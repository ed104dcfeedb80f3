//! Serves a job's counters to Prometheus.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use ktape::pipeline::Counters;
use ktape::{At, Error, Result};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet, text};
use prometheus_client::metrics::MetricType::{Counter, Gauge, Histogram};
use prometheus_client::registry::{Registry, Unit};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;

use super::report;

const SCRAPES_AT_ONCE: usize = 16;
const SCRAPE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REQUEST_BYTES: u64 = 16 << 10;
const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
const LATENESS_BOUNDS_SECONDS: [f64; 14] =
    [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 60.0, f64::INFINITY];

/// Reads the counters at each scrape, so that the job does no work for metrics.
#[derive(Debug)]
struct Figures(Arc<Counters>);

pub fn address(text: &str) -> Result<String> {
    let sound = text.rsplit_once(':').is_some_and(|(host, port)| !host.is_empty() && port.parse::<u16>().is_ok());
    sound.then(|| text.to_owned()).ok_or_else(|| Error::usage("expected HOST:PORT, such as 127.0.0.1:9464"))
}

/// Answers scrapes from now until the program ends.
pub async fn serve(address: &str, counters: Arc<Counters>) -> Result<()> {
    let listener = TcpListener::bind(address).await.at(format_args!("--metrics-address {address}"))?;
    report::say(format_args!("metrics at http://{}/metrics", listener.local_addr()?));
    let mut registry = Registry::with_prefix("ktape");
    registry.register_collector(Box::new(Figures(counters)));
    let (registry, turns) = (Arc::new(registry), Arc::new(Semaphore::new(SCRAPES_AT_ONCE)));
    tokio::spawn(async move {
        while let Ok(turn) = Arc::clone(&turns).acquire_owned().await {
            let Ok((client, _)) = listener.accept().await else {
                // Most likely we are out of descriptors, which trying at once would not mend.
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            let registry = Arc::clone(&registry);
            tokio::spawn(async move {
                // A scraper's trouble is not the job's.
                let _ = tokio::time::timeout(SCRAPE_TIMEOUT, answer(client, &registry)).await;
                drop(turn);
            });
        }
    });
    Ok(())
}

async fn answer(mut client: TcpStream, registry: &Registry) -> Result<()> {
    let mut lines = BufReader::new((&mut client).take(MAX_REQUEST_BYTES)).lines();
    let request = lines.next_line().await?.unwrap_or_default();
    while lines.next_line().await?.is_some_and(|header| !header.is_empty()) {}

    let mut body = String::new();
    let status = match request.split([' ', '?']).take(2).collect::<Vec<_>>()[..] {
        ["GET", "/metrics" | "/"] => text::encode(&mut body, registry).map(|()| "200 OK").map_err(Error::failed)?,
        ["GET", _] => "404 Not Found",
        _ => "501 Not Implemented",
    };
    let head = format!("Content-Type: {CONTENT_TYPE}\r\nContent-Length: {}\r\nConnection: close", body.len());
    Ok(client.write_all(format!("HTTP/1.1 {status}\r\n{head}\r\n\r\n{body}").as_bytes()).await?)
}

impl Collector for Figures {
    fn encode(&self, mut out: DescriptorEncoder<'_>) -> fmt::Result {
        self.totals(&mut out)?;
        self.partitions(&mut out)?;
        let (buckets, sum) = self.0.lateness_histogram(&LATENESS_BOUNDS_SECONDS);
        let count = buckets.iter().map(|(_, records)| records).sum();
        let help = "How long after they were due records were acknowledged.";
        let mut lateness = out.encode_descriptor("lateness", help, Some(&Unit::Seconds), Histogram)?;
        lateness.encode_histogram::<NoLabelSet>(sum, count, &buckets, None)
    }
}

impl Figures {
    fn totals(&self, out: &mut DescriptorEncoder<'_>) -> fmt::Result {
        let counters = &self.0;
        for (name, help, count) in [
            ("records", "Records moved.", counters.records()),
            ("bytes", "The size of their batches.", counters.bytes()),
        ] {
            out.encode_descriptor(name, help, None, Counter)?.encode_counter::<NoLabelSet, _, u64>(&count, None)?;
        }
        if let Some(expected) = counters.expected_records() {
            let help = "About how many records there will be.";
            out.encode_descriptor("expected_records", help, None, Gauge)?.encode_gauge(&expected)?;
        }
        let help = "How far reading is behind the ends of its partitions.";
        out.encode_descriptor("lag_offsets", help, None, Gauge)?.encode_gauge(&counters.lag())?;
        let duration = counters.durations().into_values().max().unwrap_or_default();
        for (name, help, time) in [
            ("elapsed", "The time since the start.", counters.elapsed()),
            ("duration", "The time from the start to the latest record.", duration),
        ] {
            out.encode_descriptor(name, help, Some(&Unit::Seconds), Gauge)?.encode_gauge(&time.as_secs_f64())?;
        }
        Ok(())
    }

    /// A topic's name holds nothing that a label would have to escape.
    fn partitions(&self, out: &mut DescriptorEncoder<'_>) -> fmt::Result {
        let labels = |partition: ktape::batch::TopicPartition| {
            [("topic", partition.topic.to_string()), ("partition", partition.index.to_string())]
        };
        let mut family = out.encode_descriptor("partition_records", "Records moved, by partition.", None, Counter)?;
        for (partition, records) in self.0.by_partition() {
            family.encode_family(&labels(partition))?.encode_counter::<NoLabelSet, _, u64>(&records, None)?;
        }
        let help = "The time from the start to the partition's latest record.";
        let mut family = out.encode_descriptor("partition_duration", help, Some(&Unit::Seconds), Gauge)?;
        for (partition, duration) in self.0.durations() {
            family.encode_family(&labels(partition))?.encode_gauge(&duration.as_secs_f64())?;
        }
        Ok(())
    }
}
