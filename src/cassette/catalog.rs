//! Opens a cassette: what it holds, from its documents and seals alone.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};

use super::chain::{Chain, Files};
use super::documents::{self, Manifest, Run};
use super::layout::{self, Kind, Stem};
use super::segment::Place;
use super::{Origin, Store, Tally, TopicDescription, Track, Traffic};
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
    pub tracks: Vec<Arc<Track>>,
    /// All its records over time, whatever the window.
    pub traffic: Traffic,
    /// The size of its segment files.
    pub stored_bytes: u64,
}

/// What the writers' runs say, taken together.
#[derive(Default)]
struct Runs {
    last_is_closed: bool,
    closed_writers: BTreeSet<String>,
    ends: BTreeMap<TopicPartition, i64>,
}

#[derive(Default)]
struct TopicFiles {
    is_described: bool,
    partitions: BTreeMap<i32, Files>,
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
        let runs = Runs::load(store).await?;
        let mut files = list_topics(store).await?;
        for partition in runs.ends.keys() {
            files.entry(Arc::clone(&partition.topic)).or_default().is_described = true;
        }
        // A writer that died while it was beginning a topic has left only starts.
        files.retain(|name, topic| wanted(name) && (topic.is_described || topic.has_more_than_starts()));

        let describing = stream::iter(files.keys().cloned()).map(|name| describe(store.clone(), name));
        let descriptions: Vec<_> = describing.buffered(READS_AT_ONCE).try_collect().await?;
        let counts = descriptions.iter().map(|topic| (topic.partitions as usize).saturating_sub(topic.left_out.len()));
        check_partition_count(counts.sum()).at(store)?;
        let topics = load_tracks(store, descriptions, files, Arc::new(runs.closed_writers), &runs.ends).await?;
        Ok(Self { store: store.clone(), origin: manifest.origin, closed: runs.last_is_closed, topics, remarks: Vec::new() })
    }

    /// Every track of every topic.
    pub fn tracks(&self) -> impl Iterator<Item = &Arc<Track>> {
        self.topics.iter().flat_map(|topic| &topic.tracks)
    }

    /// What it holds.
    pub fn tally(&self) -> Tally {
        self.topics.iter().map(RecordedTopic::tally).sum()
    }

    /// The topic of that name.
    pub fn topic(&self, name: &str) -> Option<&RecordedTopic> {
        let place = self.topics.binary_search_by(|topic| topic.description.name.as_str().cmp(name));
        self.topics.get(place.ok()?)
    }
}

impl RecordedTopic {
    /// What it holds.
    pub fn tally(&self) -> Tally {
        self.tracks.iter().map(|track| track.tally()).sum()
    }
}

impl Runs {
    async fn load(store: &Store) -> Result<Self> {
        let entries = store.list(layout::RUNS, 1).await?;
        let writers: BTreeSet<_> =
            entries.iter().filter_map(|entry| layout::writer_of_run(&entry.key).map(str::to_owned)).collect();
        let loads = stream::iter(writers).map(|writer| async move {
            documents::load::<Run>(store, &layout::run_key(&writer)).await.map(|run| (writer, run))
        });
        let (mut loads, mut runs) = (loads.buffered(READS_AT_ONCE), Self::default());
        while let Some((writer, run)) = loads.try_next().await? {
            for (topic, ends) in run.ends {
                crate::check_topic_name(&topic).map_err(Error::failed).at(store.show(&layout::run_key(&writer)))?;
                for (index, end) in ends {
                    let known = runs.ends.entry(TopicPartition::new(topic.as_str(), index)).or_insert(end);
                    *known = end.max(*known);
                }
            }
            runs.last_is_closed = run.closed;
            runs.closed_writers.extend(run.closed.then_some(writer));
        }
        Ok(runs)
    }
}

impl TopicFiles {
    fn has_more_than_starts(&self) -> bool {
        self.partitions.values().flat_map(Files::keys).any(|(_, kind)| *kind != Kind::Start)
    }

    fn stored_bytes(&self) -> u64 {
        let files = self.partitions.values().flatten();
        files.filter(|((_, kind), _)| matches!(kind, Kind::Log | Kind::ZstdLog)).map(|(_, length)| length).sum()
    }
}

async fn list_topics(store: &Store) -> Result<BTreeMap<Arc<str>, TopicFiles>> {
    let mut topics: BTreeMap<Arc<str>, TopicFiles> = BTreeMap::new();
    for entry in store.list(layout::TOPICS, 3).await? {
        let parts: Vec<_> = entry.key.split('/').skip(1).collect();
        let Some(name) = parts.first().and_then(|folder| layout::topic_of_folder(folder)) else { continue };
        let topic = topics.entry(name.into()).or_default();
        match parts[1..] {
            [layout::TOPIC_FILE] => topic.is_described = true,
            [partition, file] => {
                let index = partition.parse().ok().filter(|index: &i32| index.to_string() == partition);
                if let Some((index, file)) = index.zip(Stem::parse(file)) {
                    topic.partitions.entry(index).or_default().insert(file, entry.length);
                }
            }
            _ => {}
        }
    }
    Ok(topics)
}

async fn describe(store: Store, name: Arc<str>) -> Result<TopicDescription> {
    let key = layout::topic_key(&name);
    let description: TopicDescription = documents::load(&store, &key).await?;
    let left_out = &description.left_out;
    let sound =
        left_out.is_sorted_by(|a, b| a < b) && left_out.iter().all(|index| (0..description.partitions).contains(index));
    if description.name != *name || description.partitions < 1 || !sound {
        return Err(
            Error::failed("the file does not describe the topic that its folder is named for").at(store.show(&key))
        );
    }
    Ok(description)
}

async fn load_tracks(
    store: &Store,
    descriptions: Vec<TopicDescription>,
    files: BTreeMap<Arc<str>, TopicFiles>,
    closed_writers: Arc<BTreeSet<String>>,
    ends: &BTreeMap<TopicPartition, i64>,
) -> Result<Vec<RecordedTopic>> {
    let (mut topics, mut work) = (Vec::new(), Vec::new());
    for (description, mut files) in descriptions.into_iter().zip(files.into_values()) {
        let stored_bytes = files.stored_bytes();
        for index in (0..description.partitions).filter(|index| description.left_out.binary_search(index).is_err()) {
            let partition = TopicPartition::new(description.name.as_str(), index);
            work.push((topics.len(), partition, files.partitions.remove(&index).unwrap_or_default()));
        }
        topics.push(RecordedTopic { description, tracks: Vec::new(), traffic: Traffic::default(), stored_bytes });
    }
    let joins = stream::iter(work).map(|(topic, partition, files)| {
        let (end, closed_writers) = (ends.get(&partition).copied(), Arc::clone(&closed_writers));
        let place = Place { store: store.clone(), partition };
        tokio::spawn(async move { (topic, Chain::join(place, &files, &closed_writers, end).await) })
    });
    let mut joins = joins.buffered(READS_AT_ONCE);
    while let Some((topic, joined)) = joins.try_next().await? {
        let (track, traffic) = joined?;
        topics[topic].traffic.merge(&traffic);
        topics[topic].tracks.push(Arc::new(track));
    }
    Ok(topics)
}
