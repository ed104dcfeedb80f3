//! A cassette's JSON files, each of which carries its own checksum.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Store;
use super::layout::{self, MANIFEST};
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

impl TopicDescription {
    /// Nothing if the cassette has no such topic.
    pub(crate) async fn load(store: &Store, name: &str) -> Result<Option<Self>> {
        let key = layout::topic_key(name);
        let Some(topic) = find::<Self>(store, &key).await? else { return Ok(None) };
        let is_partition = |index| (0..topic.partitions).contains(index);
        let sound = topic.left_out.is_sorted_by(|a, b| a < b) && topic.left_out.iter().all(is_partition);
        if topic.name != name || topic.partitions < 1 || !sound {
            return Err(Error::failed("the file does not describe the topic that its folder is named for")
                .hint("the cassette was altered: bring the file back from a copy")
                .at(store.show(&key)));
        }
        Ok(Some(topic))
    }

    /// Whether the cassette should have a tape of the partition.
    pub(crate) fn has_partition(&self, index: i32) -> bool {
        index < self.partitions && self.left_out.binary_search(&index).is_err()
    }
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
    let text = format!("{fields}\n");
    if text.len() > MAX_DOCUMENT_BYTES {
        let limit = MAX_DOCUMENT_BYTES >> 20;
        return Err(Error::failed(format_args!("it would be past the limit of {limit} MiB")).at(store.show(key)));
    }
    store.put(key, text.into_bytes()).await
}

/// Reads a document that may be missing.
pub(super) async fn find<T: Serialize + DeserializeOwned>(store: &Store, key: &str) -> Result<Option<T>> {
    store.read(key, MAX_DOCUMENT_BYTES).await?.map(|bytes| decode(&bytes)).transpose().at(store.show(key))
}

/// Reads a document that must be there.
pub(super) async fn load<T: Serialize + DeserializeOwned>(store: &Store, key: &str) -> Result<T> {
    find(store, key).await?.ok_or_else(|| missing(store, key))
}

pub(super) fn missing(store: &Store, key: &str) -> Error {
    Error::failed("the file is missing").at(store.show(key))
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
