//! A cassette's JSON files, each of which carries its own checksum.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Store;
use super::layout::MANIFEST;
use crate::batch::crc32c;
use crate::{At, Error, Result, TopicConfig};

/// The version of the cassette format that is written, and the newest that is read.
pub const FORMAT_VERSION: u64 = 1;
const MAX_DOCUMENT_BYTES: usize = 16 << 20;

/// `cassette.json`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Manifest {
    pub format_version: u64,
    pub created_ms: i64,
    #[serde(flatten)]
    pub origin: Origin,
}

/// Where a cassette's records came from, and how they were recorded.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Origin {
    /// The source cluster's id. A cassette that was made from files has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cluster_id: Option<String>,
    /// The header whose time, where a record has it, sets the pace of playback.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub header_timestamp: Option<String>,
}

/// `topic.json`: a topic as it was when last recorded.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TopicDescription {
    /// Its exact name.
    pub name: String,
    /// Its id at the source.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    /// How many partitions it has.
    pub partitions: i32,
    /// The partitions that were left out on purpose.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub left_out: Vec<i32>,
    /// Its effective settings.
    pub settings: TopicConfig,
}

/// `runs/<writer>.json`: one writer's life.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Run {
    /// Whether it stopped cleanly, with every segment sealed.
    pub closed: bool,
    /// By topic and partition, an offset that the seals are sure to reach.
    pub ends: BTreeMap<String, BTreeMap<i32, i64>>,
}

impl Manifest {
    /// Nothing if the store has no manifest.
    pub async fn load(store: &Store) -> Result<Option<Self>> {
        let Some(bytes) = store.read(MANIFEST, MAX_DOCUMENT_BYTES).await? else { return Ok(None) };
        // The version comes first: a newer format may differ in everything else.
        let version = serde_json::from_slice::<Value>(&bytes).ok().and_then(|fields| fields["format_version"].as_u64());
        if let Some(version) = version.filter(|version| *version > FORMAT_VERSION) {
            let message =
                format!("the cassette has format version {version}, and this ktape reads up to {FORMAT_VERSION}");
            return Err(Error::failed(message).at(store).hint("upgrade ktape"));
        }
        decode(&bytes).at(store.show(MANIFEST)).map(Some)
    }
}

pub(super) async fn save(store: &Store, key: &str, document: &impl Serialize) -> Result<()> {
    let mut fields = canonical(document)?;
    let checksum = crc32c(fields.to_string().as_bytes());
    if let Some(fields) = fields.as_object_mut() {
        fields.insert("checksum".to_owned(), checksum.into());
    }
    store.put(key, format!("{fields}\n").into_bytes()).await
}

/// Reads a document that must be there.
pub(super) async fn load<T: Serialize + DeserializeOwned>(store: &Store, key: &str) -> Result<T> {
    let bytes = store.read(key, MAX_DOCUMENT_BYTES).await?;
    bytes.ok_or_else(|| Error::failed("the file is missing")).and_then(|bytes| decode(&bytes)).at(store.show(key))
}

/// The checksum covers the fields that we know, so that unknown ones can be ignored.
pub(super) fn decode<T: Serialize + DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    #[derive(Deserialize)]
    struct Checksum {
        checksum: u32,
    }
    let damaged = |cause| Error::failed(format_args!("the file is damaged: {cause}"));
    let document: T = serde_json::from_slice(bytes).map_err(damaged)?;
    let Checksum { checksum } = serde_json::from_slice(bytes).map_err(damaged)?;
    check_checksum(canonical(&document)?.to_string().as_bytes(), checksum).at("the file is damaged")?;
    Ok(document)
}

pub(super) fn check_checksum(bytes: &[u8], expected: u32) -> Result<()> {
    match crc32c(bytes) {
        found if found == expected => Ok(()),
        found => Err(Error::failed(format_args!("checksum is {found:08x}, expected {expected:08x}"))),
    }
}

fn canonical(document: &impl Serialize) -> Result<Value> {
    let mut fields = serde_json::to_value(document).map_err(Error::failed)?;
    fields.sort_all_objects();
    Ok(fields)
}
