//! Sorts a store's files by topic and partition.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Store;
use super::layout::{self, Kind, Stem};
use super::segment::Place;
use crate::Result;

/// The files in a partition's folder, with their lengths.
pub(super) type Files = BTreeMap<(Stem, Kind), u64>;

#[derive(Default)]
pub(super) struct TopicFiles {
    pub is_described: bool,
    pub partitions: BTreeMap<i32, Files>,
}

impl TopicFiles {
    pub fn has_more_than_starts(&self) -> bool {
        self.partitions.values().flat_map(Files::keys).any(|(_, kind)| *kind != Kind::Start)
    }

    pub fn stored_bytes(&self) -> u64 {
        let files = self.partitions.values().flatten();
        files.filter(|((_, kind), _)| matches!(kind, Kind::Log | Kind::ZstdLog)).map(|(_, length)| length).sum()
    }
}

pub(super) async fn all_topics(store: &Store) -> Result<BTreeMap<Arc<str>, TopicFiles>> {
    list(store, layout::TOPICS, 3).await
}

pub(super) async fn topic(store: &Store, name: &str) -> Result<TopicFiles> {
    Ok(list(store, &layout::topic_folder(name), 2).await?.remove(name).unwrap_or_default())
}

pub(super) async fn partition(Place { store, partition }: &Place) -> Result<Files> {
    let folder = format!("{}/{}", layout::topic_folder(&partition.topic), partition.index);
    let mut topic = list(store, &folder, 1).await?.remove(&partition.topic).unwrap_or_default();
    Ok(topic.partitions.remove(&partition.index).unwrap_or_default())
}

async fn list(store: &Store, folder: &str, depth: usize) -> Result<BTreeMap<Arc<str>, TopicFiles>> {
    let mut topics: BTreeMap<Arc<str>, TopicFiles> = BTreeMap::new();
    for entry in store.list(folder, depth).await? {
        let parts: Vec<_> = entry.key.split('/').skip(1).collect();
        let Some(name) = parts.first().and_then(|folder| layout::topic_of_folder(folder)) else { continue };
        let topic = topics.entry(name.into()).or_default();
        match parts[1..] {
            [layout::TOPIC_FILE] => topic.is_described = true,
            [partition, file] => {
                let index = partition.parse().ok().filter(|index: &i32| index.to_string() == partition);
                if let Some((index, file)) = index.zip(Stem::parse(file)) {
                    topic.partitions.entry(index).or_default().insert(file, entry.length);
                }
            }
            _ => {}
        }
    }
    Ok(topics)
}
