//! Consumer groups' positions. They are kept by topic, so a group's id is never part of a path.

use std::collections::BTreeMap;

use futures::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};

use super::layout::{self, Stem};
use super::{Cassette, Store, documents};
use crate::batch::{TopicPartition, now_ms};
use crate::{Error, Result};

const READS_AT_ONCE: usize = 16;
/// A recorder may replace a capture between our listing and our reading.
const LISTINGS: usize = 5;
/// Groups drop out of sight while their brokers fail, which is when they are needed. Kafka keeps an idle one as long.
const MISSING_GROUP_KEPT_MS: i64 = 7 * 86_400_000;

/// Where a consumer group stood in one partition.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct GroupPosition {
    /// The next offset that it would have read, at the source.
    pub offset: i64,
    /// What it committed beside the offset.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub metadata: String,
}

/// The positions in one topic, by group id and partition.
pub(crate) type Positions = BTreeMap<String, BTreeMap<i32, GroupPosition>>;

/// Every group's positions in one topic, at one time.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Capture {
    topic: String,
    groups: Positions,
    /// The groups that were taken over from an earlier capture, and since when.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    missing_since_ms: BTreeMap<String, i64>,
}

impl Cassette {
    /// By group id, the latest captured positions in the opened topics.
    pub async fn groups(&self) -> Result<BTreeMap<String, BTreeMap<TopicPartition, GroupPosition>>> {
        let names: Vec<_> = self.topics.iter().map(|topic| topic.description.name.clone()).collect();
        let loads = stream::iter(names).map(|name| async move { latest(&self.store, &name).await });
        let (mut loads, mut groups) = (loads.buffered(READS_AT_ONCE), BTreeMap::<_, BTreeMap<_, _>>::new());
        while let Some((_, capture)) = loads.try_next().await? {
            for (id, positions) in capture.groups {
                let placed = positions.into_iter().map(|(index, at)| (TopicPartition::new(&*capture.topic, index), at));
                groups.entry(id).or_default().extend(placed);
            }
        }
        Ok(groups)
    }
}

impl Capture {
    fn updated(mut self, seen: Positions, time_ms: i64) -> Self {
        for id in self.groups.keys() {
            self.missing_since_ms.entry(id.clone()).or_insert(time_ms);
        }
        for (id, positions) in seen {
            self.missing_since_ms.remove(&id);
            self.groups.entry(id).or_default().extend(positions);
        }
        let has_expired = |_: &String, since_ms: &mut i64| time_ms.saturating_sub(*since_ms) > MISSING_GROUP_KEPT_MS;
        for (id, _) in self.missing_since_ms.extract_if(.., has_expired) {
            self.groups.remove(&id);
        }
        self
    }
}

/// Replaces a topic's capture with what was `seen` at the stem's time, unless another writer has looked since.
pub(super) async fn save(store: &Store, topic: &str, seen: Positions, mut stem: Stem) -> Result<()> {
    let (earlier, before) = latest(store, topic).await?;
    let (capture, last_ms) = (before.clone().updated(seen, stem.offset), earlier.last().map_or(0, |last| last.offset));
    if capture == before || (stem.offset + 1..=now_ms()).contains(&last_ms) {
        return Ok(());
    }
    // A clock that once ran ahead must not hide every later capture.
    stem.offset = stem.offset.max(last_ms.saturating_add(1));
    documents::save(store, &stem.capture_key(topic), &capture).await?;
    for old in earlier {
        if let Err(error) = store.remove(&old.capture_key(topic)).await {
            // A backup's keys are often not allowed to delete, and an old capture does no harm.
            tracing::debug!("{error}");
            break;
        }
    }
    Ok(())
}

/// A topic's captures in order, and the content of the last.
async fn latest(store: &Store, topic: &str) -> Result<(Vec<Stem>, Capture)> {
    for _ in 0..LISTINGS {
        let entries = store.list(&layout::captures_folder(topic), 1).await?;
        let mut stems: Vec<_> = entries.iter().filter_map(|entry| Stem::of_capture(&entry.key)).collect();
        stems.sort();
        let Some(key) = stems.last().map(|last| last.capture_key(topic)) else {
            return Ok((stems, Capture { topic: topic.to_owned(), ..Capture::default() }));
        };
        match documents::find::<Capture>(store, &key).await? {
            Some(capture) if capture.topic == topic => return Ok((stems, capture)),
            Some(_) => return Err(Error::failed("the file belongs elsewhere").at(store.show(&key))),
            None => {}
        }
    }
    Err(Error::failed("its files keep disappearing").at(store.show(&layout::captures_folder(topic))))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seen(id: &str, offset: i64) -> Positions {
        [(id.to_owned(), [(0, GroupPosition { offset, ..GroupPosition::default() })].into())].into()
    }

    #[test]
    fn a_group_that_drops_out_of_sight_is_kept_for_a_week() {
        let capture = Capture::default().updated(seen("gone", 5), 0).updated(seen("live", 1), 10);
        let capture = capture.updated(seen("live", 2), 10 + MISSING_GROUP_KEPT_MS);
        assert_eq!(capture.groups["gone"][&0].offset, 5);
        assert_eq!(capture.updated(seen("live", 3), 11 + MISSING_GROUP_KEPT_MS).groups, seen("live", 3));
    }

    #[tokio::test]
    async fn a_stale_writer_does_not_take_a_group_back() {
        let folder = tempfile::TempDir::new().unwrap();
        let store = Store::at(folder.path()).unwrap();
        for (time_ms, offset) in [(10, 1), (30, 3), (20, 2)] {
            save(&store, "t", seen("../g", offset), Stem { offset: time_ms, writer: "w".into() }).await.unwrap();
        }
        let (stems, capture) = latest(&store, "t").await.unwrap();
        assert_eq!((stems.len(), capture.groups), (1, seen("../g", 3)));
    }
}
