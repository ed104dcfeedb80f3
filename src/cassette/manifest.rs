//! `cassette.json`, which names the format, and loading the index of a cassette in any format.

use super::files::Files;
use super::index::{Index, Unfinished};
use super::layout::{self, MANIFEST, PackId, REPAIR};
use super::{Store, format1};
use crate::{Error, Result};

/// The version of the cassette format that is written, and the newest that is read.
pub const FORMAT_VERSION: u64 = 2;
/// All else is in the index, so any other bytes are damage.
pub(super) const MANIFEST_TEXT: &[u8] = b"{\"format_version\":2}\n";
const MAX_MANIFEST_BYTES: usize = 1 << 20;

pub(super) enum Manifest {
    Format1(format1::Manifest),
    Format2,
}

impl Manifest {
    /// Nothing if the store has none.
    pub async fn load(store: &Store) -> Result<Option<Self>> {
        let Some(bytes) = store.read(MANIFEST, MAX_MANIFEST_BYTES).await? else { return Ok(None) };
        let fields = serde_json::from_slice::<serde_json::Value>(&bytes).unwrap_or_default();
        match fields["format_version"].as_u64() {
            Some(1) => format1::Manifest::decode(bytes).map(|manifest| Some(Self::Format1(manifest))),
            Some(FORMAT_VERSION) if bytes == MANIFEST_TEXT => Ok(Some(Self::Format2)),
            Some(version) if version > FORMAT_VERSION => Err(Error::failed(format_args!(
                "the cassette has format version {version}, and this ktape reads up to {FORMAT_VERSION}"
            ))
            .hint("upgrade ktape")),
            _ => Err(Error::damaged("the file is damaged").hint(REPAIR)),
        }
        .map_err(|error| error.at(store.show(MANIFEST)))
    }

    /// The manifest of what must be a cassette.
    pub async fn require(store: &Store) -> Result<Self> {
        if let Some(manifest) = Self::load(store).await? {
            return Ok(manifest);
        }
        if has_index(store).await? {
            return Err(store.missing(MANIFEST).hint(REPAIR));
        }
        let problem = if store.is_vacant().await? { "there is nothing there" } else { "it has no cassette.json" };
        Err(Error::failed(format_args!("{store} is not a cassette: {problem}"))
            .hint("give the path that the recorder printed"))
    }

    /// The index as it is stored. For a cassette that is still in format 1, it has only the origin.
    pub async fn stored_index(&self, store: &Store) -> Result<Index> {
        let mut index = Index::load(store).await?;
        match self {
            Self::Format1(manifest) if index.head.number == 0 => {
                (index.head.origin, index.head.unfinished) = (manifest.origin.clone(), Some(Unfinished::Adoption));
            }
            // The first writer may be at work, but it commits before it writes a pack.
            Self::Format2 if index.head.number == 0 && has_packs(store).await? => {
                index.refresh(store).await?;
                if index.head.number == 0 {
                    return Err(Error::damaged("the index is missing").hint(REPAIR).at(store));
                }
            }
            _ => {}
        }
        check_not_in_repair(&index, store).map(|()| index)
    }

    /// What the cassette holds, for reading.
    pub async fn index(&self, files: &std::sync::Arc<Files>, wanted: impl Fn(&str) -> bool) -> Result<Index> {
        let index = self.stored_index(&files.store).await?;
        match index.head.unfinished {
            Some(_) => format1::load(files, index.head.origin, wanted).await,
            None => Ok(index),
        }
    }
}

pub(super) fn check_not_in_repair(index: &Index, store: &Store) -> Result<()> {
    if index.head.unfinished == Some(Unfinished::Repair) {
        return Err(Error::damaged("a repair has not finished").hint("wait for it, or repair again").at(store));
    }
    Ok(())
}

/// Whether a store holds a cassette of ktape's own, whole or not.
pub(crate) async fn is_native(store: &Store) -> Result<bool> {
    Ok(store.read(MANIFEST, MAX_MANIFEST_BYTES).await?.is_some() || has_index(store).await?)
}

pub(super) async fn has_index(store: &Store) -> Result<bool> {
    Ok(super::index::newest_number(store).await? > 0)
}

async fn has_packs(store: &Store) -> Result<bool> {
    store.scan(layout::PACKS, 2, false, |found, file| *found |= PackId::parse(&file.key).is_some()).await
}
