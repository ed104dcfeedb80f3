//! Format 1's JSON files. Each has a checksum of its known fields, so these types must never change.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::batch::Loss;
use crate::cassette::document::{check_checksum, is_default};
use crate::cassette::{GroupOffsets, Origin, Stats, Store, Traffic};
use crate::{At, Error, Result, TopicConfig};

pub(super) const MAX_DOCUMENT_BYTES: usize = 16 << 20;

/// `cassette.json`.
#[derive(Serialize, Deserialize)]
pub(in crate::cassette) struct Manifest {
    format_version: u64,
    created_ms: i64,
    #[serde(flatten)]
    pub origin: Origin,
    #[serde(skip)]
    pub text: Bytes,
}

/// `topics/<topic>/topic.json`.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct TopicFile {
    pub name: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub id: Option<String>,
    pub partitions: i32,
    #[serde(default, skip_serializing_if = "is_default")]
    pub left_out: Vec<i32>,
    pub settings: TopicConfig,
}

/// `runs/<writer>.json`.
#[derive(Serialize, Deserialize)]
pub(super) struct RunFile {
    pub closed: bool,
    /// By topic and partition, an offset that the seals are sure to reach.
    pub ends: BTreeMap<String, BTreeMap<i32, i64>>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub caught_up_ms: Option<i64>,
}

/// `groups/<topic>/<time>.<writer>.json`.
#[derive(Serialize, Deserialize)]
pub(super) struct GroupsFile {
    pub topic: String,
    pub groups: GroupOffsets,
    #[serde(default, skip_serializing_if = "is_default")]
    pub missing_since_ms: BTreeMap<String, i64>,
}

/// Says that a range of a partition's offsets is recorded, and where. A partition's start is an empty one.
#[derive(Serialize, Deserialize)]
pub(super) struct Seal {
    pub topic: String,
    pub partition: i32,
    pub from: i64,
    pub until: i64,
    pub sealed_ms: i64,
    #[serde(default, skip_serializing_if = "is_default")]
    pub leader_epoch: Option<i32>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub losses: Vec<Loss>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub segment: Option<Segment>,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Segment {
    pub zstd: bool,
    pub length: u64,
    pub traffic: Traffic,
    #[serde(default, skip_serializing_if = "is_default")]
    pub header_names: Vec<String>,
    /// End to end, they are the whole file.
    pub blocks: Vec<SegmentBlock>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct SegmentBlock {
    pub until: i64,
    pub position: u64,
    pub length: u32,
    pub checksum: u32,
    #[serde(flatten)]
    pub stats: Stats,
}

impl Manifest {
    pub fn decode(text: Bytes) -> Result<Self> {
        Ok(Self { text: text.clone(), ..decode(&text)? })
    }
}

pub(super) async fn read(store: &Store, key: &str) -> Result<Bytes> {
    store.read(key, MAX_DOCUMENT_BYTES).await?.ok_or_else(|| store.missing(key))
}

pub(super) async fn load<T: Serialize + DeserializeOwned>(store: &Store, key: &str) -> Result<T> {
    decode(&read(store, key).await?).at(store.show(key))
}

pub(super) fn decode<T: Serialize + DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    #[derive(Deserialize)]
    struct Checksum {
        checksum: u32,
    }
    let damaged = |cause| Error::damaged(format_args!("the file is damaged: {cause}"));
    let document: T = serde_json::from_slice(bytes).map_err(damaged)?;
    let Checksum { checksum } = serde_json::from_slice(bytes).map_err(damaged)?;
    let mut fields = serde_json::to_value(&document).map_err(damaged)?;
    fields.sort_all_objects();
    check_checksum(fields.to_string().as_bytes(), checksum).at("the file is damaged").map(|()| document)
}
