//! Consumer groups' offsets, and when they may be saved. No I/O.
//!
//! A restored application skips its input up to those offsets. So the cassette must first hold all that it had written
//! by then, and all that it had not yet read.

use std::collections::BTreeMap;

use super::losses::is_exact;
use super::survey::Survey;
use super::topics::Chosen;
use crate::batch::{LossCause, TopicPartition};
use crate::cassette::index::{Change, Index, LossStatus, PartitionKey, PartitionState, TopicKey};
use crate::cassette::{GroupOffsets, GroupPosition, SavedGroups};

const NAMES_SHOWN: usize = 5;
/// The longest transaction that a broker allows by default.
const TRANSACTION_TIMEOUT_MS: i64 = 15 * 60_000;

pub(super) struct Snapshot {
    as_of: u64,
    taken_ms: i64,
    /// Nothing if none could be read, or what was read cannot be used.
    offsets: Option<BTreeMap<TopicKey, GroupOffsets>>,
    /// How far each partition must be recorded first.
    ends: BTreeMap<PartitionKey, i64>,
    topics: Vec<TopicKey>,
    /// Why some groups, or all, are not in it.
    pub problem: Option<String>,
    /// Whether it was given up because of an open transaction.
    pub is_blocked: bool,
    /// Whether the recording stops short of the time when it was taken.
    is_ahead: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Readiness {
    Ready,
    /// A partition has not been recorded far enough yet.
    Waiting,
    /// A purge or a compaction has removed records that it needs. A later one will not need them.
    Overtaken,
}

impl Snapshot {
    /// Nothing if the survey did not look at the groups.
    pub fn of(survey: &Survey, partitions: &BTreeMap<TopicPartition, Chosen>) -> Option<Self> {
        let mut topics: Vec<_> = partitions.values().map(|chosen| chosen.key.topic.clone()).collect();
        topics.dedup();
        let (mut offsets, mut problems) = (BTreeMap::<_, GroupOffsets>::new(), Vec::new());
        let groups = survey.groups.as_ref()?.as_ref().inspect_err(|error| problems.push(error.to_string())).ok();
        for (id, positions) in groups.iter().flat_map(|groups| &groups.offsets) {
            for (partition, committed) in positions {
                let Some(Chosen { key, .. }) = partitions.get(partition) else { continue };
                let position = GroupPosition { offset: committed.offset, metadata: committed.metadata.clone() };
                offsets
                    .entry(key.topic.clone())
                    .or_default()
                    .entry(id.clone())
                    .or_default()
                    .insert(key.index, position);
            }
        }
        if let Some(groups) = groups {
            problems.extend(groups.unlisted.iter().map(ToString::to_string));
            problems.extend(groups.unreadable.values().take(NAMES_SHOWN).map(ToString::to_string));
        }
        let ends = survey.ends.iter().chain(&survey.blocked).filter(|_| !offsets.is_empty());
        let mut snapshot = Self {
            as_of: survey.as_of,
            taken_ms: survey.taken_ms,
            ends: ends.filter_map(|(partition, end)| Some((partitions.get(partition)?.key.clone(), *end))).collect(),
            offsets: groups.is_some().then_some(offsets),
            topics,
            problem: (!problems.is_empty()).then(|| problems.join("; ")),
            is_blocked: false,
            is_ahead: false,
        };
        snapshot.give_up_if_blocked(survey, partitions);
        Some(snapshot)
    }

    /// Drops the offsets if records that they need are behind a transaction that this run cannot wait for any longer.
    pub fn give_up_if_blocked(&mut self, survey: &Survey, partitions: &BTreeMap<TopicPartition, Chosen>) {
        let is_late = survey.has_final_ends || survey.taken_ms - self.taken_ms > TRANSACTION_TIMEOUT_MS;
        let is_needed = |partition: &&TopicPartition| {
            partitions.get(partition).is_some_and(|chosen| survey.ends.get(partition) < self.ends.get(&chosen.key))
        };
        if let Some(first) = survey.blocked.keys().find(is_needed).filter(|_| is_late) {
            (self.offsets, self.ends, self.is_blocked) = (None, BTreeMap::new(), true);
            self.problem = Some(format!("a transaction in {first} stayed open for too long"));
        }
    }

    /// For a recording that is not meant to reach the present.
    pub fn without_ends(self) -> Self {
        Self { is_ahead: !self.ends.is_empty(), ends: BTreeMap::new(), ..self }
    }

    pub fn ends(&self) -> impl Iterator<Item = (&PartitionKey, i64)> {
        self.ends.iter().map(|(key, end)| (key, *end))
    }

    /// Whether it may be saved with a change.
    pub fn readiness(&self, index: &Index, change: &Change) -> Readiness {
        let of_one = |(key, end, state): (&PartitionKey, i64, &PartitionState)| match state.until >= end {
            _ if self.is_purged(key, state) => Readiness::Overtaken,
            true if is_exact(state) => Readiness::Ready,
            true => Readiness::Overtaken,
            false => Readiness::Waiting,
        };
        self.needed(index, change).map(of_one).max().unwrap_or(Readiness::Ready)
    }

    pub fn is_reached(&self, index: &Index, change: &Change) -> bool {
        self.needed(index, change).all(|(_, end, state)| state.until >= end)
    }

    /// A partition that cannot be read is reported, and holds nothing up.
    fn needed<'a>(
        &'a self,
        index: &'a Index,
        change: &'a Change,
    ) -> impl Iterator<Item = (&'a PartitionKey, i64, &'a PartitionState)> {
        self.ends().filter_map(|(key, end)| {
            let topic =
                change.descriptions.get(&key.topic).or(index.topics.get(&key.topic).map(|topic| &topic.description))?;
            let state =
                change.state(index, key).filter(|state| topic.deleted_ms.is_none() && state.failure.is_none())?;
            Some((key, end, state))
        })
    }

    /// Whether a repartition topic lacks records that its group had not consumed when the offsets were read.
    fn is_purged(&self, key: &PartitionKey, state: &PartitionState) -> bool {
        let offsets = self.offsets.as_ref().and_then(|offsets| offsets.get(&key.topic));
        let holes = state
            .losses
            .iter()
            .filter(|saved| saved.loss.cause == LossCause::Deleted && saved.status != LossStatus::Reported);
        let whole_from = holes.map(|saved| saved.loss.until).fold(state.from, i64::max);
        // A group that has committed nothing yet reads from the start.
        let position = |id: &str| Some(offsets?.get(id)?.get(&key.index)?.offset);
        let is_repartition = key.possible_owners().next().is_some();
        is_repartition && key.possible_owners().filter_map(position).max().unwrap_or(state.from) < whole_from
    }

    /// Puts the offsets into a change, unless the cassette has better ones. `unread` is a partition that has failed.
    pub fn save(&self, index: &Index, change: &mut Change, unread: Option<&PartitionKey>) {
        let lacking = match unread.filter(|_| !self.ends.is_empty()) {
            Some(key) => Some(format!("{} could not be read", key.at_source())),
            None => self.is_ahead.then(|| "the recording stops before the present".to_owned()),
        };
        let lacking = lacking.map(|cause| format!("{cause}, so what the groups had produced may be missing"));
        let is_better = |saved: &SavedGroups| {
            saved.as_of > self.as_of || (self.is_ahead && saved.problem.is_none() && !saved.offsets.is_empty())
        };
        for key in &self.topics {
            let Some(before) = index.topics.get(key).map(|topic| &topic.groups).filter(|saved| !is_better(saved))
            else {
                continue;
            };
            let problem = self.problem.clone().or(lacking.clone());
            let mut groups = SavedGroups { as_of: self.as_of, problem: problem.clone(), ..before.clone() };
            if let Some(offsets) = &self.offsets {
                groups.update(offsets.get(key).cloned().unwrap_or_default(), self.taken_ms, problem);
            }
            for (partition, _) in index.partitions_of(key) {
                let has_purge =
                    |state: &PartitionState| state.losses.iter().any(|saved| saved.is_purge(partition, &groups));
                if change.state(index, partition).is_some_and(has_purge)
                    && let Some(changed) = change.partition(index, partition)
                {
                    changed.state.losses.retain(|saved| !saved.is_purge(partition, &groups));
                }
            }
            change.groups.insert(key.clone(), groups);
        }
    }

    /// What to tell the user, if not every group is saved.
    pub fn warning(&self) -> Option<String> {
        let extent = if self.offsets.is_some() {
            "some consumer groups' offsets may not be saved"
        } else {
            "consumer groups' offsets were not saved"
        };
        self.problem.as_ref().map(|problem| format!("{extent}: {problem}"))
    }
}
