//! Decides whether a writer may write at a place.

use crate::batch::now_ms;
use crate::cassette::documents::{self, Manifest};
use crate::cassette::{FORMAT_VERSION, Origin, Store, layout};
use crate::{Error, Result};

/// Makes a cassette where there is nothing, and says so, or else checks that the one there has the same origin.
pub(super) async fn found_or_join(store: &Store, origin: &Origin) -> Result<bool> {
    // In this order, a cassette that another recorder founds meanwhile cannot pass for other files.
    if store.is_vacant().await? {
        let manifest = Manifest { format_version: FORMAT_VERSION, created_ms: now_ms(), origin: origin.clone() };
        return documents::save(store, layout::MANIFEST, &manifest).await.map(|()| true);
    }
    let Some(manifest) = Manifest::load(store).await? else {
        return Err(Error::failed(format_args!("{store} holds other files, and is not a ktape cassette"))
            .hint("choose a new or empty folder"));
    };
    check_same_origin(&manifest.origin, origin).map_err(|error| error.at(store).hint("choose another cassette"))?;
    Ok(false)
}

fn check_same_origin(theirs: &Origin, ours: &Origin) -> Result<()> {
    let problem = match (&theirs.cluster_id, &ours.cluster_id) {
        (Some(theirs), Some(ours)) if theirs != ours => {
            format!("it was recorded from another cluster ({}, not {ours})", theirs.escape_debug())
        }
        (Some(_), None) => "it was recorded from a cluster, and takes no other records".to_owned(),
        (None, Some(_)) => "it was not recorded from a cluster, so no recording can continue it".to_owned(),
        _ if ours.header_timestamp.is_some() && theirs.header_timestamp != ours.header_timestamp => {
            "it was begun with another --header-timestamp".to_owned()
        }
        _ => return Ok(()),
    };
    Err(Error::failed(problem))
}
