//! The recorder's loop: copies chunks, seals, and keeps up with the cluster and the group.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;

use super::Recording;
use super::sharing::next_share;
use super::survey::Survey;
use crate::Result;
use crate::batch::{Chunk, LossCause, TopicPartition, now_ms};
use crate::kafka::Committed;
use crate::pipeline::{Job, Outcome, Position};

/// Keeps a record's way from the broker to the disk under a second.
const WRITE_EVERY: Duration = Duration::from_millis(400);
/// How soon new topics and partitions are found.
const LOOK_EVERY: Duration = Duration::from_secs(3);
/// How long the last look at the groups may hold up a stop.
const LAST_LOOK_TIMEOUT: Duration = Duration::from_secs(3);

impl Recording {
    /// Records to the window's end, or until it is stopped, and closes the cassette.
    pub async fn run(mut self, job: &Job) -> Result<Outcome> {
        let mut copied = self.copy(job).await;
        if copied.is_ok() {
            copied = self.wind_up(job).await;
        }
        self.losses.drain(..).for_each(|(partition, loss)| job.report_loss(&partition, loss));
        // What was fetched is kept even if the fetching has failed.
        let closed = self.writer.close().await;
        if let Some(sharing) = self.sharing {
            sharing.membership.leave().await;
        }
        copied.and(closed)?;
        self.roster.notes().for_each(|note| tracing::warn!("{note}"));
        let (window, duration) = (self.options.window, self.options.duration);
        Ok(job.outcome(window.until.is_some() || window.max_records.is_some() || duration.is_some()))
    }

    async fn copy(&mut self, job: &Job) -> Result<()> {
        let mut end = std::pin::pin!(job.stopped_or_after(self.options.duration));
        let [mut writes, mut seals, mut looks] = [WRITE_EVERY, self.options.seal_interval, LOOK_EVERY].map(every);
        // A survey runs beside the copying, so a slow coordinator holds up no record.
        let (mut surveys, mut full_survey_is_due) = (JoinSet::new(), self.is_open_ended());
        let (mut is_idle, mut records) = (false, 0);
        self.show_progress(job);
        loop {
            if surveys.is_empty() && std::mem::take(&mut full_survey_is_due) {
                surveys.spawn(self.survey(true));
            }
            tokio::select! {
                biased;
                () = &mut end => return Ok(()),
                share = next_share(&mut self.sharing) => self.adopt(share?).await?,
                Some(survey) = surveys.join_next() => match survey? {
                    Ok(survey) => {
                        let warning = self.apply(survey, self.is_open_ended()).await?;
                        warning.inspect(|warning| tracing::warn!("{warning}"));
                    }
                    Err(error) => tracing::warn!("looking for new topics: {error}"),
                },
                _ = writes.tick() => {
                    self.show_progress(job);
                    self.writer.flush().await?;
                    is_idle = false;
                }
                _ = seals.tick() => {
                    self.seal().await?;
                    seals.reset();
                    full_survey_is_due = true;
                }
                _ = looks.tick(), if surveys.is_empty() && self.is_open_ended() => drop(surveys.spawn(self.survey(false))),
                chunk = self.source.next_unreported(), if !is_idle => match chunk? {
                    Some(chunk) => {
                        records += chunk.record_count();
                        self.keep(chunk, job).await?;
                    }
                    None if Some(records) == self.options.window.max_records || self.is_done().await? => return Ok(()),
                    None => is_idle = true,
                },
            }
        }
    }

    async fn keep(&mut self, chunk: Chunk, job: &Job) -> Result<()> {
        chunk.failure.clone().map_or(Ok(()), Err)?;
        job.counters.add(&chunk.partition, chunk.record_count(), chunk.size());
        let (topic, cause) = (Arc::clone(&chunk.partition.topic), chunk.loss.as_ref().map(|loss| loss.cause));
        chunk.loss.iter().for_each(|loss| job.report_loss(&chunk.partition, loss.clone()));
        self.writer.append(Chunk { partition: self.roster.on_tape(&chunk.partition), ..chunk }).await?;
        if cause == Some(LossCause::TopicGone) { self.retire(&topic).await } else { Ok(()) }
    }

    /// Whether having nothing to fetch is the end. A pattern may yet match a new topic, and a group give us work.
    async fn is_done(&mut self) -> Result<bool> {
        if self.is_open_ended() {
            return Ok(self.roster.entries.is_empty() && !self.options.topics.names.is_empty());
        }
        let is_done = self.others_are_done().await?;
        if is_done && self.options.window.until == Some(Position::End) {
            self.writer.caught_up_ms = Some(self.started_ms);
        }
        Ok(is_done)
    }

    /// Whether topics and partitions that appear now would have records in the window.
    pub(super) fn is_open_ended(&self) -> bool {
        self.options.window.until.is_none_or(|until| matches!(until, Position::Time(time_ms) if time_ms > now_ms()))
    }

    fn show_progress(&mut self, job: &Job) {
        let bounded = Some(self.expected_records).filter(|_| !self.stops.is_empty());
        job.counters.expect_records(bounded.into_iter().chain(self.options.window.max_records).min());
        job.counters.set_lag(self.source.fetcher().map_or(0, |fetcher| fetcher.lag()));
    }

    /// Makes all durable, and only then tells the group.
    async fn seal(&mut self) -> Result<()> {
        let durable = self.writer.seal().await?;
        let Some(group) = &mut self.group else { return Ok(()) };
        let committed = |partition: &TopicPartition| {
            let offset = *durable.get(&self.roster.on_tape(partition))?;
            Some((partition.clone(), Committed { offset, ..Committed::default() }))
        };
        group.commit(&self.held.iter().filter_map(committed).collect()).await
    }

    async fn wind_up(&mut self, job: &Job) -> Result<()> {
        self.seal().await?;
        let out_of_patience = async {
            job.stop.cancelled().await;
            tokio::time::sleep(LAST_LOOK_TIMEOUT).await;
        };
        let survey = tokio::select! {
            survey = self.survey(true) => survey,
            () = out_of_patience => Err(crate::Error::failed("the cluster did not answer in time")),
        };
        let warning = match survey {
            Ok(survey) => self.apply(survey, false).await?,
            Err(error) => Some(not_captured(&error)),
        };
        warning.inspect(|warning| tracing::warn!("{warning}"));
        Ok(())
    }

    fn survey(&self, full: bool) -> impl Future<Output = Result<Survey>> + Send + use<> {
        Survey::take(self.cluster.clone(), self.options.topics.clone(), self.roster.known(), full)
    }

    /// Saves what a survey found, and gives a warning if it could not see the groups.
    async fn apply(&mut self, survey: Survey, may_grow: bool) -> Result<Option<String>> {
        let Survey { mut topics, starts, gone, groups } = survey;
        // Whether a topic that we are fetching has gone is for its leaders to say.
        for topic in gone.iter().filter(|topic| !self.holds_any_of(topic)).collect::<Vec<_>>() {
            self.retire(topic).await?;
        }
        let known = self.roster.known();
        topics.retain(|(topic, _)| match known.get(&topic.name) {
            Some((id, count)) => *id == topic.id && (may_grow || *count >= topic.partition_count()),
            None => may_grow && topic.partitions().all(|partition| starts.contains_key(&partition)),
        });
        let ours = topics.iter().map(|(topic, _)| Arc::clone(&topic.name));
        let ours: Vec<_> = ours.filter(|name| self.sharing.is_none() || self.holds_any_of(name)).collect();
        self.roster.admit(topics, &starts, &self.writer).await?;
        if may_grow {
            if let Some(sharing) = &mut self.sharing {
                sharing.subscribe(self.roster.entries.keys().cloned().collect());
            }
            self.reconcile().await?;
        }
        match groups {
            Some((time_ms, Ok(mut seen))) => {
                let seen = ours.into_iter().map(|name| (Arc::clone(&name), seen.remove(&name).unwrap_or_default()));
                self.roster.capture(seen.collect(), time_ms, &self.writer).await.map(|()| None)
            }
            Some((_, Err(error))) => Ok(Some(not_captured(&error))),
            None => Ok(None),
        }
    }

    fn holds_any_of(&self, topic: &Arc<str>) -> bool {
        self.held.range(TopicPartition::new(Arc::clone(topic), 0)..).next().is_some_and(|next| next.topic == *topic)
    }
}

fn not_captured(error: &crate::Error) -> String {
    format!("the consumer groups' offsets were not brought up to date: {error}")
}

fn every(period: Duration) -> tokio::time::Interval {
    let period = period.max(Duration::from_millis(1));
    let mut interval = tokio::time::interval_at(tokio::time::Instant::now() + period, period);
    interval.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    interval
}
