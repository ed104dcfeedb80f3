//! Every check of a restore, and all that it will do, before it writes anything.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::groups::{self, Offsets};
use super::{RestoreOptions, progress, settings};
use crate::batch::{Loss, TopicPartition, fit, now_ms};
use crate::cassette::{Cassette, RecordedTopic};
use crate::kafka::{Cluster, NewTopic};
use crate::pipeline::{Creation, Job, Source, Target, Timestamps, TopicMap};
use crate::{At, Error, Result, TopicConfig};

/// A restore that has passed its checks, and has changed nothing yet.
pub struct Restoration {
    pub(super) cluster: Cluster,
    /// What becomes of each of the cassette's topics, in its order.
    pub topics: Vec<TopicPlan>,
    /// Each group's new offsets.
    pub groups: BTreeMap<String, Offsets>,
    /// What the targets do not have yet.
    pub(super) remaining: Cassette,
    /// Where the targets' partitions end now, unless at 0.
    pub(super) ends: BTreeMap<TopicPartition, i64>,
    pub(super) losses: Vec<(TopicPartition, Loss)>,
}

/// What becomes of one topic.
#[derive(Clone, Debug)]
pub struct TopicPlan {
    /// Its name on the cassette.
    pub source: String,
    /// Where it goes, with the settings in force while it is filled.
    pub target: Target,
    /// How many records it will have.
    pub records: u64,
    /// The settings that it ends up with, if it is ours to set them.
    pub settings: BTreeMap<String, String>,
    /// The settings to put in force at the end. No value means the broker's default.
    pub deferred: BTreeMap<String, Option<String>>,
}

impl Restoration {
    /// Checks the cluster against a cassette, which may be cut to a window.
    pub async fn prepare(cluster: &Cluster, mut cassette: Cassette, options: &RestoreOptions) -> Result<Self> {
        if let Some(count) = options.max_records {
            keep_first(&mut cassette, count).await?;
        }
        let topics = plan_topics(cluster, &cassette, options).await?;
        let groups = groups::plan(cluster, &cassette, &topics, &options.groups).await?;
        let (remaining, ends) = progress::remaining(cluster, &cassette, &topics, options.resume).await?;
        for (topic, plan) in remaining.topics.iter().zip(&topics) {
            check_records(cluster, &remaining, topic, &plan.target).await?;
        }
        Ok(Self { cluster: cluster.clone(), topics, groups, remaining, ends, losses: cassette.losses() })
    }

    /// How many records an earlier run has restored already.
    pub fn records_in_place(&self) -> u64 {
        self.ends.values().map(|end| end.unsigned_abs()).sum()
    }
}

/// The targets' names, in the order of the cassette's topics.
pub(super) fn target_names(cassette: &Cassette, map: &TopicMap) -> Result<Vec<Arc<str>>> {
    map.check(|name| cassette.topic(name).is_some())?;
    let mut taken = BTreeMap::new();
    let names = cassette.topics.iter().map(|topic| {
        let old = &topic.description.name;
        let new: Arc<str> = map.rename(old).unwrap_or_else(|| old.clone()).into();
        match taken.insert(Arc::clone(&new), old) {
            Some(other) => Err(Error::usage(format_args!("both {other} and {old} would go to {new}"))
                .hint("give each a name of its own with --topic-map")),
            None => Ok(new),
        }
    });
    names.collect()
}

async fn keep_first(cassette: &mut Cassette, mut count: u64) -> Result<()> {
    for track in cassette.topics.iter_mut().flat_map(|topic| &mut topic.partitions) {
        *track = Arc::new(track.narrowed(0..track.offset_after_records(count).await?).await?);
        count -= track.stats().records;
    }
    Ok(())
}

async fn plan_topics(cluster: &Cluster, cassette: &Cassette, options: &RestoreOptions) -> Result<Vec<TopicPlan>> {
    let names = target_names(cassette, &options.map)?;
    let defaults = cluster_defaults(cluster, &names, options).await?;
    let creations = cassette.topics.iter().map(|topic| {
        let (mut config, left_out) = settings::carried_over(&topic.description.settings, &defaults);
        config.extend(options.topic_config.clone());
        let (partitions, replication_factor) = (Some(topic.description.partitions), options.replication_factor);
        (Creation { partitions, replication_factor, config }, left_out)
    });
    let creations: Vec<_> = creations.collect();
    let wanted = names.into_iter().zip(creations.iter().map(|(creation, _)| Some(creation.clone())));
    let targets = Target::inspect(cluster, wanted.collect()).await?;

    let mut plans = Vec::new();
    for ((topic, target), (creation, mut left_out)) in cassette.topics.iter().zip(targets).zip(creations) {
        let name = &target.name;
        target.note_on_checks().inspect(|note| tracing::warn!("{note}"));
        left_out.retain(|setting| !options.topic_config.contains_key(setting));
        if target.to_create.is_some() && !left_out.is_empty() {
            tracing::warn!("{name} does not get these settings of the old cluster: {}", left_out.join(", "));
        }
        let unheeded = |(setting, value): (&String, &String)| target.config.get(setting) != Some(value);
        if !is_ours(&target) && options.topic_config.iter().any(unheeded) {
            tracing::warn!("{name} exists, so it keeps its own settings");
        }
        if target.partitions > topic.description.partitions {
            tracing::warn!("{name} has more partitions than were recorded, so new records' keys will hash differently");
        }
        plans.push(plan_topic(topic, target, creation.config, &defaults)?);
    }
    Ok(plans)
}

/// The settings of a topic that has none of its own. A user who may not create topics does not need them.
async fn cluster_defaults(cluster: &Cluster, names: &[Arc<str>], options: &RestoreOptions) -> Result<TopicConfig> {
    let existing = cluster.find_topics(names).await?;
    let missing = names.iter().find(|name| !existing.iter().any(|topic| topic.name == **name));
    // Where all exist, a name much like one of theirs is the likeliest to be allowed.
    let Some(name) =
        missing.cloned().or(names.first().map(|name| format!("{name:.230}.{:08x}", fastrand::u32(..)).into()))
    else {
        return Ok(TopicConfig::default());
    };
    let probe = NewTopic {
        name,
        partitions: Some(1),
        replication_factor: options.replication_factor,
        config: BTreeMap::new(),
        exclusive: false,
    };
    match cluster.validate_settings(&[probe]).await?.remove(0) {
        Ok((_, config)) => Ok(config),
        Err(_) if missing.is_none() => Ok(TopicConfig::default()),
        Err(error) => Err(error),
    }
}

fn is_ours(target: &Target) -> bool {
    target.to_create.is_some() || settings::is_interim(&target.config)
}

fn plan_topic(
    topic: &RecordedTopic,
    mut target: Target,
    own: BTreeMap<String, String>,
    defaults: &TopicConfig,
) -> Result<TopicPlan> {
    let (source, stats) = (topic.description.name.clone(), topic.stats());
    if target.partitions < topic.description.partitions {
        let (name, has, needs) = (&target.name, target.partitions, topic.description.partitions);
        return Err(Error::failed(format_args!("{name} has too few partitions: {has}, and {source} had {needs}"))
            .hint("add partitions to it, delete it, or restore under another name with --topic-map"));
    }
    let mut plan = TopicPlan {
        source,
        target: target.clone(),
        records: stats.records,
        settings: BTreeMap::new(),
        deferred: BTreeMap::new(),
    };
    if !is_ours(&target) {
        return Ok(plan);
    }

    let unfinished = target.to_create.is_none();
    if unfinished {
        target.config = defaults.clone();
        target.config.values.extend(own.clone());
    }
    check_retention(topic, &target)?;
    if unfinished || settings::needs_interim(&target.config, &stats, now_ms()) {
        let interim: Vec<_> = settings::interim(&plan.target.config).collect();
        plan.deferred = interim.iter().map(|(name, _)| (name.clone(), own.get(name).cloned())).collect();
        plan.target.to_create.iter_mut().for_each(|new| new.config.extend(interim.clone()));
        plan.target.config.values.extend(interim);
    }
    Ok(TopicPlan { settings: own, ..plan })
}

fn check_retention(topic: &RecordedTopic, target: &Target) -> Result<()> {
    let largest_partition_bytes = topic.partitions.iter().map(|track| track.stats().bytes).max().unwrap_or(0);
    target.refuse(target.config.retention_refusals(&topic.stats(), largest_partition_bytes, now_ms()))
}

/// Checks that the target takes and keeps the records. They are read only if it might turn one away.
async fn check_records(cluster: &Cluster, cassette: &Cassette, topic: &RecordedTopic, target: &Target) -> Result<()> {
    target.check_timestamps(&topic.stats(), now_ms())?;
    check_retention(topic, target)?;
    let requirements = target.requirements(cluster.settings(), Timestamps::Original);
    if requirements.keys || topic.stats().largest_batch_bytes > requirements.max_batch_bytes as u64 {
        let mut source =
            Source::in_order(&Cassette { topics: vec![topic.clone()], ..cassette.clone() }, None, &Job::default());
        while let Some(chunk) = source.next().await? {
            chunk
                .batches
                .into_iter()
                .try_for_each(|batch| fit(batch, &requirements, &mut Vec::new()))
                .at(&chunk.partition)?;
        }
    }
    Ok(())
}
