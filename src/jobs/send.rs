//! Sends records from a file or a pipe to a topic or a cassette.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use crate::batch::now_ms;
use crate::formats::jsonl::Draft;
use crate::formats::{Drafts, Input};
use crate::pipeline::{Destination, Job, Outcome, Sink, Timestamps};
use crate::{At, Result};

const READ_AHEAD_BYTES: u32 = 8 << 20;
/// What a draft costs beyond its key and value.
const DRAFT_BYTES: usize = 256;
/// How long a record waits for others to share its batch.
const LINGER: Duration = Duration::from_millis(10);

type Arrival = (Result<(u64, Draft)>, OwnedSemaphorePermit);

/// What to add to the records of the input.
#[derive(Clone, Debug)]
pub struct SendOptions {
    /// The key of each record that has none.
    pub key: Option<Vec<u8>>,
    /// Headers to put after each record's own.
    pub headers: Vec<(Vec<u8>, Option<Vec<u8>>)>,
    /// Which time to stamp them with. A record that has none always gets the present.
    pub timestamps: Timestamps,
    /// Keeps records with no key on partition 0, because their order matters.
    pub in_order: bool,
    /// The input is a stream, so a stop is its normal end, unless records were waiting.
    pub is_stream: bool,
}

/// Sends the input to its end. At a bad record it stops, with all before that one delivered.
pub async fn send(input: Input, destination: &Destination, options: &SendOptions, job: &Job) -> Result<Outcome> {
    let mut sink = Sink::open(destination, options.timestamps, job).await?;
    let mut arrivals = read_in_background(input.drafts)?;
    let (mut arrived, mut buffer, mut lingering) = (Vec::new(), Vec::new(), tokio::time::interval(LINGER));
    lingering.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    let sending = async {
        loop {
            tokio::select! {
                biased;
                () = job.stop.cancelled() => return Ok(()),
                error = sink.failed() => return Err(error),
                _ = lingering.tick(), if sink.has_pending() => sink.dispatch().await?,
                count = arrivals.recv_many(&mut arrived, 4096) => if count == 0 { return Ok(()) },
            }
            for (draft, _permit) in arrived.drain(..) {
                let (number, Draft { topic, partition, timestamp_ms, mut record }) = draft.at(&input.name)?;
                record.timestamp_ms = timestamp_ms.unwrap_or_else(now_ms);
                record.key = record.key.or_else(|| options.key.clone());
                record.headers.extend_from_slice(&options.headers);
                let partition = partition.or((options.in_order && record.key.is_none()).then_some(0));
                let pushed = sink.push(topic.as_deref(), partition, record.as_record(&mut buffer)).await;
                pushed.at(format_args!("{}: {} {number}", input.name, input.unit))?;
            }
        }
    };
    let sent = sending.await;
    sink.close().await?;
    sent.map_err(|error| error.hint(format_args!("records sent before it: {}", job.counters.records())))?;
    Ok(job.outcome(!(options.is_stream && arrivals.is_empty())))
}

/// A read of a pipe cannot be called off, so it gets a thread that nobody waits for.
fn read_in_background(drafts: Drafts) -> Result<mpsc::UnboundedReceiver<Arrival>> {
    let (sender, arrivals) = mpsc::unbounded_channel();
    let budget = Arc::new(Semaphore::new(READ_AHEAD_BYTES as usize));
    std::thread::Builder::new().spawn(move || {
        for draft in drafts {
            let record = draft.as_ref().ok().map(|(_, draft)| &draft.record);
            let headers = record.iter().flat_map(|record| &record.headers);
            let parts =
                record.iter().flat_map(|record| [&record.key, &record.value]).chain(headers.map(|(_, value)| value));
            let bytes = DRAFT_BYTES + parts.flatten().map(Vec::len).sum::<usize>();
            let permit = Arc::clone(&budget).acquire_many_owned(bytes.min(READ_AHEAD_BYTES as usize) as u32);
            let (failed, Ok(permit)) = (draft.is_err(), futures::executor::block_on(permit)) else { return };
            if sender.send((draft, permit)).is_err() || failed {
                return;
            }
        }
    })?;
    Ok(arrivals)
}
