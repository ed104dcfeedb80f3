//! The writers' runs: what each has promised, and whether it stopped cleanly.

use std::collections::{BTreeMap, BTreeSet};

use futures::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};

use super::{Store, documents, layout};
use crate::batch::TopicPartition;
use crate::{At, Error, Result};

const READS_AT_ONCE: usize = 16;

/// `runs/<writer>.json`: one writer's life.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Run {
    /// Whether it stopped cleanly, with every segment sealed.
    pub closed: bool,
    /// By topic and partition, an offset that the seals are sure to reach.
    pub ends: BTreeMap<String, BTreeMap<i32, i64>>,
    /// It had read all that its partitions held at this time.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub caught_up_ms: Option<i64>,
}

/// What the runs say, taken together.
#[derive(Debug, Default)]
pub(crate) struct Runs {
    pub(super) last_is_closed: bool,
    pub(super) closed_writers: BTreeSet<String>,
    /// Every partition that was ever recorded.
    pub partitions: BTreeMap<TopicPartition, Reach>,
}

/// How far a partition has been recorded.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Reach {
    pub end: i64,
    pub caught_up_ms: Option<i64>,
}

impl Runs {
    pub async fn load(store: &Store) -> Result<Self> {
        let entries = store.list(layout::RUNS, 1).await?;
        let writers: BTreeSet<_> =
            entries.iter().filter_map(|entry| layout::writer_of_run(&entry.key).map(str::to_owned)).collect();
        let loads = stream::iter(writers).map(|writer| async move {
            documents::load::<Run>(store, &layout::run_key(&writer)).await.map(|run| (writer, run))
        });
        let (mut loads, mut runs) = (loads.buffered(READS_AT_ONCE), Self::default());
        while let Some((writer, run)) = loads.try_next().await? {
            for (topic, ends) in run.ends {
                if crate::check_topic_name(&topic).is_err() {
                    return Err(Error::failed(format_args!("{topic:?} is not a topic's name"))
                        .hint("the cassette was altered: bring the file back from a copy"))
                    .at(store.show(&layout::run_key(&writer)));
                }
                for (index, end) in ends {
                    let reach = runs.partitions.entry(TopicPartition::new(topic.as_str(), index)).or_default();
                    *reach = Reach { end: reach.end.max(end), caught_up_ms: reach.caught_up_ms.max(run.caught_up_ms) };
                }
            }
            runs.last_is_closed = run.closed;
            runs.closed_writers.extend(run.closed.then_some(writer));
        }
        Ok(runs)
    }

    /// The recorded partitions of one topic.
    pub fn partitions_of(&self, topic: &str) -> impl Iterator<Item = &TopicPartition> {
        let range = TopicPartition::new(topic, 0)..TopicPartition::new(topic, i32::MAX);
        self.partitions.range(range).map(|(partition, _)| partition)
    }
}
