//! The names of a cassette's files. Every name is built from checked parts, never taken from a file's content.

use crate::batch::{TopicPartition, crc32c, now_ms};

pub(super) const MANIFEST: &str = "cassette.json";
const GROUPS: &str = "groups";
pub(super) const RUNS: &str = "runs";
pub(super) const TOPICS: &str = "topics";
pub(super) const TOPIC_FILE: &str = "topic.json";

/// What a file in a partition's folder is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Kind {
    /// The seal that says where the partition's tape starts.
    Start,
    Seal,
    Log,
    ZstdLog,
}

impl Kind {
    fn suffix(self) -> &'static str {
        match self {
            Self::Start => "start.json",
            Self::Seal => "json",
            Self::Log => "log",
            Self::ZstdLog => "log.zst",
        }
    }
}

/// What a segment and its seal have in common: `<offset>.<writer>`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Stem {
    pub offset: i64,
    pub writer: String,
}

impl Stem {
    pub fn key(&self, partition: &TopicPartition, kind: Kind) -> String {
        let (folder, Self { offset, writer }) = (topic_folder(&partition.topic), self);
        format!("{folder}/{}/{offset:020}.{writer}.{}", partition.index, kind.suffix())
    }

    /// The file of the groups' positions in a topic, whose time stands in place of an offset.
    pub fn capture_key(&self, topic: &str) -> String {
        format!("{}/{:020}.{}.json", captures_folder(topic), self.offset, self.writer)
    }

    pub fn of_capture(key: &str) -> Option<Self> {
        Self::parse(key.rsplit('/').next()?).filter(|(_, kind)| *kind == Kind::Seal).map(|(stem, _)| stem)
    }

    /// Reads a file's name, if it is one of ours.
    pub fn parse(name: &str) -> Option<(Self, Kind)> {
        let mut parts = name.splitn(3, '.');
        let (digits, writer, suffix) = (parts.next()?, parts.next()?, parts.next()?);
        let kind =
            [Kind::Start, Kind::Seal, Kind::Log, Kind::ZstdLog].into_iter().find(|kind| kind.suffix() == suffix)?;
        let ours = digits.len() == 20 && digits.bytes().all(|byte| byte.is_ascii_digit()) && is_writer_id(writer);
        ours.then_some((Self { offset: digits.parse().ok()?, writer: writer.to_owned() }, kind))
    }
}

/// Unique, and sorts by the time that it was made.
pub(super) fn new_writer_id() -> String {
    format!("{:012x}{:08x}", now_ms(), fastrand::u32(..))
}

fn is_writer_id(id: &str) -> bool {
    !id.is_empty() && id.bytes().all(|byte| byte.is_ascii_alphanumeric())
}

pub(super) fn run_key(writer: &str) -> String {
    format!("{RUNS}/{writer}.json")
}

/// The writer whose run a key holds, if it holds one.
pub(super) fn writer_of_run(key: &str) -> Option<&str> {
    key.strip_prefix(RUNS)?.strip_prefix('/')?.strip_suffix(".json").filter(|id| is_writer_id(id))
}

/// Names with capitals get a suffix, so that `Orders` and `orders` stay apart on a disk that ignores case.
fn folder_name(topic: &str) -> String {
    if topic.bytes().any(|byte| byte.is_ascii_uppercase()) {
        format!("{topic}~{:04x}", crc32c(topic.as_bytes()) & 0xffff)
    } else {
        topic.to_owned()
    }
}

pub(super) fn topic_folder(topic: &str) -> String {
    format!("{TOPICS}/{}", folder_name(topic))
}

/// The topic that a folder under `topics/` stands for, if it stands for one.
pub(super) fn topic_of_folder(folder: &str) -> Option<&str> {
    let topic = folder.split('~').next()?;
    (crate::check_topic_name(topic).is_ok() && folder_name(topic) == folder).then_some(topic)
}

pub(super) fn topic_key(topic: &str) -> String {
    format!("{}/{TOPIC_FILE}", topic_folder(topic))
}

pub(super) fn captures_folder(topic: &str) -> String {
    format!("{GROUPS}/{}", folder_name(topic))
}
