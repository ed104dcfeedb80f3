//! Takes records or whole batches to topics, and counts them as they are acknowledged.

use std::sync::Arc;
use std::time::Instant;

use futures::{Stream, StreamExt, TryStreamExt};

use super::{Counters, Source, Target, Timestamps};
use crate::batch::{Batch, BatchBuilder, Chunk, Codec, Record, Requirements, TopicPartition, fit, room_for};
use crate::kafka::{Ack, Cluster, OnAck, Outgoing, Producer, ProducerOptions};
use crate::{At, Error, Result};

const BATCH_BYTES: usize = 256 << 10;
/// What the open batches of all partitions may hold.
const OPEN_BYTES: usize = 8 << 20;
/// Less than this gains too little from its old codec, and would only be unpacked again to be merged.
const WORTH_COMPRESSING_BYTES: usize = 4 << 10;
const FITTINGS_AT_ONCE: usize = 8;

/// Which of a sink's targets, and which partition of it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Route {
    pub target: usize,
    /// Taken modulo the target's partition count.
    pub partition: i32,
}

/// A chunk that has been made acceptable to its target, up to the first record that cannot be.
pub(crate) struct Fitted {
    route: Route,
    batches: Vec<Batch>,
    refusal: Option<Error>,
}

#[derive(Default)]
struct OpenBatch {
    builder: BatchBuilder,
    codec: Codec,
    /// When its first record was due.
    due: Option<Instant>,
}

pub(crate) struct TopicSink {
    producer: Producer,
    targets: Vec<Target>,
    requirements: Arc<[Requirements]>,
    /// By target and partition.
    open: Vec<Vec<OpenBatch>>,
    /// The routes that have been pushed to since the last dispatch.
    touched: Vec<Route>,
    open_bytes: usize,
}

impl TopicSink {
    /// Creates the targets that are missing. `check` hears of each acknowledgement, and may stop the sink.
    pub async fn open(
        cluster: &Cluster,
        mut targets: Vec<Target>,
        timestamps: Timestamps,
        counters: Arc<Counters>,
        mut check: impl FnMut(&Ack<'_>) -> Result<()> + Send + 'static,
    ) -> Result<Self> {
        Target::create_missing(cluster, &mut targets).await?;
        let on_ack: OnAck = Box::new(move |ack| {
            counters.add(ack.partition, ack.records.into(), ack.bytes);
            if let Some(due) = ack.due {
                counters.add_lateness(due.elapsed(), ack.records.into());
            }
            check(&ack)
        });
        let options = ProducerOptions {
            identity: None,
            stamp_on_send: timestamps == Timestamps::Now,
            shares_connections: false,
            on_ack: Some(on_ack),
        };
        Ok(Self {
            producer: Producer::start(cluster, options).await?,
            requirements: targets.iter().map(|target| target.requirements(cluster.settings(), timestamps)).collect(),
            open: targets
                .iter()
                .map(|target| (0..target.partitions.max(1)).map(|_| OpenBatch::default()).collect())
                .collect(),
            targets,
            touched: Vec::new(),
            open_bytes: 0,
        })
    }

    pub fn targets(&self) -> &[Target] {
        &self.targets
    }

    /// Adds a record to its partition's open batch. `codec` is what it had before, and is kept where that pays.
    pub async fn push(
        &mut self,
        route: Route,
        mut record: Record<'_>,
        codec: Codec,
        due: Option<Instant>,
    ) -> Result<()> {
        let requirements = self.requirements[route.target];
        requirements.check(&record)?;
        if requirements.one_timestamp {
            record.timestamp_ms = 0;
        }
        let room = room_for(requirements.max_batch_bytes).min(BATCH_BYTES);
        if !self.open_batch(route).builder.has_room(&record, room) {
            self.close_batches(&[route]).await?;
            if !self.open_batch(route).builder.has_room(&record, room) {
                let alone = self.addressed(route, requirements.batch_alone(&record, codec)?, due);
                return self.producer.send(vec![alone]).await;
            }
        }
        let open = self.open_batch(route);
        let (is_first, size) = (open.builder.is_empty(), open.builder.size());
        open.builder.push(&record);
        let grown = open.builder.size() - size;
        if is_first {
            (open.codec, open.due) = (codec, due);
            self.touched.push(route);
        }
        self.open_bytes += grown;
        if self.open_bytes >= OPEN_BYTES { self.dispatch().await } else { Ok(()) }
    }

    /// Whether any record waits in an open batch.
    pub fn has_open_batches(&self) -> bool {
        !self.touched.is_empty()
    }

    /// Sends the open batches on their way.
    pub async fn dispatch(&mut self) -> Result<()> {
        let touched = std::mem::take(&mut self.touched);
        self.open_bytes = 0;
        self.close_batches(&touched).await
    }

    /// A source's chunks, made acceptable on every core and in order, for [`Self::pass`].
    pub fn fitted<F: Fn(&TopicPartition) -> Route + Send>(
        &self,
        source: Source,
        route: F,
    ) -> impl Stream<Item = Result<Fitted>> + Send + use<F> {
        let requirements = Arc::clone(&self.requirements);
        let fittings = source.into_stream().map_ok(move |Chunk { partition, batches: given, .. }| {
            let route = route(&partition);
            let requirements = requirements[route.target];
            tokio::spawn(async move {
                let mut batches = Vec::with_capacity(given.len());
                let outcome = given.into_iter().try_for_each(|batch| fit(batch, &requirements, &mut batches));
                Fitted { route, batches, refusal: outcome.at(partition).err() }
            })
        });
        fittings.map(|fitting: Result<_>| async { Ok(fitting?.await?) }).buffered(FITTINGS_AT_ONCE)
    }

    /// Sends whole batches. They would overtake records that are still in an open batch.
    pub async fn pass(&mut self, Fitted { route, batches, refusal }: Fitted) -> Result<()> {
        self.producer.send(batches.into_iter().map(|batch| self.addressed(route, batch, None)).collect()).await?;
        refusal.map_or(Ok(()), Err)
    }

    /// Waits until all that was pushed or passed is acknowledged.
    pub async fn flush(&mut self) -> Result<()> {
        self.dispatch().await?;
        self.producer.flush().await
    }

    /// Waits for a failure, which may never come.
    pub async fn failed(&self) -> Error {
        self.producer.failed().await
    }

    fn open_batch(&mut self, route: Route) -> &mut OpenBatch {
        let partitions = &mut self.open[route.target];
        let index = route.partition.unsigned_abs() as usize % partitions.len();
        &mut partitions[index]
    }

    /// Closes the open batches of these routes, and hands them over together.
    async fn close_batches(&mut self, routes: &[Route]) -> Result<()> {
        let mut closed = Vec::with_capacity(routes.len());
        for &route in routes {
            let OpenBatch { mut builder, codec, due } = std::mem::take(self.open_batch(route));
            let own_codec = if builder.size() < WORTH_COMPRESSING_BYTES { Codec::None } else { codec };
            let batch = builder.finish(self.requirements[route.target].codec.unwrap_or(own_codec))?;
            closed.extend(batch.map(|batch| self.addressed(route, batch, due)));
        }
        if closed.is_empty() { Ok(()) } else { self.producer.send(closed).await }
    }

    fn addressed(&self, route: Route, batch: Batch, due: Option<Instant>) -> Outgoing {
        let partition = self.targets[route.target].partition(route.partition);
        Outgoing { partition, batch, max_batch_bytes: self.requirements[route.target].max_batch_bytes, due }
    }
}
