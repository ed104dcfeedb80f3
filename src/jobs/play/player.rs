//! Sends a prepared playback's records, each when it is due.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::TryStreamExt;
use tokio::sync::mpsc::UnboundedReceiver;

use super::lag::{self, LagWatch};
use super::{Partitioning, Playback, Repeat};
use crate::batch::{TopicPartition, partition_for_key};
use crate::pipeline::{
    Control, Ending, Job, Outcome, Pace, Pacer, Route, Schedule, Source, Timeline, TopicSink, Verdict,
};
use crate::{At, Result};

/// How long records may gather in open batches when there is never a wait in which to send them.
const BUSY_DISPATCH_EVERY: Duration = Duration::from_millis(2);
/// Dense traffic then goes in half as many requests, which keeps a broker prompt.
const SHORTEST_WAIT: Duration = Duration::from_millis(1);
const UNPACED_DISPATCH_EVERY: Duration = Duration::from_millis(50);

/// What a record's wait ends in.
enum Turn {
    /// With its due time, if it has one.
    Send(Option<Instant>),
    Skip,
}

struct Player<'a> {
    playback: &'a Playback,
    job: &'a Job,
    sink: TopicSink,
    pacer: Pacer,
    controls: UnboundedReceiver<Control>,
    lag: &'a LagWatch,
    records_sent: u64,
    records_skipped: u64,
    dispatched_at: Instant,
}

impl Playback {
    /// Creates missing targets, plays, and waits until every record sent is acknowledged.
    pub async fn run(&self, job: &Job, controls: UnboundedReceiver<Control>) -> Result<Outcome> {
        let (options, counters) = (&self.options, Arc::clone(&job.counters));
        let (runs, duration) = match options.repeat {
            Repeat::Times(runs) => (runs, None),
            Repeat::For(duration) => (u64::MAX, Some(duration)),
            Repeat::Forever => (u64::MAX, None),
        };
        counters.expect_records(Some(self.records_per_run().saturating_mul(runs)).filter(|_| runs < u64::MAX));
        let runs = if self.records_per_run() == 0 { 0 } else { runs };
        self.cassette.losses().into_iter().for_each(|(partition, loss)| job.report_loss(&partition, loss));
        let max_lag = options.max_lag;
        let sink = TopicSink::open(&self.cluster, self.targets.clone(), options.timestamps, counters, move |ack| {
            lag::check(ack.due, max_lag)
        });
        let sink = sink.await?;
        let by_batch = options.pace == Pace::Unpaced && options.partitioning == Partitioning::Same;
        let timeline = if by_batch {
            None
        } else {
            Some(Timeline::open(&self.cassette, options.header_timestamp.as_deref()).await?)
        };

        let (start, lag) = (Instant::now(), &LagWatch::new(max_lag));
        let pacer = Pacer::new(options.pace, start);
        let mut player = Player {
            playback: self,
            job,
            sink,
            pacer,
            controls,
            lag,
            records_sent: 0,
            records_skipped: 0,
            dispatched_at: start,
        };
        let playing = async {
            // Being cut off costs a partition only records at its end, so what arrives has no holes.
            let played = tokio::select! {
                biased;
                () = job.stopped_or_after(duration) => Ok(()),
                played = player.play(timeline, runs) => played,
            };
            let flushed = player.sink.flush().await;
            played.and(flushed)
        };
        tokio::select! {
            played = playing => played?,
            error = lag.exceeded(&job.counters) => return Err(error),
        }
        let mut outcome = job.outcome(options.repeat != Repeat::Forever);
        if Some(outcome.records + player.records_skipped) == job.counters.expected_records() {
            outcome.ending = Ending::Complete;
        }
        if player.records_skipped > 0 {
            tracing::warn!("records skipped over: {}", player.records_skipped);
        }
        Ok(Outcome { elapsed: start.elapsed(), ..outcome })
    }

    /// The route of each of the cassette's tracks, in order, under [`Partitioning::Same`].
    fn routes_of_tracks(&self) -> impl Iterator<Item = (TopicPartition, Route)> + '_ {
        self.cassette.topics.iter().zip(&self.target_of_topic).flat_map(|(topic, &target)| {
            let partitions = topic.partitions.iter().map(|track| track.partition());
            partitions.map(move |partition| (partition.clone(), Route { target, partition: partition.index }))
        })
    }
}

impl Player<'_> {
    async fn play(&mut self, timeline: Option<Timeline>, runs: u64) -> Result<()> {
        match timeline {
            Some(timeline) => self.play_records(timeline, runs).await,
            None => self.play_batches(runs).await,
        }
    }

    async fn play_batches(&mut self, runs: u64) -> Result<()> {
        let Playback { cassette, options, .. } = self.playback;
        let routes: HashMap<_, _> = self.playback.routes_of_tracks().collect();
        for _ in 0..runs {
            let source = Source::abreast(cassette, options.window.max_records, self.job);
            let mut chunks = std::pin::pin!(self.sink.fitted(source, |partition| routes[partition]));
            while let Some(chunk) = chunks.try_next().await? {
                self.wait_until_due(0.0).await?;
                self.sink.pass(chunk).await?;
            }
        }
        Ok(())
    }

    async fn play_records(&mut self, mut timeline: Timeline, runs: u64) -> Result<()> {
        let options = &self.playback.options;
        let routes: Vec<_> = self.playback.routes_of_tracks().collect();
        let (mut schedule, records_per_run) =
            (Schedule::new(options.pace, options.max_gap), self.playback.records_per_run());
        for _ in 0..runs {
            for _ in 0..records_per_run {
                let Some(cue) = timeline.next().await? else { break };
                let Turn::Send(due) = self.wait_until_due(schedule.place(cue.time_ms)).await? else {
                    self.records_skipped += 1;
                    continue;
                };
                let (source, mut route) = (&routes[cue.track].0, routes[cue.track].1);
                if let (Partitioning::Key, Some(key)) = (options.partitioning, cue.record.key) {
                    route.partition = partition_for_key(key, self.sink.targets()[route.target].partitions);
                }
                if let Some(due) = due {
                    self.lag.note(self.records_sent, due);
                }
                self.records_sent += 1;
                let pushed = self.sink.push(route, cue.record, cue.codec, due).await;
                pushed.at(format_args!("{source}: offset {}", cue.record.offset))?;
            }
            timeline.rewind();
            schedule.rewind();
        }
        Ok(())
    }

    /// Obeys the controls, and sends the open batches whenever there is time to.
    async fn wait_until_due(&mut self, position: f64) -> Result<Turn> {
        loop {
            let now = Instant::now();
            let wake_at = match self.pacer.poll(now, position) {
                Verdict::Send(due) => {
                    let every = if due.is_some() { BUSY_DISPATCH_EVERY } else { UNPACED_DISPATCH_EVERY };
                    return self.dispatch_every(every, now).await.map(|()| Turn::Send(due));
                }
                Verdict::Drop => return self.dispatch_every(BUSY_DISPATCH_EVERY, now).await.map(|()| Turn::Skip),
                Verdict::WaitUntil(due) => Some(due.max(now + SHORTEST_WAIT)),
                Verdict::Paused => None,
            };
            if self.dispatch().await? {
                continue;
            }
            tokio::select! {
                () = tokio::time::sleep_until(wake_at.unwrap_or(now).into()), if wake_at.is_some() => self.dispatched_at = Instant::now(),
                Some(control) = self.controls.recv() => self.pacer.control(Instant::now(), control),
                error = self.sink.failed() => return Err(error),
            }
        }
    }

    /// Does what a wait would have left time for.
    async fn dispatch_every(&mut self, period: Duration, now: Instant) -> Result<()> {
        if now - self.dispatched_at >= period {
            self.dispatch().await?;
            tokio::task::yield_now().await;
        }
        Ok(())
    }

    /// Says whether a control has come in the meantime.
    async fn dispatch(&mut self) -> Result<bool> {
        self.sink.dispatch().await?;
        self.dispatched_at = Instant::now();
        let control = self.controls.try_recv();
        Ok(control.map(|control| self.pacer.control(self.dispatched_at, control)).is_ok())
    }
}
