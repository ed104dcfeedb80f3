//! The names of format 1's files, and a listing of them by topic and partition.

use std::collections::BTreeMap;

use crate::batch::{TopicPartition, crc32c};
use crate::cassette::Store;
use crate::cassette::store::StoredFile;
use crate::{Result, check_topic_name};

pub(super) const GROUPS: &str = "groups";
pub(super) const RUNS: &str = "runs";
pub(super) const TOPICS: &str = "topics";
pub(super) const TOPIC_FILE: &str = "topic.json";

/// What a file in a partition's folder is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Kind {
    Start,
    Seal,
    Log,
    ZstdLog,
}

const SUFFIXES: [(Kind, &str); 4] =
    [(Kind::Start, "start.json"), (Kind::Seal, "json"), (Kind::Log, "log"), (Kind::ZstdLog, "log.zst")];

/// What a segment and its seal have in common: `<offset>.<writer>`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Stem {
    pub offset: i64,
    pub writer: String,
}

/// The files in a partition's folder, with their lengths.
pub(super) type PartitionFiles = BTreeMap<(Stem, Kind), u64>;

#[derive(Clone, Default)]
pub(super) struct TopicFiles {
    pub is_described: bool,
    pub partitions: BTreeMap<i32, PartitionFiles>,
}

impl Stem {
    pub fn key(&self, partition: &TopicPartition, kind: Kind) -> String {
        let (Self { offset, writer }, (_, suffix)) = (self, SUFFIXES[kind as usize]);
        format!("{}/{}/{offset:020}.{writer}.{suffix}", folder(TOPICS, &partition.topic), partition.index)
    }

    /// Reads the last part of a key, if it names one of ours.
    pub fn parse(key: &str) -> Option<(Self, Kind)> {
        let mut parts = key.rsplit('/').next()?.splitn(3, '.');
        let (digits, writer, suffix) = (parts.next()?, parts.next()?, parts.next()?);
        let (kind, _) = SUFFIXES.into_iter().find(|(_, own)| *own == suffix)?;
        let ours = digits.len() == 20 && digits.bytes().all(|byte| byte.is_ascii_digit()) && is_writer(writer);
        ours.then_some((Self { offset: digits.parse().ok()?, writer: writer.to_owned() }, kind))
    }
}

fn is_writer(id: &str) -> bool {
    !id.is_empty() && id.bytes().all(|byte| byte.is_ascii_alphanumeric())
}

pub(super) fn writer_of_run(key: &str) -> Option<&str> {
    key.strip_prefix(RUNS)?.strip_prefix('/')?.strip_suffix(".json").filter(|id| is_writer(id))
}

/// A name with capitals has a suffix, so that `Orders` and `orders` stay apart on a disk that ignores case.
pub(super) fn folder(parent: &str, topic: &str) -> String {
    match topic.bytes().any(|byte| byte.is_ascii_uppercase()) {
        true => format!("{parent}/{topic}~{:04x}", crc32c(topic.as_bytes()) & 0xffff),
        false => format!("{parent}/{topic}"),
    }
}

pub(super) async fn topics(store: &Store) -> Result<BTreeMap<String, TopicFiles>> {
    store.scan(TOPICS, 3, BTreeMap::new(), |topics, file| _ = add(topics, &file)).await
}

fn add(topics: &mut BTreeMap<String, TopicFiles>, file: &StoredFile) -> Option<()> {
    let name = file.key.split(['/', '~']).nth(1).filter(|name| check_topic_name(name).is_ok())?;
    let rest = file.key.strip_prefix(&folder(TOPICS, name))?.strip_prefix('/')?;
    let topic = topics.entry(name.to_owned()).or_default();
    topic.is_described |= rest == TOPIC_FILE;
    let (partition, _) = rest.split_once('/')?;
    let index = partition.parse().ok().filter(|index: &i32| index.to_string() == partition)?;
    topic.partitions.entry(index).or_default().insert(Stem::parse(rest)?, file.length);
    Some(())
}
