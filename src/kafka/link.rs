//! A line to one broker that carries several requests at once, in order, and reconnects when next needed.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bytes::Bytes;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;

use super::Settings;
use super::api::{self, Api, Encoded, Encoder};
use super::connection::{Connection, closed, network, read_answer};
use crate::batch::MAX_BATCH_BYTES;
use crate::{At, Error, ErrorKind, Result};

/// A fetch may hold one batch of the largest size, beside its other fields.
const MAX_ANSWER_BYTES: usize = MAX_BATCH_BYTES + (16 << 20);

type Reply = oneshot::Sender<Result<(Bytes, i16)>>;
type Encode = Box<dyn FnOnce(&mut Encoder) -> Result<Encoded> + Send>;

struct Job {
    encode: Encode,
    reply: Reply,
}

struct Awaited {
    correlation_id: i32,
    version: i16,
    reply: Reply,
}

/// A handle to the line. The connection closes with the last clone.
#[derive(Clone, Debug)]
pub(crate) struct Link {
    line: Arc<Line>,
    jobs: mpsc::UnboundedSender<Job>,
}

#[derive(Debug)]
struct Line {
    address: Arc<str>,
    settings: Arc<Settings>,
    born: Instant,
    /// Until when the broker has asked for quiet, counted from `born`.
    throttled_until_ms: AtomicU64,
}

impl Link {
    pub fn new(address: Arc<str>, settings: Arc<Settings>) -> Self {
        let line = Arc::new(Line { address, settings, born: Instant::now(), throttled_until_ms: AtomicU64::new(0) });
        let (jobs, queue) = mpsc::unbounded_channel();
        tokio::spawn(Arc::clone(&line).run(queue));
        Self { line, jobs }
    }

    /// Queues the request at once, so that requests keep the order of the calls. It is sent at most once.
    pub fn send<R: Api>(&self, request: R) -> impl Future<Output = Result<R::Response>> + Send + use<R> {
        let (reply, answer) = oneshot::channel();
        // If the line has gone, so has `reply`, and `answer` says so.
        let _ = self.jobs.send(Job { encode: Box::new(|encoder| encoder.encode(request)), reply });
        let line = Arc::clone(&self.line);
        async move {
            let answer = answer.await.unwrap_or_else(|_| Err(closed()));
            let response = answer.and_then(|(frame, version)| api::decode::<R>(frame, version)).at(&line.address)?;
            line.throttle(R::throttle_ms(&response));
            Ok(response)
        }
    }
}

impl Line {
    async fn run(self: Arc<Self>, mut jobs: mpsc::UnboundedReceiver<Job>) {
        let mut carried = None;
        loop {
            let Some(first) = (if carried.is_some() { carried.take() } else { jobs.recv().await }) else { return };
            match Connection::open(&self.address, &self.settings).await {
                Ok(connection) => carried = self.serve(connection, first, &mut jobs).await,
                Err(error) => {
                    let error = self.explain(error);
                    for job in std::iter::once(first).chain(std::iter::from_fn(|| jobs.try_recv().ok())) {
                        let _ = job.reply.send(Err(error.clone()));
                    }
                }
            }
        }
    }

    /// Uses a connection until it fails or its login runs out. Gives back a job that it was too late to send.
    async fn serve(&self, connection: Connection, first: Job, jobs: &mut mpsc::UnboundedReceiver<Job>) -> Option<Job> {
        let Connection { stream, encoder, expires_at } = connection;
        let (reader, writer) = tokio::io::split(stream);
        let (sent, mut awaited) = mpsc::unbounded_channel();
        let outcome = tokio::try_join!(
            self.write_requests(writer, encoder, expires_at, first, jobs, sent),
            self.read_answers(reader, &mut awaited),
        );
        outcome.map_or_else(
            |error| {
                while let Ok(Awaited { reply, .. }) = awaited.try_recv() {
                    let _ = reply.send(Err(error.clone()));
                }
                None
            },
            |(unsent, ())| unsent,
        )
    }

    async fn write_requests(
        &self,
        mut writer: impl AsyncWrite + Unpin,
        mut encoder: Encoder,
        expires_at: Option<Instant>,
        first: Job,
        jobs: &mut mpsc::UnboundedReceiver<Job>,
        sent: mpsc::UnboundedSender<Awaited>,
    ) -> Result<Option<Job>> {
        let mut job = first;
        loop {
            match (job.encode)(&mut encoder) {
                Ok(_) if job.reply.is_closed() => {}
                Ok(Encoded { frame, correlation_id, version }) => {
                    let _ = sent.send(Awaited { correlation_id, version, reply: job.reply });
                    writer.write_all(&frame).await.map_err(network)?;
                }
                Err(error) => drop(job.reply.send(Err(error))),
            }
            let Some(next) = jobs.recv().await else { return Ok(None) };
            if self.throttled_until() > Instant::now() {
                tokio::time::sleep_until(self.throttled_until()).await;
            }
            if expires_at.is_some_and(|expiry| expiry <= Instant::now()) {
                return Ok(Some(next));
            }
            job = next;
        }
    }

    async fn read_answers(
        &self,
        reader: impl AsyncRead + Unpin,
        awaited: &mut mpsc::UnboundedReceiver<Awaited>,
    ) -> Result<()> {
        let mut reader = BufReader::new(reader);
        loop {
            let next = tokio::select! {
                biased;
                next = awaited.recv() => next,
                // With nothing asked, all that a broker does is close a connection that it finds idle.
                _ = reader.fill_buf() => return Err(closed()),
            };
            let Some(Awaited { correlation_id, version, reply }) = next else { return Ok(()) };
            let throttled = self.throttled_until().saturating_duration_since(Instant::now());
            let patience = self.settings.request_timeout + self.settings.fetch_max_wait + throttled;
            let answer = read_answer(&mut reader, correlation_id, MAX_ANSWER_BYTES, patience).await;
            let _ = reply.send(answer.clone().map(|frame| (frame, version)));
            answer?;
        }
    }

    fn explain(&self, error: Error) -> Error {
        let is_advertised = !self.settings.bootstrap_servers.iter().any(|given| **given == *self.address);
        if is_advertised && error.kind() == ErrorKind::Network {
            return error.hint("a broker gave this address, so if that broker is up, check its advertised.listeners");
        }
        error
    }

    fn throttle(&self, throttle_ms: i32) {
        if let Ok(throttle_ms @ 1..) = u64::try_from(throttle_ms) {
            self.throttled_until_ms.fetch_max(self.born.elapsed().as_millis() as u64 + throttle_ms, Ordering::Relaxed);
        }
    }

    fn throttled_until(&self) -> Instant {
        self.born + Duration::from_millis(self.throttled_until_ms.load(Ordering::Relaxed))
    }
}
