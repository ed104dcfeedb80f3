//! Consumer groups' positions. They are kept by topic, so a group's id is never part of a path.

use std::collections::BTreeMap;

use futures::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};

use super::{Cassette, documents, layout};
use crate::batch::TopicPartition;
use crate::{At, Error, Result};

const READS_AT_ONCE: usize = 16;

/// Where a consumer group stood in one partition.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct GroupPosition {
    /// The next offset that it would have read, at the source.
    pub offset: i64,
    /// What it committed beside the offset.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub metadata: String,
}

/// Every group's positions in one topic, at one time.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Capture {
    topic: String,
    groups: BTreeMap<String, BTreeMap<i32, GroupPosition>>,
}

impl Cassette {
    /// By group id, the latest captured positions in the opened topics.
    pub async fn groups(&self) -> Result<BTreeMap<String, BTreeMap<TopicPartition, GroupPosition>>> {
        let mut latest = BTreeMap::<String, String>::new();
        for entry in self.store.list(layout::GROUPS, 2).await? {
            if let Some(topic) = layout::topic_of_capture(&entry.key).filter(|topic| self.topic(topic).is_some()) {
                let key = latest.entry(topic.to_owned()).or_default();
                *key = entry.key.max(key.clone());
            }
        }
        let loads = stream::iter(latest).map(|(topic, key)| async move {
            let capture: Capture = documents::load(&self.store, &key).await?;
            let misplaced = || Error::failed("the file belongs elsewhere");
            Some(capture).filter(|capture| capture.topic == topic).ok_or_else(misplaced).at(self.store.show(&key))
        });
        let (mut loads, mut groups) = (loads.buffered(READS_AT_ONCE), BTreeMap::<_, BTreeMap<_, _>>::new());
        while let Some(capture) = loads.try_next().await? {
            for (id, positions) in capture.groups {
                let placed = positions.into_iter().map(|(index, at)| (TopicPartition::new(&*capture.topic, index), at));
                groups.entry(id).or_default().extend(placed);
            }
        }
        Ok(groups)
    }
}
