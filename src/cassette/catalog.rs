//! Opens a cassette: what it holds, from its documents and seals alone.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};

use super::documents::{self, Manifest};
use super::layout::{self, Kind};
use super::listing::{self, TopicFiles};
use super::runs::Runs;
use super::segment::Place;
use super::{Origin, RecordedPartition, Stats, Store, TopicDescription, Traffic, chain};
use crate::batch::TopicPartition;
use crate::topic::check_partition_count;
use crate::{At, Error, Result};

const READS_AT_ONCE: usize = 16;

/// A cassette whose chains of seals are known to be whole.
#[derive(Clone, Debug)]
pub struct Cassette {
    /// Where it is.
    pub store: Store,
    /// Where its records came from.
    pub origin: Origin,
    /// Whether its last writer stopped cleanly. If not, that writer crashed or is still at work.
    pub closed: bool,
    /// The topics that were asked for, by name.
    pub topics: Vec<RecordedTopic>,
    /// What was passed over or assumed in opening it.
    pub(crate) remarks: Vec<String>,
}

/// One topic of a cassette.
#[derive(Clone, Debug)]
pub struct RecordedTopic {
    /// The topic as it was.
    pub description: TopicDescription,
    /// Its recorded partitions, in order.
    pub partitions: Vec<Arc<RecordedPartition>>,
    /// All its records over time, whatever the window.
    pub traffic: Traffic,
    /// The size of its segment files.
    pub stored_bytes: u64,
}

impl Cassette {
    /// Opens the topics that `wanted` accepts.
    pub async fn open(store: &Store, wanted: impl Fn(&str) -> bool) -> Result<Self> {
        let Some(manifest) = Manifest::load(store).await? else {
            let problem = if store.is_vacant().await? { "there is nothing there" } else { "it has no cassette.json" };
            return Err(Error::failed(format_args!("{store} is not a cassette: {problem}"))
                .hint("give the path that `ktape record` printed"));
        };
        // Runs first: beside a live writer, all that they promise is then sure to be in the listing.
        let runs = Arc::new(Runs::load(store).await?);
        let mut files = listing::all_topics(store).await?;
        for partition in runs.partitions.keys() {
            files.entry(Arc::clone(&partition.topic)).or_default().is_described = true;
        }
        // A writer that died while it was beginning a topic has left only starts.
        files.retain(|name, topic| wanted(name) && (topic.is_described || topic.has_more_than_starts()));

        let describing = stream::iter(files.keys().cloned()).map(|name| describe(store, name, &runs));
        let descriptions: Vec<_> = describing.buffered(READS_AT_ONCE).try_collect().await?;
        let counts = descriptions.iter().map(|topic| (topic.partitions as usize).saturating_sub(topic.left_out.len()));
        check_partition_count(counts.sum()).at(store)?;
        let topics = load_tracks(store, descriptions, files, &runs).await?;
        let (origin, closed) = (manifest.origin, runs.last_is_closed);
        Ok(Self { store: store.clone(), origin, closed, topics, remarks: Vec::new() })
    }

    /// Every track of every topic.
    pub fn partitions(&self) -> impl Iterator<Item = &Arc<RecordedPartition>> {
        self.topics.iter().flat_map(|topic| &topic.partitions)
    }

    /// What it holds.
    pub fn stats(&self) -> Stats {
        self.topics.iter().map(RecordedTopic::stats).sum()
    }

    /// The topic of that name.
    pub fn topic(&self, name: &str) -> Option<&RecordedTopic> {
        let place = self.topics.binary_search_by(|topic| topic.description.name.as_str().cmp(name));
        self.topics.get(place.ok()?)
    }
}

impl RecordedTopic {
    /// What it holds.
    pub fn stats(&self) -> Stats {
        self.partitions.iter().map(|track| track.stats()).sum()
    }
}

impl Store {
    /// The partitions of a topic that have been begun.
    pub(crate) async fn begun(&self, topic: &str) -> Result<Vec<i32>> {
        let partitions = listing::topic(self, topic).await?.partitions.into_iter();
        let begun = partitions.filter(|(_, files)| files.keys().any(|(_, kind)| *kind == Kind::Start));
        Ok(begun.map(|(index, _)| index).collect())
    }

    /// The ends of some tracks of one topic, as they are now. However long a tape is, only its last seal is read.
    pub(crate) async fn tails(&self, partitions: Vec<TopicPartition>) -> Result<Vec<Arc<RecordedPartition>>> {
        let Some(first) = partitions.first() else { return Ok(Vec::new()) };
        let mut files = listing::topic(self, &first.topic).await?.partitions;
        let tails = stream::iter(partitions).map(|partition| {
            let own = files.remove(&partition.index).unwrap_or_default();
            chain::tail(Place { store: self.clone(), partition }, own)
        });
        tails.buffered(READS_AT_ONCE).map_ok(Arc::new).try_collect().await
    }
}

async fn describe(store: &Store, name: Arc<str>, runs: &Runs) -> Result<TopicDescription> {
    let found = TopicDescription::load(store, &name).await?;
    let mut topic = found.ok_or_else(|| documents::missing(store, &layout::topic_key(&name)))?;
    // A stale recorder may have put back an older description, which must hide no partition.
    for TopicPartition { index, .. } in runs.partitions_of(&name) {
        if *index >= topic.partitions {
            check_partition_count(*index as usize).at(store)?;
            topic.left_out.extend(topic.partitions..*index);
            topic.partitions = index + 1;
        } else if let Ok(place) = topic.left_out.binary_search(index) {
            topic.left_out.remove(place);
        }
    }
    Ok(topic)
}

async fn load_tracks(
    store: &Store,
    descriptions: Vec<TopicDescription>,
    files: BTreeMap<Arc<str>, TopicFiles>,
    runs: &Arc<Runs>,
) -> Result<Vec<RecordedTopic>> {
    let (mut topics, mut work) = (Vec::new(), Vec::new());
    for (description, mut files) in descriptions.into_iter().zip(files.into_values()) {
        let stored_bytes = files.stored_bytes();
        for index in (0..description.partitions).filter(|index| description.has_partition(*index)) {
            let partition = TopicPartition::new(description.name.as_str(), index);
            work.push((topics.len(), partition, files.partitions.remove(&index).unwrap_or_default()));
        }
        topics.push(RecordedTopic { description, partitions: Vec::new(), traffic: Traffic::default(), stored_bytes });
    }
    let joins = stream::iter(work).map(|(topic, partition, files)| {
        let (place, runs) = (Place { store: store.clone(), partition }, Arc::clone(runs));
        tokio::spawn(async move { (topic, chain::whole(place, files, &runs).await) })
    });
    let mut joins = joins.buffered(READS_AT_ONCE);
    while let Some((topic, joined)) = joins.try_next().await? {
        let (track, traffic) = joined?;
        topics[topic].traffic.merge(&traffic);
        topics[topic].partitions.push(Arc::new(track));
    }
    Ok(topics)
}
