//! The files of a kcr cassette: which are partitions, and what the manifest says of them.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::Values;
use crate::cassette::Store;
use crate::cassette::StoredFile;
use crate::topic::check_partition_count;
use crate::{At, Error, MAX_PARTITIONS, Result, check_topic_name};

const MANIFEST_SUFFIX: &str = ".manifest";
const MAX_MANIFEST_BYTES: usize = 1 << 20;

/// A file named `<stem>-<partition>`.
#[derive(Clone, Debug)]
pub(super) struct PartitionFile {
    pub entry: StoredFile,
    pub stem: String,
    pub partition: i32,
}

/// What a folder's names and manifest say, before any record is read.
pub(super) struct Listing {
    pub topic: String,
    /// How many partitions the manifest promises.
    pub partitions: i32,
    /// Nothing if no manifest names a version that we know.
    pub values: Option<Values>,
    pub files: Vec<PartitionFile>,
    /// The names of the other files, apart from hidden ones.
    pub strays: Vec<String>,
}

impl Listing {
    /// Nothing if the store has neither a manifest nor a partition file.
    pub async fn of(store: &Store) -> Result<Option<Self>> {
        let mut entries = store.list("", 1).await?;
        // macOS keeps a file's attributes in a twin with this prefix.
        entries.retain(|entry| !entry.key.starts_with("._"));
        entries.sort_by(|a, b| a.key.cmp(&b.key));
        let (mut manifests, mut files, mut strays) = (Vec::new(), Vec::new(), Vec::new());
        for entry in entries {
            if entry.key.ends_with(MANIFEST_SUFFIX) {
                manifests.push(load_manifest(store, &entry.key).await?);
            } else if let Some(file) = PartitionFile::of(&entry) {
                files.push(file);
            } else if !entry.key.starts_with('.') {
                strays.push(entry.key);
            }
        }
        manifests.retain(|fields| fields.contains_key("topic") || fields.contains_key("version"));
        let field = |name| manifests.iter().filter_map(move |fields| fields.get(name));
        let largest = files.iter().max_by_key(|file| file.entry.length).map(|file| &file.stem);
        let Some(topic) = field("topic").find(|name| check_topic_name(name).is_ok()).or(largest).cloned() else {
            return Ok(None);
        };
        let partitions = field("partitions").filter_map(|count| count.parse().ok()).max().unwrap_or(0);
        check_partition_count(files.len().max(partitions)).at(store)?;
        let mut spellings = field("version").filter_map(|version| values_of(version));
        let values = spellings.next();
        if spellings.any(|other| Some(other) != values) {
            return Err(Error::failed("its manifests name different versions").at(store).hint("keep one a folder"));
        }
        Ok(Some(Self { topic, partitions: partitions as i32, values, files, strays }))
    }

    /// Whether a file is named for the cassette's topic, and so must be one of its partitions.
    pub fn is_own(&self, file: &PartitionFile) -> bool {
        file.stem == self.topic || file.stem == readable_stem(&self.topic)
    }
}

impl PartitionFile {
    fn of(entry: &StoredFile) -> Option<Self> {
        let (stem, digits) = entry.key.rsplit_once('-').filter(|(stem, _)| check_topic_name(stem).is_ok())?;
        let partition = digits.parse::<u16>().ok().filter(|partition| usize::from(*partition) < MAX_PARTITIONS)?;
        Some(Self { entry: entry.clone(), stem: stem.to_owned(), partition: partition.into() })
    }
}

async fn load_manifest(store: &Store, key: &str) -> Result<BTreeMap<String, String>> {
    let bytes = store.read(key, MAX_MANIFEST_BYTES).await?.unwrap_or_default();
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    let fields = text.split(['\r', '\n']).filter_map(|line| line.split_once(':'));
    Ok(fields.map(|(name, value)| (name.trim().to_lowercase(), value.trim().trim_matches('"').to_owned())).collect())
}

fn values_of(version: &str) -> Option<Values> {
    match version {
        "0.1" => Some(Values::Text),
        "2.0" => Some(Values::Hex),
        _ => None,
    }
}

/// kcr passes over every file with `manifest` in its name.
fn readable_stem(topic: &str) -> String {
    topic.replace("manifest", "mani_est")
}

/// The name to give a partition's file.
pub(crate) fn partition_key(topic: &str, partition: i32) -> String {
    format!("{}-{partition}", readable_stem(topic))
}

pub(super) fn manifest_key(topic: &str) -> String {
    format!("{topic}{MANIFEST_SUFFIX}")
}

/// Writes a manifest as kcr 2.0 does.
pub(crate) async fn save_manifest(store: &Store, topic: &str, partitions: i32) -> Result<()> {
    let id: String = std::iter::repeat_with(fastrand::alphanumeric).take(8).collect();
    let [directory, name] = [store.to_string(), store.name()].map(|text| text.replace(char::is_control, "?"));
    let start = Timestamp::now();
    let text = format!(
        "---\ndirectory:{directory}\nid:{id}\nname:{name}\npartitions:{partitions}\ntopic:{topic}\nversion:2.0\nstart:{start:.3}"
    );
    store.put(&manifest_key(topic), text.into()).await
}
