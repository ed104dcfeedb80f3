//! Records topics to a cassette.

mod heads;
mod roster;
mod running;
mod sharing;
mod survey;

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use self::roster::{Roster, source_of};
use self::sharing::Sharing;
use self::survey::{Known, Survey};
use crate::batch::{Loss, TopicPartition, now_ms};
use crate::cassette::{Origin, Runs, Store, Writer};
use crate::kafka::{Assignment, Cluster, Group, Topic};
use crate::pipeline::{Job, Position, Source, TopicFilter, Window, assignments};
use crate::{Error, Result};

/// What to record.
#[derive(Clone, Debug)]
pub struct RecordOptions {
    /// Which topics.
    pub topics: TopicFilter,
    /// Without `from`, it starts at the end, or at the beginning if there is an `until`.
    pub window: Window,
    /// Stops after this much wall time.
    pub duration: Option<Duration>,
    /// The header whose time will set the pace of playback.
    pub header_timestamp: Option<String>,
    /// How often what was recorded is made durable, and the settings and the groups' offsets are saved.
    pub seal_interval: Duration,
    /// A consumer group whose offsets say where to start, and are moved on to what is durable.
    pub group_id: Option<String>,
    /// A consumer group through which several recorders divide the partitions.
    pub share: Option<String>,
    /// Never continues a cassette: if the place is taken, a number is added to its name.
    pub fresh: bool,
}

impl RecordOptions {
    /// The defaults, for these topics.
    pub fn new(topics: TopicFilter) -> Self {
        Self {
            topics,
            window: Window::default(),
            duration: None,
            header_timestamp: None,
            seal_interval: Duration::from_secs(60),
            group_id: None,
            share: None,
            fresh: false,
        }
    }

    /// Whether what is new to the cassette appeared after an earlier run, and so must be taken from its beginning.
    fn continues(&self, runs: &Runs) -> bool {
        let mut tapes = runs.partitions.keys();
        tapes.any(|tape| self.window.from.is_none() || self.topics.accepts(source_of(&tape.topic)))
    }
}

/// A recording whose starting offsets are durable: whatever is produced from now on will be on it.
pub struct Recording {
    cluster: Cluster,
    store: Store,
    options: RecordOptions,
    source: Source,
    writer: Writer,
    roster: Roster,
    /// The partitions that this recorder is working on, or has finished.
    held: BTreeSet<TopicPartition>,
    /// Where the window ends, once that is known.
    stops: HashMap<TopicPartition, i64>,
    group: Option<Group>,
    sharing: Option<Sharing>,
    started_ms: i64,
    expected_records: u64,
    /// Found outside the chunks, and not yet reported.
    losses: Vec<(TopicPartition, Loss)>,
}

impl Recording {
    /// Starts a cassette, or continues one from its seals.
    pub async fn start(cluster: &Cluster, store: &Store, options: RecordOptions) -> Result<Self> {
        let started_ms = now_ms();
        let topics = survey::choose(cluster, &options.topics).await?;
        let default_from = if options.window.until.is_some() { Position::Beginning } else { Position::End };
        let window = Window { from: options.window.from.or(Some(default_from)), ..options.window.clone() };
        let mut plan = assignments(cluster, topics.iter().flat_map(Topic::partitions).collect(), &window, true).await?;
        let wished = std::mem::take(&mut plan.each);
        let Survey { topics, mut starts, .. } = Survey::of(cluster, topics, &Known::new()).await?;
        let mut group = options.group_id.as_deref().map(|id| Group::new(cluster, id));
        let committed = match &mut group {
            Some(group) => idle_offsets(group).await?,
            None => Vec::new(),
        };

        let cluster_id = Some(cluster.id().unwrap_or_default());
        let origin = Origin { cluster_id, header_timestamp: options.header_timestamp.clone() };
        let store = &if options.fresh { store.or_next_unused().await? } else { store.clone() };
        let writer = Writer::join(store, &origin).await?;
        let runs = Runs::load(store).await?;
        if !options.continues(&runs) {
            starts.extend(wished.iter().map(|assignment| (assignment.partition.clone(), assignment.from)));
        }
        starts.extend(committed);
        let mut roster = Roster::new(store, &window);
        roster.admit(topics, &starts, &writer).await?;

        let join = |group| Sharing::join(cluster, group, roster.entries.keys().cloned().collect());
        let mut recording = Self {
            cluster: cluster.clone(),
            store: store.clone(),
            source: Source::of_topics(cluster, plan, window.max_records, &Job::default())?,
            sharing: options.share.as_deref().map(join).transpose()?,
            options,
            writer,
            roster,
            held: BTreeSet::new(),
            stops: stops_of(&wished),
            group,
            started_ms,
            expected_records: 0,
            losses: Vec::new(),
        };
        recording.end_orphans(&runs).await?;
        recording.reconcile().await?;
        Ok(recording)
    }

    /// Where the cassette is.
    pub fn store(&self) -> &Store {
        &self.store
    }

    /// How many partitions are being recorded, by this recorder and any that it shares with.
    pub fn partition_count(&self) -> usize {
        self.roster.partitions().len()
    }
}

fn stops_of(assignments: &[Assignment]) -> HashMap<TopicPartition, i64> {
    assignments.iter().filter_map(|assignment| Some((assignment.partition.clone(), assignment.until?))).collect()
}

async fn idle_offsets(group: &mut Group) -> Result<Vec<(TopicPartition, i64)>> {
    if group.has_members().await? {
        return Err(Error::failed("the group of --group-id has live members, and recording would move their offsets")
            .hint("stop them, or name another group"));
    }
    Ok(group.offsets().await?.into_iter().map(|(partition, committed)| (partition, committed.offset)).collect())
}
