//! Works out where to continue when the group's offsets have expired, or the topics come from a backup.
//!
//! A backup takes the group's offsets first, so its topics may hold later work, and parts of transactions. Recovery
//! undoes that work. Offsets change in a restore, so it goes by the totals and the numbers of lists in the checkpoints.

use std::collections::BTreeMap;
use std::slice;

use super::changelog::read_position;
use super::checkpoint::Checkpoint;
use super::scan::Scan;
use super::table::{CountTable, WordState};
use super::topology::Topology;
use super::word_list::ListNumber;
use crate::batch::{Record, TopicPartition};
use crate::kafka::{Cluster, OffsetSpec, Positions};
use crate::{At, Result};

/// What must be committed before the tasks can start.
#[derive(Default)]
pub(super) struct StartingState {
    /// The counts to write.
    pub counts: CountTable,
    /// The offsets to commit.
    pub positions: BTreeMap<TopicPartition, (i64, Checkpoint)>,
    /// The partitions of the repartition topic that hold lists which a splitter will send again.
    pub with_repeats: Vec<TopicPartition>,
    /// What to tell the user once it is committed.
    pub note: Option<&'static str>,
}

/// What a restored partition of the changelog holds.
struct RestoredCounts {
    total: i64,
    /// How many more lists it has counted than the group's checkpoint.
    lists_ahead: i64,
}

impl StartingState {
    /// Takes the positions that the group lacks from the changelog.
    pub async fn after_expiry(cluster: &Cluster, topology: &Topology, positions: &Positions) -> Result<Self> {
        let (mut saved, changelog) = (Positions::new(), topology.changelog.all_partitions());
        let scan = Scan::open(cluster, &changelog, &Positions::new(), OffsetSpec::End).await?;
        scan.for_each(|record| read_position(record).map(|position| saved.extend(position))).await?;
        let mut missing = topology.read_partitions();
        missing.retain(|partition| !positions.contains_key(partition));
        let mut state = Self::of(cluster, topology, &missing, &saved).await?;
        if state.positions.values().any(|(_, checkpoint)| checkpoint.topics != topology.checkpoint.topics) {
            return Err(topology.application.refusal(
                "the group has no offsets, and those in the changelog are of topics that have since been re-created, or restored without the group",
            ));
        }
        if missing.iter().any(|partition| saved.contains_key(partition)) {
            state.note = Some("the group's offsets have expired; continuing from their copies in the changelog");
        }
        Ok(state)
    }

    /// Goes back to the group's offsets. Where the backup lacks what that needs, words may be counted twice.
    pub async fn after_restore(cluster: &Cluster, topology: &Topology, positions: &Positions) -> Result<Self> {
        let mut state = Self::of(cluster, topology, &topology.read_partitions(), positions).await?;
        let missing_lists = state.find_repeats(cluster, topology, positions).await?;
        let (mut is_exact, mut lists_ahead, mut extra_lists) = (missing_lists == 0, 0, missing_lists);
        for partition in topology.repartition.all_partitions() {
            let Some((_, checkpoint)) = state.positions.get_mut(&partition) else { continue };
            // Lists that were purged during the backup live on only in the later counts, so those must stay.
            let undo = (missing_lists <= 0).then_some(&mut state.counts);
            let found = read_counts(cluster, topology, &partition, *checkpoint, undo).await?;
            checkpoint.check_total(&topology.application, found.total.min(checkpoint.total)).at(&partition)?;
            is_exact &= found.total == checkpoint.total;
            lists_ahead += found.lists_ahead;
            (checkpoint.total, checkpoint.lists) = (found.total, checkpoint.lists + std::mem::take(&mut extra_lists));
        }
        if missing_lists > lists_ahead {
            let name = &topology.repartition.name;
            return Err(topology
                .application
                .refusal(format_args!("words that were not yet counted are gone from {name}")));
        }
        if !is_exact {
            state.note = Some(
                "the restored topics are ahead of the group's offsets; no word is lost, but some may be counted twice",
            );
        } else if state.counts.iter().next().is_some() {
            state.note = Some(
                "the restored counts were ahead of the group's offsets and have been set back, so the output repeats some",
            );
        }
        Ok(state)
    }

    /// A partition that was added to the input, and has no position yet, starts at its beginning.
    async fn of(
        cluster: &Cluster,
        topology: &Topology,
        partitions: &[TopicPartition],
        known: &Positions,
    ) -> Result<Self> {
        let mut state = Self::default();
        for (partition, beginning) in cluster.offsets(partitions, OffsetSpec::Beginning).await? {
            let position = known.get(&partition);
            let checkpoint = topology.checkpoint_of(&partition, position)?;
            state.positions.insert(partition, (position.map_or(beginning, |known| known.offset), checkpoint));
        }
        Ok(state)
    }

    /// Whether a record of the repartition topic was sent after its splitter's checkpoint.
    pub fn is_repeat(&self, topology: &Topology, record: &Record<'_>) -> bool {
        ListNumber::of(record).is_some_and(|ListNumber { input, number }| {
            let position = self.positions.get(&TopicPartition::new(topology.input.name.clone(), input));
            position.is_none_or(|(_, checkpoint)| number >= checkpoint.lists)
        })
    }

    /// Gives the number of lists that were sent, but are neither counted nor in the repartition topic.
    async fn find_repeats(&mut self, cluster: &Cluster, topology: &Topology, positions: &Positions) -> Result<i64> {
        let mut missing = 0;
        for (partition, (_, checkpoint)) in &self.positions {
            missing += if partition.topic == topology.input.name { checkpoint.lists } else { -checkpoint.lists };
        }
        for partition in topology.repartition.all_partitions() {
            let (scan, mut has_repeats) =
                (Scan::open(cluster, slice::from_ref(&partition), positions, OffsetSpec::End).await?, false);
            let visit = |record: &Record<'_>| {
                let is_repeat = self.is_repeat(topology, record);
                has_repeats |= is_repeat;
                missing -= i64::from(!is_repeat && record.key.is_some());
                Ok(())
            };
            scan.for_each(visit).await?;
            self.with_repeats.extend(has_repeats.then_some(partition));
        }
        Ok(missing)
    }
}

/// With `undo`, it stops counting at the checkpoint, and notes there the count of each word that changed later.
async fn read_counts(
    cluster: &Cluster,
    topology: &Topology,
    input: &TopicPartition,
    checkpoint: Checkpoint,
    mut undo: Option<&mut CountTable>,
) -> Result<RestoredCounts> {
    let (mut counts, mut lists_ahead, mut is_past_checkpoint) = (CountTable::default(), 0, false);
    let changelog = [topology.changelog.partition(input.index)];
    let visit = |record: &Record<'_>| {
        match (read_position(record)?, &mut undo) {
            (Some((partition, position)), _) if partition == *input => {
                let saved = Checkpoint::read(&position)?;
                // If compaction has removed counts from before the checkpoint, their sum is too low.
                is_past_checkpoint |= saved == Some(checkpoint) && counts.total() == checkpoint.total;
                lists_ahead = saved.map_or(0, |saved| saved.lists - checkpoint.lists).max(0);
            }
            (None, Some(undo)) if is_past_checkpoint => {
                let word = record.key.unwrap_or_default();
                undo.set(word, Some(counts.get(word).unwrap_or(WordState { count: 0, timestamp_ms: 0 })));
            }
            _ => counts.apply(record, WordState::decode)?,
        }
        Ok(())
    };
    Scan::open(cluster, &changelog, &Positions::new(), OffsetSpec::End).await?.for_each(visit).await?;
    Ok(RestoredCounts { total: counts.total(), lists_ahead })
}
