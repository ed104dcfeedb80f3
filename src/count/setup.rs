//! The checks before a run, and the one transaction that gives a new application its first positions.
//!
//! Once that has committed, every partition has a position that matches its counts, so a missing one is damage.

use std::time::Duration;

use super::CountOptions;
use super::bookmark::Bookmark;
use super::counter::log;
use super::engine::{Budget, Outbox, Writer};
use super::plan::{Plan, Topics};
use super::scan::holds_records;
use super::streams::Legacy;
use super::table::Table;
use crate::batch::{TopicPartition, now_ms};
use crate::kafka::{Cluster, Committed, OffsetSpec, Positions, in_doubt, is_in_doubt};
use crate::{At, Error, Result};

/// Makes sure that tasks can start.
pub(super) async fn prepare(cluster: &Cluster, options: &CountOptions) -> Result<Plan> {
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

async fn attempt(cluster: &Cluster, options: &CountOptions) -> Result<Plan> {
    let application = &options.application;
    let positions = cluster.latest_positions(&application.id).await?;
    let topics = Topics::inspect(cluster, options).await?;
    let inputs: Vec<_> = topics.input.partitions().collect();
    if positions.values().any(|position| !matches!(Bookmark::read(position), Ok(None))) {
        if let Some(name) = topics.missing_internal() {
            return Err(application.refusal(format_args!("{application} has committed offsets, but {name} is gone")));
        }
        let plan = topics.into_plan(cluster, options).await?;
        check_positions(&plan, &inputs, &positions)?;
        return Ok(plan);
    }

    let legacy = Legacy::find(cluster, application).await?;
    let counts = if options.take_over {
        legacy.take_over(cluster, options, &positions).await?
    } else {
        legacy.require_none(application, &positions)?;
        Table::default()
    };
    let plan = topics.into_plan(cluster, options).await?;
    let id = format!("{application}-setup");
    let (writer, mut courier) = Writer::open(cluster, &id, &application.id, Budget::default(), true).await?;
    // With the id in hand, no other instance can finish a set-up unless it makes ours fail.
    if cluster.latest_positions(&application.id).await? != positions {
        return Err(in_doubt("another instance has started"));
    }
    if let Err(refusal) = require_no_counts(cluster, &plan).await {
        courier.transactions.confirm().await?;
        return Err(refusal);
    }
    let mut starts = cluster.offsets(&inputs, OffsetSpec::Beginning).await?;
    starts.iter_mut().for_each(|(input, start)| *start = positions.get(input).map_or(*start, |old| old.offset));
    starts.extend(cluster.offsets(&plan.repartition.all_partitions(), OffsetSpec::Beginning).await?);
    tokio::try_join!(begin(&plan, starts, &counts, writer), courier.deliver(drop))?;
    Ok(plan)
}

/// Tasks check their own again, and with their totals. This refuses before any of them has written.
fn check_positions(plan: &Plan, inputs: &[TopicPartition], positions: &Positions) -> Result<()> {
    let first_inputs = inputs.iter().take(plan.bookmark.partitions as usize);
    for partition in first_inputs.chain(&plan.repartition.all_partitions()) {
        let position = positions.get(partition);
        let found = Bookmark::expect(&plan.application, position).at(partition)?;
        plan.bookmark.with_total(found.total).check(&plan.application, position)?;
    }
    Ok(())
}

async fn require_no_counts(cluster: &Cluster, plan: &Plan) -> Result<()> {
    let application = &plan.application;
    for outlet in [&plan.changelog, &plan.repartition] {
        if holds_records(cluster, &outlet.all_partitions(), &Positions::new()).await? {
            return Err(application.refusal(format_args!(
                "{} holds records, but the group {application} has no offsets to go with them (an idle group's expire)",
                outlet.topic
            )));
        }
    }
    Ok(())
}

/// Commits the counts to start from, and the positions.
async fn begin(
    plan: &Plan,
    starts: impl IntoIterator<Item = (TopicPartition, i64)>,
    counts: &Table,
    mut writer: Writer,
) -> Result<()> {
    let (mut changelog, mut totals) = (Outbox::new(&plan.changelog), vec![0_i64; plan.changelog.partitions as usize]);
    for (word, entry) in counts.iter() {
        let partition = plan.changelog.partition_of(word);
        totals[partition as usize] = totals[partition as usize].wrapping_add(entry.count);
        log(&mut changelog, partition, word, entry, now_ms());
        if changelog.is_heavy() {
            changelog.ship(&mut writer).await?;
        }
    }
    changelog.ship(&mut writer).await?;
    let positions = starts.into_iter().map(|(partition, offset)| {
        let total = if partition.topic == plan.repartition.topic { totals[partition.index as usize] } else { 0 };
        Ok((partition, Committed { offset, metadata: plan.bookmark.with_total(total).write()? }))
    });
    writer.commit(positions.collect::<Result<_>>()?).await;
    Ok(())
}
