//! Tells which blocks in the packs a compaction has replaced. One that came back would undo deletions.

use std::collections::BTreeMap;

use crate::Result;
use crate::cassette::Store;
use crate::cassette::index::PartitionKey;
use crate::cassette::layout::PackId;
use crate::cassette::pack::{Item, Sections};
use crate::cassette::recovery::unless_damaged;

/// The blocks that were written by or after a compaction.
#[derive(Default)]
pub(super) struct Rewritten(BTreeMap<PartitionKey, Vec<Item>>);

impl Rewritten {
    pub async fn of(store: &Store, packs: impl Iterator<Item = PackId>) -> Result<Self> {
        let mut found = Self::default();
        for pack in packs {
            let mut sections = Sections::new(store, pack);
            while let Some(lines) = unless_damaged(sections.next().await)?.flatten() {
                let items = lines.into_iter().filter_map(|line| line.item);
                for item in items.filter(|item| item.rewrites > 0 && item.entry.level == 0) {
                    found.0.entry(item.key.clone()).or_default().push(item);
                }
            }
        }
        Ok(found)
    }

    pub fn replaces(&self, old: &Item) -> bool {
        self.0.get(&old.key).into_iter().flatten().any(|new| {
            new.rewrites > old.rewrites
                && new.entry.checksum != old.entry.checksum
                && new.entry.clipped(&old.entry.offsets()).is_some()
        })
    }
}
