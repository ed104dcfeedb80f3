//! Puts consumer groups at the very records that they were about to read.

use std::collections::BTreeMap;

use futures::{StreamExt, TryStreamExt, stream};

use super::TopicPlan;
use crate::batch::TopicPartition;
use crate::cassette::{Cassette, GroupPosition};
use crate::kafka::{Cluster, Committed, Group};
use crate::{Error, Result};

const OFFSETS_AT_ONCE: usize = 16;

/// One group's positions in the targets.
pub type Offsets = BTreeMap<TopicPartition, GroupPosition>;

/// Which consumer groups to bring back.
#[derive(Clone, Debug)]
pub enum Groups {
    /// These, each of which must be on the cassette.
    Named(Vec<String>),
    /// Every one that has an offset in a restored topic.
    All,
}

impl Default for Groups {
    fn default() -> Self {
        Self::Named(Vec::new())
    }
}

/// Translates the chosen groups' offsets, and refuses a group that is in use.
pub(super) async fn plan(
    cluster: &Cluster,
    cassette: &Cassette,
    topics: &[TopicPlan],
    chosen: &Groups,
) -> Result<BTreeMap<String, Offsets>> {
    let mut tracks = BTreeMap::new();
    for (topic, plan) in cassette.topics.iter().zip(topics) {
        tracks.extend(
            topic
                .partitions
                .iter()
                .map(|track| (track.partition(), (track, plan.target.partition(track.partition().index)))),
        );
    }
    let mut planned = BTreeMap::new();
    for (id, positions) in choose(cassette, chosen).await? {
        let restored =
            positions.into_iter().filter_map(|(partition, position)| Some((tracks.get(&partition)?, position)));
        let translations = stream::iter(restored).map(|((track, target), position)| async move {
            let offset = track.narrowed(0..position.offset).await?.stats().records.cast_signed();
            Ok::<_, Error>((target.clone(), GroupPosition { offset, ..position }))
        });
        let offsets: Offsets = translations.buffered(OFFSETS_AT_ONCE).try_collect().await?;
        if offsets.is_empty() {
            continue;
        }
        if Group::new(cluster, &id).has_members().await? {
            return Err(Error::failed(format_args!("the group {id} has live members")).hint("stop its consumers first"));
        }
        planned.insert(id, offsets);
    }
    Ok(planned)
}

async fn choose(cassette: &Cassette, chosen: &Groups) -> Result<BTreeMap<String, Offsets>> {
    match chosen {
        Groups::All => cassette.groups().await,
        Groups::Named(ids) if ids.is_empty() => Ok(BTreeMap::new()),
        Groups::Named(ids) => {
            let mut recorded = cassette.groups().await?;
            recorded.retain(|id, positions| ids.contains(id) && !positions.is_empty());
            match ids.iter().find(|id| !recorded.contains_key(*id)) {
                Some(id) => {
                    Err(Error::failed(format_args!("the cassette has no offsets of the group {id} in these topics"))
                        .hint("--all-groups --dry-run lists those that it has"))
                }
                None => Ok(recorded),
            }
        }
    }
}

/// Commits each group's offsets, and reads them back.
pub(super) async fn commit(cluster: &Cluster, groups: &BTreeMap<String, Offsets>) -> Result<()> {
    for (id, offsets) in groups {
        let wanted = offsets.iter().map(|(partition, GroupPosition { offset, metadata })| {
            (partition.clone(), Committed { offset: *offset, metadata: metadata.clone() })
        });
        let (wanted, mut group) = (wanted.collect(), Group::new(cluster, id));
        group.commit(&wanted).await?;
        let stored = group.offsets().await?;
        if let Some((partition, committed)) =
            wanted.iter().find(|(partition, committed)| stored.get(partition) != Some(committed))
        {
            return Err(Error::failed(format_args!(
                "the group {id} is not at offset {} of {partition} after the commit",
                committed.offset
            ))
            .hint("stop whatever else commits for it"));
        }
    }
    Ok(())
}
