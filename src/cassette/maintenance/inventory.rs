//! Compares the files that a cassette has with those that its index needs.

use std::collections::BTreeMap;

use crate::cassette::entry::File;
use crate::cassette::index::{Head, Index};
use crate::cassette::layout::{self, PackId, REPAIR};
use crate::cassette::{Store, format1};
use crate::{Error, Result};

/// Each pack that exists, with its length.
pub(super) async fn list_packs(store: &Store) -> Result<BTreeMap<PackId, u64>> {
    store
        .scan(layout::PACKS, 2, BTreeMap::new(), |packs, file| {
            packs.extend(PackId::parse(&file.key).zip(Some(file.length)))
        })
        .await
}

/// An error for each file that is missing. It reads only listings, and the index if something seems wrong.
pub(crate) async fn missing_files(store: &Store, head: &Head) -> Result<Vec<Error>> {
    let packs = list_packs(store).await?;
    let segments = match head.segments {
        0 => 0,
        _ => format1::files(store).await?.into_iter().filter_map(|file| File::try_from(file.key).ok()).count() as u64,
    };
    let mut missing: Vec<_> = head.packs().filter(|pack| !packs.contains_key(pack)).collect();
    if missing.is_empty() && segments >= head.segments && !packs.keys().any(|pack| head.is_older_than(*pack)) {
        return Ok(Vec::new());
    }
    // Recorders and prunes have gone on since the head was read.
    let newest = Some(Index::load(store).await?.head).filter(|newest| newest.number > 0 && newest.unfinished.is_none());
    let newest = newest.as_ref().unwrap_or(head);
    missing.retain(|pack| newest.has_pack(*pack));
    let mut errors: Vec<_> = missing.iter().map(|pack| store.missing(&pack.to_string()).hint(REPAIR)).collect();
    if let lacking @ 1.. = newest.segments.min(head.segments).saturating_sub(segments) {
        errors.push(
            Error::damaged(format_args!("segment files missing: {lacking}")).hint(REPAIR).at(store.show("topics")),
        );
    }
    if let Some(pack) = packs.keys().find(|pack| newest.is_older_than(**pack)) {
        let cause = format!("the index pieces that know of {pack} are missing");
        errors.push(Error::damaged(cause).hint(REPAIR).at(store));
    }
    Ok(errors)
}
