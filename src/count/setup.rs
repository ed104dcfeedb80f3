//! The checks before a run, and the transaction that gives each partition a position that matches its counts.

use std::slice;
use std::time::Duration;

use super::CountOptions;
use super::changelog::{push_position, push_word};
use super::checkpoint::Checkpoint;
use super::engine::{QUEUE_BYTES, TopicBuffer, TransactionWriter};
use super::recovery::StartingState;
use super::scan::{Scan, holds_records};
use super::streams::StreamsTopics;
use super::table::CountTable;
use super::topology::{InspectedTopics, Topology};
use crate::batch::{Record, now_ms};
use crate::budget::Budget;
use crate::kafka::{Cluster, Committed, OffsetSpec, Positions, in_doubt, is_in_doubt};
use crate::{Error, Result};

/// Makes sure that tasks can start.
pub(super) async fn prepare(cluster: &Cluster, options: &CountOptions) -> Result<Topology> {
    if !cluster.settings().acks_from_all {
        return Err(Error::usage("counting exactly once needs acks=all").hint("remove the acks setting"));
    }
    loop {
        match attempt(cluster, options).await {
            // Another instance is doing the same.
            Err(error) if is_in_doubt(&error) => tokio::time::sleep(Duration::from_millis(fastrand::u64(..500))).await,
            outcome => return outcome,
        }
    }
}

async fn attempt(cluster: &Cluster, options: &CountOptions) -> Result<Topology> {
    let application = &options.application;
    let positions = cluster.latest_positions(&application.id).await?;
    let topics = InspectedTopics::inspect(cluster, options).await?;
    let has_checkpoints = positions.values().any(|position| !matches!(Checkpoint::read(position), Ok(None)));
    let is_new = match topics.missing_internal() {
        Some(name) if has_checkpoints => {
            return Err(application.refusal(format_args!("{application} has committed offsets, but {name} is gone")));
        }
        Some(_) => true,
        None if has_checkpoints => false,
        None => {
            !holds_records(cluster, &topics.changelog_partitions(), &Positions::new(), OffsetSpec::StableEnd).await?
        }
    };
    let first_counts = if is_new { Some(first_counts(cluster, options, &positions).await?) } else { None };
    let topology = topics.create(cluster, options).await?;
    let state = match first_counts {
        Some(counts) => first_state(cluster, &topology, counts, &positions).await,
        None => match recover(cluster, &topology, &positions).await.transpose() {
            Some(state) => state,
            None => return Ok(topology),
        },
    };

    let id = format!("{application}-setup");
    let (writer, mut runner) =
        TransactionWriter::open(cluster, &id, &application.id, Budget::new(QUEUE_BYTES), true).await?;
    // While we hold the id, no other instance can finish a set-up without making ours fail.
    if cluster.latest_positions(&application.id).await? != positions {
        return Err(in_doubt("another instance has started"));
    }
    let state = state?;
    if is_new && let Err(refusal) = require_no_counts(cluster, &topology).await {
        runner.transactions.confirm().await?;
        return Err(refusal);
    }
    tokio::try_join!(commit(cluster, &topology, &state, writer), runner.run(drop))?;
    state.note.inspect(|note| tracing::warn!("{note}"));
    Ok(topology)
}

async fn first_counts(cluster: &Cluster, options: &CountOptions, positions: &Positions) -> Result<CountTable> {
    let streams = StreamsTopics::find(cluster, &options.application).await?;
    if options.take_over {
        return streams.take_over(cluster, options, positions).await;
    }
    streams.require_none(&options.application, positions).map(|()| CountTable::default())
}

/// The `positions` are those of Kafka Streams, if any.
async fn first_state(
    cluster: &Cluster,
    topology: &Topology,
    counts: CountTable,
    positions: &Positions,
) -> Result<StartingState> {
    let mut totals = vec![0_i64; topology.changelog.partitions as usize];
    for (word, state) in counts.iter() {
        let total = &mut totals[topology.changelog.partition_of(word) as usize];
        *total = total.wrapping_add(state.count);
    }
    let mut state = StartingState { counts, ..StartingState::default() };
    for (partition, beginning) in cluster.offsets(&topology.read_partitions(), OffsetSpec::Beginning).await? {
        let total = if partition.topic == topology.input.name { 0 } else { totals[partition.index as usize] };
        let offset = positions.get(&partition).map_or(beginning, |position| position.offset);
        state.positions.insert(partition, (offset, Checkpoint { total, ..topology.checkpoint }));
    }
    Ok(state)
}

/// Nothing if the tasks can start as things are. They check their own totals; this refuses before any has written.
async fn recover(cluster: &Cluster, topology: &Topology, positions: &Positions) -> Result<Option<StartingState>> {
    let (mut is_restored, mut is_complete) = (false, true);
    for partition in topology.read_partitions() {
        match positions.get(&partition) {
            None => is_complete = false,
            position => {
                is_restored |= topology.checkpoint_of(&partition, position)?.topics != topology.checkpoint.topics
            }
        }
    }
    if is_restored {
        topology.application.require_stopped(cluster).await?;
        return StartingState::after_restore(cluster, topology, positions).await.map(Some);
    }
    // A running group's offsets do not expire, so a partition that has none was only just added.
    if is_complete || topology.application.is_running(cluster).await? {
        return Ok(None);
    }
    StartingState::after_expiry(cluster, topology, positions).await.map(Some)
}

async fn require_no_counts(cluster: &Cluster, topology: &Topology) -> Result<()> {
    let application = &topology.application;
    for topic in [&topology.changelog, &topology.repartition] {
        if holds_records(cluster, &topic.all_partitions(), &Positions::new(), OffsetSpec::End).await? {
            let problem =
                format!("{} holds records, but the group {application} has no offsets to go with them", topic.name);
            return Err(application.refusal(problem));
        }
    }
    Ok(())
}

async fn commit(
    cluster: &Cluster,
    topology: &Topology,
    state: &StartingState,
    mut writer: TransactionWriter,
) -> Result<()> {
    let moved = drop_repeats(cluster, topology, state, &mut writer).await?;
    let mut changelog = TopicBuffer::new(&topology.changelog);
    for (word, count) in state.counts.iter() {
        push_word(&mut changelog, topology.changelog.partition_of(word), word, count, now_ms());
        if changelog.is_full() {
            writer.send([&mut changelog]).await?;
        }
    }
    let mut positions = Positions::new();
    for (partition, (offset, checkpoint)) in &state.positions {
        let offset = moved.get(partition).map_or(*offset, |moved| moved.offset);
        let checkpoint = Checkpoint { topics: topology.checkpoint.topics, ..*checkpoint };
        positions.insert(partition.clone(), push_position(&mut changelog, partition, offset, checkpoint)?);
    }
    writer.send([&mut changelog]).await?;
    writer.commit(positions).await;
    Ok(())
}

/// Copies the other uncounted lists to the ends of their partitions, and gives the offsets at which the copies begin.
async fn drop_repeats(
    cluster: &Cluster,
    topology: &Topology,
    state: &StartingState,
    writer: &mut TransactionWriter,
) -> Result<Positions> {
    let (mut moved, mut copies) = (Positions::new(), TopicBuffer::new(&topology.repartition));
    for partition in &state.with_repeats {
        let Some((offset, checkpoint)) = state.positions.get(partition) else { continue };
        // Each step keeps the old checkpoint, so a recovery that is cut short is taken up again.
        let metadata = checkpoint.write()?;
        let at = |offset| Positions::from([(partition.clone(), Committed { offset, metadata: metadata.clone() })]);
        let mut scan = Scan::open(cluster, slice::from_ref(partition), &at(*offset), OffsetSpec::End).await?;
        let copy = |copies: &mut TopicBuffer, list: &Record<'_>| {
            if !state.is_repeat(topology, list) {
                copies.push(partition.index, &Record { timestamp_ms: now_ms(), ..*list });
            }
            Ok(())
        };
        while let Some(chunk) = scan.next(|list| copy(&mut copies, list)).await? {
            writer.send([&mut copies]).await?;
            writer.commit(at(chunk.next_offset)).await;
            moved.extend(at(chunk.next_offset));
        }
    }
    Ok(moved)
}
