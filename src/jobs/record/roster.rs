//! The topics being recorded, and the tape that each has in the cassette.
//!
//! A tape belongs to one life of a topic. A later topic of the same name gets a tape of its own, under another name.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};

use super::survey::Known;
use crate::batch::TopicPartition;
use crate::cassette::{Opening, Positions, Store, TopicDescription, Writer};
use crate::kafka::Topic;
use crate::pipeline::Window;
use crate::topic::check_partition_count;
use crate::{Result, TopicConfig};

const TOPICS_AT_ONCE: usize = 16;
const LATER_LIFE: &str = ".recreated-";
const ID_DIGITS: usize = 8;
/// Leaves room for the rest in a topic's 249 characters.
const NAME_KEPT: usize = 249 - LATER_LIFE.len() - ID_DIGITS;

pub(super) struct Entry {
    pub topic: Topic,
    pub tape_name: Arc<str>,
    pub description: TopicDescription,
    /// Stands for the groups' positions as last saved.
    captured: Option<u64>,
}

pub(super) struct Roster {
    store: Store,
    window: Window,
    /// By the topic's name at the source.
    pub entries: BTreeMap<Arc<str>, Entry>,
    hasher: RandomState,
}

impl Roster {
    pub fn new(store: &Store, window: &Window) -> Self {
        Self { store: store.clone(), window: window.clone(), entries: BTreeMap::new(), hasher: RandomState::new() }
    }

    pub fn known(&self) -> Known {
        let shape = |topic: &Topic| (Arc::clone(&topic.name), (topic.id, topic.partition_count()));
        self.entries.values().map(|entry| shape(&entry.topic)).collect()
    }

    /// The partitions to record, by their names at the source.
    pub fn partitions(&self) -> BTreeSet<TopicPartition> {
        let all = self.entries.values().flat_map(|entry| entry.topic.partitions());
        all.filter(|partition| self.window.has_partition(partition.index)).collect()
    }

    pub fn on_tape(&self, partition: &TopicPartition) -> TopicPartition {
        let name = self.entries.get(&partition.topic).map_or(&partition.topic, |entry| &entry.tape_name);
        TopicPartition::new(Arc::clone(name), partition.index)
    }

    /// Gives every partition of the topics a start in the cassette, and keeps their settings up to date.
    pub async fn admit(
        &mut self,
        topics: Vec<(Topic, TopicConfig)>,
        starts: &BTreeMap<TopicPartition, i64>,
        writer: &Writer,
    ) -> Result<()> {
        let plans = stream::iter(topics).map(|(topic, settings)| self.plan(topic, settings, starts));
        let plans: Vec<_> = plans.buffered(TOPICS_AT_ONCE).try_collect().await?;
        let (mut descriptions, mut openings) = (Vec::new(), Vec::new());
        for Plan { entry, is_changed, starts } in plans {
            descriptions.extend(is_changed.then(|| entry.description.clone()));
            openings.extend(starts);
            self.entries.insert(Arc::clone(&entry.topic.name), entry);
        }
        check_partition_count(self.partitions().len())?;
        writer.describe(&descriptions, &openings).await
    }

    async fn plan(&self, topic: Topic, settings: TopicConfig, starts: &BTreeMap<TopicPartition, i64>) -> Result<Plan> {
        let entry = self.entries.get(&topic.name).filter(|entry| entry.topic.id == topic.id);
        if let Some(entry) = entry.filter(|entry| entry.topic.partition_count() >= topic.partition_count()) {
            let is_changed = settings.is_known() && settings != entry.description.settings;
            let settings = if is_changed { settings } else { entry.description.settings.clone() };
            let description = TopicDescription { settings, ..entry.description.clone() };
            let (topic, tape_name) = (entry.topic.clone(), Arc::clone(&entry.tape_name));
            return Ok(Plan { entry: Entry { topic, tape_name, description, ..*entry }, is_changed, starts: vec![] });
        }

        let (tape_name, before) = self.find_tape(&topic).await?;
        let begun = self.store.begun(&tape_name).await?;
        let (added, left_out): (Vec<_>, Vec<_>) = topic
            .partitions()
            .filter(|partition| begun.binary_search(&partition.index).is_err())
            // One that the cassette should have, and has not, is damage: reading its tail will say so.
            .filter(|partition| !before.as_ref().is_some_and(|before| before.has_partition(partition.index)))
            .partition(|partition| self.window.has_partition(partition.index));
        let opening = |partition: &TopicPartition| {
            // All that an added partition ever held belongs on the tape, so what it has lost since is reported.
            let was_added = before.as_ref().is_some_and(|before| partition.index >= before.partitions);
            let offset = starts.get(partition).copied().filter(|_| !was_added).unwrap_or(0);
            Opening { partition: TopicPartition::new(Arc::clone(&tape_name), partition.index), offset }
        };
        let starts = added.iter().map(opening).collect();
        let description = TopicDescription {
            name: tape_name.to_string(),
            id: topic.id.map(|id| id.to_string()),
            partitions: topic.partition_count(),
            left_out: left_out.iter().map(|partition| partition.index).collect(),
            settings: before.as_ref().filter(|_| !settings.is_known()).map_or(settings, |old| old.settings.clone()),
        };
        let is_changed = before.as_ref() != Some(&description);
        Ok(Plan { entry: Entry { topic, tape_name, description, captured: None }, is_changed, starts })
    }

    /// The name of the topic's tape, and what the cassette says of it so far.
    async fn find_tape(&self, topic: &Topic) -> Result<(Arc<str>, Option<TopicDescription>)> {
        let first = TopicDescription::load(&self.store, &topic.name).await?;
        // A topic gets an id when its brokers are upgraded, and is still the same topic.
        let first_id = first.as_ref().and_then(|first| first.id.as_ref());
        let Some(id) = topic.id.map(|id| id.to_string()).filter(|id| first_id.is_some_and(|first| first != id)) else {
            return Ok((Arc::clone(&topic.name), first));
        };
        let name = format!("{:.NAME_KEPT$}{LATER_LIFE}{id:.ID_DIGITS$}", topic.name);
        let later = TopicDescription::load(&self.store, &name).await?;
        Ok((name.into(), later))
    }

    /// Saves the groups' positions in those of the topics where they have moved.
    pub async fn capture(&mut self, seen: Vec<(Arc<str>, Positions)>, time_ms: i64, writer: &Writer) -> Result<()> {
        let mut moved = Vec::new();
        for (topic, positions) in seen {
            let hash = self.hasher.hash_one(&positions);
            if let Some(entry) = self.entries.get_mut(&topic)
                && entry.captured.replace(hash) != Some(hash)
            {
                moved.push((Arc::clone(&entry.tape_name), positions));
            }
        }
        writer.capture(moved, time_ms).await
    }

    /// Says which topics are not recorded under their own names.
    pub fn notes(&self) -> impl Iterator<Item = String> {
        let renamed = self.entries.iter().filter(|(name, entry)| **name != entry.tape_name);
        renamed.map(|(name, entry)| {
            format!(
                "{name} was re-created: the cassette keeps the first as {name}, and this one as {}",
                entry.tape_name
            )
        })
    }
}

/// What admitting one topic takes.
struct Plan {
    entry: Entry,
    is_changed: bool,
    starts: Vec<Opening>,
}

/// The topic that a tape was recorded from.
pub(super) fn source_of(tape_name: &str) -> &str {
    tape_name.rsplit_once(LATER_LIFE).filter(|(_, id)| id.len() == ID_DIGITS).map_or(tape_name, |(name, _)| name)
}
