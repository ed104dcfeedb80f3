//! Reads committed batches from many partitions on many brokers, without unpacking them.

mod committed;
mod exchange;

use std::collections::{BTreeSet, HashMap, VecDeque};

use kafka_protocol::ResponseError;
use tokio::task::JoinSet;
use uuid::Uuid;

use self::exchange::{Answer, Answers, Ask};
use super::Cluster;
use super::router::Router;
use crate::batch::{Batch, Chunk, Loss, LossCause, TopicPartition, now_ms, trim};
use crate::retry::Retry;
use crate::{At, Error, Result};

/// A partition has one fetch in flight, as the next depends on it. Several connections keep a long link full.
const LANES: usize = 4;
/// What all fetches in flight may ask for together.
const IN_FLIGHT_BYTES: usize = 48 << 20;
/// A broker may lag behind the others for a moment, so one "no such topic" is not believed.
const GONE_AFTER: std::time::Duration = std::time::Duration::from_secs(5);

/// What to read of one partition.
#[derive(Clone, Debug)]
pub(crate) struct Assignment {
    pub partition: TopicPartition,
    pub from: i64,
    /// Without an end, the partition is followed.
    pub until: Option<i64>,
    /// The leader epoch of the batch just before `from`, with which a broker can tell that its log was truncated.
    pub leader_epoch: Option<i32>,
}

struct Cursor {
    /// Tells this assignment from an earlier one of the same partition, whose answers may still come.
    generation: u64,
    topic_id: Option<Uuid>,
    position: i64,
    until: i64,
    leader_epoch: Option<i32>,
    stable_end: i64,
    /// When it last reached the stable end.
    caught_up_ms: Option<i64>,
    /// A gap before this offset may have been a tombstone.
    gapless_until: i64,
    retry: Retry,
}

/// The partitions that a lane asks for next, those that have waited longest for data first.
#[derive(Default)]
struct Turn {
    waiting: Vec<(TopicPartition, u64)>,
    busy: bool,
}

/// Holds at most two answers a connection: one being handed out, and one on its way.
pub(crate) struct Fetcher {
    cluster: Cluster,
    router: Router<Turn>,
    /// The partitions that have not reached their ends.
    cursors: HashMap<TopicPartition, Cursor>,
    generation: u64,
    exchanges: JoinSet<(usize, Answers)>,
    ready: VecDeque<Chunk>,
    /// The generation of each stranded partition.
    stranded: HashMap<TopicPartition, u64>,
}

impl Fetcher {
    pub fn new(cluster: &Cluster) -> Self {
        Self {
            cluster: cluster.clone(),
            router: Router::new(cluster.clone(), LANES),
            cursors: HashMap::new(),
            generation: 0,
            exchanges: JoinSet::new(),
            ready: VecDeque::new(),
            stranded: HashMap::new(),
        }
    }

    /// Starts reading a partition of a topic that the cluster has described, in place of any earlier assignment.
    pub fn assign(&mut self, assignment: Assignment) -> Result<()> {
        let topic_id = self.cluster.known_topic_id(&assignment.partition.topic).flatten();
        self.assign_by_id(assignment, topic_id)
    }

    /// The same, for one life of a topic, whatever has its name by now.
    pub fn assign_by_id(&mut self, assignment: Assignment, topic_id: Option<Uuid>) -> Result<()> {
        let Assignment { partition, from, until, leader_epoch } = assignment;
        self.unassign(&partition);
        let until = until.unwrap_or(i64::MAX);
        if from >= until {
            return Ok(());
        }
        self.generation += 1;
        let cursor = Cursor {
            generation: self.generation,
            topic_id,
            position: from,
            until,
            leader_epoch,
            stable_end: from,
            caught_up_ms: None,
            gapless_until: 0,
            retry: Retry::default(),
        };
        self.cursors.insert(partition.clone(), cursor);
        self.place(partition)
    }

    /// Reports the first gap in what the partition now holds as a loss of tombstones.
    pub fn suspect_gaps(&mut self, partition: &TopicPartition) {
        if let Some(cursor) = self.cursors.get_mut(partition) {
            cursor.gapless_until = cursor.until;
        }
    }

    /// Stops reading a partition. No more of it is handed out.
    pub fn unassign(&mut self, partition: &TopicPartition) {
        self.cursors.remove(partition);
        self.ready.retain(|chunk| chunk.partition != *partition);
    }

    /// Gives a followed partition an end.
    pub fn end_at(&mut self, partition: &TopicPartition, until: i64) -> Result<()> {
        for chunk in self.ready.iter_mut().filter(|chunk| chunk.partition == *partition) {
            cut(chunk, 0..until)?;
        }
        match self.cursors.get_mut(partition) {
            Some(cursor) if cursor.position < until => cursor.until = until,
            _ => drop(self.cursors.remove(partition)),
        }
        Ok(())
    }

    /// The partitions that have more to hand out.
    pub fn partitions(&self) -> Vec<TopicPartition> {
        let waiting = self.ready.iter().map(|chunk| &chunk.partition);
        self.cursors.keys().chain(waiting).cloned().collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// A time by which every partition had been read to its end, if each ever has.
    pub fn caught_up_ms(&self) -> Option<i64> {
        self.cursors.values().map(|cursor| cursor.caught_up_ms).min().flatten()
    }

    /// How many offsets the partitions are behind their stable ends, as last heard.
    pub fn lag(&self) -> u64 {
        self.cursors.values().map(|cursor| (cursor.stable_end - cursor.position).max(0).unsigned_abs()).sum()
    }

    /// The next chunk of any partition, or nothing once all have reached their ends. Cancel-safe.
    pub async fn next(&mut self) -> Result<Option<Chunk>> {
        loop {
            self.ask_idle_lanes();
            if let Some(chunk) = self.ready.pop_front() {
                return Ok(Some(chunk));
            }
            if self.cursors.is_empty() {
                return Ok(None);
            }
            tokio::select! {
                Some(finished) = self.exchanges.join_next() => {
                    let (lane, answers) = finished?;
                    self.take_answers(lane, answers)?;
                }
                recovered = self.router.recovered() => recovered?.into_iter().try_for_each(|partition| self.resume(partition))?,
            }
        }
    }

    fn place(&mut self, partition: TopicPartition) -> Result<()> {
        let Some(cursor) = self.cursors.get_mut(&partition) else { return Ok(()) };
        match self.router.route(&partition, &mut cursor.retry)? {
            Some(lane) => self.router.lanes[lane].work.waiting.push((partition, cursor.generation)),
            None => drop(self.stranded.insert(partition, cursor.generation)),
        }
        Ok(())
    }

    fn resume(&mut self, partition: TopicPartition) -> Result<()> {
        let generation = self.stranded.remove(&partition);
        let Some(cursor) = self.cursors.get(&partition).filter(|cursor| Some(cursor.generation) == generation) else {
            return Ok(());
        };
        let gone = match self.cluster.known_topic_id(&partition.topic) {
            Some(topic_id) => cursor.topic_id.is_some() && topic_id.is_some() && cursor.topic_id != topic_id,
            None => cursor.retry.failing_for(std::time::Instant::now()) >= GONE_AFTER,
        };
        if !gone {
            return self.place(partition);
        }
        let loss = Some(Loss::new(cursor.position..cursor.position, LossCause::TopicGone));
        self.ready.push_back(Chunk { loss, ..Chunk::new(partition.clone(), Vec::new(), cursor.position) });
        self.cursors.remove(&partition);
        Ok(())
    }

    fn ask_idle_lanes(&mut self) {
        let max_bytes = self.cluster.settings().fetch_max_bytes.min(IN_FLIGHT_BYTES / self.router.lanes.len().max(1));
        for (index, lane) in self.router.lanes.iter_mut().enumerate().filter(|(_, lane)| !lane.work.busy) {
            let asks = lane.work.waiting.drain(..).filter_map(|(partition, generation)| {
                let cursor = self.cursors.get(&partition).filter(|cursor| cursor.generation == generation)?;
                let Cursor { topic_id, position, leader_epoch, .. } = *cursor;
                Some(Ask { partition, generation, topic_id, position, leader_epoch })
            });
            let asks: Vec<_> = asks.collect();
            if !asks.is_empty() {
                lane.work.busy = true;
                let exchange = exchange::fetch(self.cluster.clone(), lane.link.clone(), asks, max_bytes);
                self.exchanges.spawn(async move { (index, exchange.await) });
            }
        }
    }

    fn take_answers(&mut self, lane: usize, answers: Answers) -> Result<()> {
        self.router.lanes[lane].work.busy = false;
        let mut served = Vec::new();
        for (Ask { partition, generation, position, .. }, answer) in answers {
            let Some(cursor) = self.cursors.get_mut(&partition).filter(|cursor| cursor.generation == generation) else {
                continue;
            };
            let Answer { mut chunk, stable_end, first_gap } = match answer {
                Ok(answer) => answer,
                Err(error) => {
                    self.router.strand(&partition, explain(error), &mut cursor.retry)?;
                    self.stranded.insert(partition, generation);
                    continue;
                }
            };
            (cursor.retry, cursor.stable_end) = (Retry::default(), stable_end);
            if chunk.next_offset >= stable_end && chunk.loss.is_none() {
                cursor.caught_up_ms = Some(now_ms());
            }
            if chunk.loss.is_none() {
                cursor.gapless_until = cursor.gapless_until.min(stable_end);
            }
            if let Some(gap) = first_gap.filter(|gap| *gap < cursor.gapless_until) {
                let loss = Loss::new(gap..std::mem::take(&mut cursor.gapless_until), LossCause::TombstonesExpired);
                self.ready.push_back(Chunk { loss: Some(loss), ..Chunk::new(partition.clone(), Vec::new(), position) });
            }
            if chunk.next_offset == position && chunk.loss.is_none() {
                self.router.lanes[lane].work.waiting.push((partition, generation));
                continue;
            }
            cut(&mut chunk, position..cursor.until)?;
            (cursor.position, cursor.leader_epoch) = (chunk.next_offset, chunk.leader_epoch);
            if cursor.position >= cursor.until {
                self.cursors.remove(&partition);
            } else {
                served.push((partition, generation));
            }
            self.ready.push_back(chunk);
        }
        self.router.lanes[lane].work.waiting.append(&mut served);
        Ok(())
    }
}

/// Drops what lies outside the offsets: a broker sends whole batches, and knows nothing of our end.
fn cut(chunk: &mut Chunk, offsets: std::ops::Range<i64>) -> Result<()> {
    let kept = std::mem::take(&mut chunk.batches).into_iter().filter_map(|batch| trim(batch, &offsets).transpose());
    chunk.batches = kept.collect::<Result<_>>().at(&chunk.partition)?;
    if chunk.next_offset > offsets.end {
        chunk.next_offset = offsets.end;
        // The epoch must be that of the offset before the next, or a broker would see a truncation that is not there.
        chunk.leader_epoch = chunk.batches.last().and_then(Batch::leader_epoch);
        if let Some(loss) = chunk.loss.as_mut().filter(|loss| loss.cause == LossCause::Deleted) {
            loss.until = offsets.end;
        }
    }
    Ok(())
}

fn explain(error: Error) -> Error {
    if error.is(ResponseError::TopicAuthorizationFailed) {
        error.hint("this login may not read the topic")
    } else {
        error
    }
}
