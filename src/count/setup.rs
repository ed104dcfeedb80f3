//! The checks before a run, and the one transaction that gives a new application its first positions.
//!
//! Once that has committed, every partition has a position that matches its counts, so a missing one is damage.

use std::time::Duration;

use super::CountOptions;
use super::checkpoint::Checkpoint;
use super::counter::log;
use super::engine::{QUEUE_BYTES, TopicBuffer, TransactionWriter};
use super::scan::holds_records;
use super::streams::StreamsTopics;
use super::table::CountTable;
use super::topology::{InspectedTopics, Topology};
use crate::batch::{TopicPartition, now_ms};
use crate::budget::Budget;
use crate::kafka::{Cluster, Committed, OffsetSpec, Positions, in_doubt, is_in_doubt};
use crate::{At, Error, Result};

/// Makes sure that tasks can start.
pub(super) async fn prepare(cluster: &Cluster, options: &CountOptions) -> Result<Topology> {
    if !cluster.settings().acks_from_all {
        return Err(Error::usage("counting exactly once needs acks=all").hint("remove the acks setting"));
    }
    loop {
        match attempt(cluster, options).await {
            // Another instance is at the same work.
            Err(error) if is_in_doubt(&error) => tokio::time::sleep(Duration::from_millis(fastrand::u64(..500))).await,
            outcome => return outcome,
        }
    }
}

async fn attempt(cluster: &Cluster, options: &CountOptions) -> Result<Topology> {
    let application = &options.application;
    let positions = cluster.latest_positions(&application.id).await?;
    let topics = InspectedTopics::inspect(cluster, options).await?;
    let inputs: Vec<_> = topics.input.partitions().collect();
    if positions.values().any(|position| !matches!(Checkpoint::read(position), Ok(None))) {
        if let Some(name) = topics.missing_internal() {
            return Err(application.refusal(format_args!("{application} has committed offsets, but {name} is gone")));
        }
        let topology = topics.create(cluster, options).await?;
        check_positions(&topology, &inputs, &positions)?;
        return Ok(topology);
    }

    let streams = StreamsTopics::find(cluster, application).await?;
    let counts = if options.take_over {
        streams.take_over(cluster, options, &positions).await?
    } else {
        streams.require_none(application, &positions)?;
        CountTable::default()
    };
    let topology = topics.create(cluster, options).await?;
    let id = format!("{application}-setup");
    let (writer, mut runner) =
        TransactionWriter::open(cluster, &id, &application.id, Budget::new(QUEUE_BYTES), true).await?;
    // With the id in hand, no other instance can finish a set-up unless it makes ours fail.
    if cluster.latest_positions(&application.id).await? != positions {
        return Err(in_doubt("another instance has started"));
    }
    if let Err(refusal) = require_no_counts(cluster, &topology).await {
        runner.transactions.confirm().await?;
        return Err(refusal);
    }
    let mut starts = cluster.offsets(&inputs, OffsetSpec::Beginning).await?;
    starts.iter_mut().for_each(|(input, start)| *start = positions.get(input).map_or(*start, |old| old.offset));
    starts.extend(cluster.offsets(&topology.repartition.all_partitions(), OffsetSpec::Beginning).await?);
    tokio::try_join!(begin(&topology, starts, &counts, writer), runner.run(drop))?;
    Ok(topology)
}

/// Tasks check their own again, and with their totals. This refuses before any of them has written.
fn check_positions(topology: &Topology, inputs: &[TopicPartition], positions: &Positions) -> Result<()> {
    let first_inputs = inputs.iter().take(topology.checkpoint.partitions as usize);
    for partition in first_inputs.chain(&topology.repartition.all_partitions()) {
        let position = positions.get(partition);
        let found = Checkpoint::expect(&topology.application, position).at(partition)?;
        topology.checkpoint.with_total(found.total).check(&topology.application, position)?;
    }
    Ok(())
}

async fn require_no_counts(cluster: &Cluster, topology: &Topology) -> Result<()> {
    let application = &topology.application;
    for topic in [&topology.changelog, &topology.repartition] {
        if holds_records(cluster, &topic.all_partitions(), &Positions::new(), OffsetSpec::End).await? {
            return Err(application.refusal(format_args!(
                "{} holds records, but the group {application} has no offsets to go with them (an idle group's expire)",
                topic.name
            )));
        }
    }
    Ok(())
}

/// Commits the counts to start from, and the positions.
async fn begin(
    topology: &Topology,
    starts: impl IntoIterator<Item = (TopicPartition, i64)>,
    counts: &CountTable,
    mut writer: TransactionWriter,
) -> Result<()> {
    let (mut changelog, mut totals) =
        (TopicBuffer::new(&topology.changelog), vec![0_i64; topology.changelog.partitions as usize]);
    for (word, state) in counts.iter() {
        let partition = topology.changelog.partition_of(word);
        totals[partition as usize] = totals[partition as usize].wrapping_add(state.count);
        log(&mut changelog, partition, word, state, now_ms());
        if changelog.is_full() {
            writer.send([&mut changelog]).await?;
        }
    }
    writer.send([&mut changelog]).await?;
    let positions = starts.into_iter().map(|(partition, offset)| {
        let total = if partition.topic == topology.repartition.name { totals[partition.index as usize] } else { 0 };
        Ok((partition, Committed { offset, metadata: topology.checkpoint.with_total(total).write()? }))
    });
    writer.commit(positions.collect::<Result<_>>()?).await;
    Ok(())
}
