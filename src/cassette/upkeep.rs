//! Work on a cassette's files, rather than its records: checking the spare ones, and dropping the old.

use futures::{StreamExt, TryStreamExt, stream};

use super::documents::{self, Manifest};
use super::layout::{self, Kind, Stem};
use super::seal::Seal;
use super::segment::{Index, Segment};
use super::{Cassette, RecordedPartition, listing};
use crate::Result;

const FILES_AT_ONCE: usize = 8;

/// What was dropped from a track, or would be.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Dropped {
    /// How many records.
    pub records: u64,
    /// How many segment files.
    pub segments: u64,
    /// Their size.
    pub stored_bytes: u64,
}

impl std::ops::AddAssign for Dropped {
    fn add_assign(&mut self, other: Self) {
        self.records += other.records;
        self.segments += other.segments;
        self.stored_bytes += other.stored_bytes;
    }
}

impl Cassette {
    /// Whether it is in ktape's own format, and so has seals and checksums.
    pub(crate) async fn has_seals(&self) -> Result<bool> {
        Ok(Manifest::load(&self.store).await?.is_some())
    }
}

impl RecordedPartition {
    /// Checks the files that reading the track passes over: further starts, and segments that others overlap.
    pub(crate) async fn check_spares(&self) -> Result<()> {
        let place = &self.place;
        let is_read_whole = |stem: &Stem| {
            let at = self.segments.partition_point(|segment| segment.offsets.start < stem.offset);
            self.segments.get(at).is_some_and(|segment| matches!(&segment.index, Index::InSeal(own) if own == stem))
        };
        let files = listing::partition(place).await?;
        for (stem, kind) in files.keys().filter(|(_, kind)| matches!(kind, Kind::Start | Kind::Seal)) {
            if *kind == Kind::Seal && is_read_whole(stem) {
                continue;
            }
            let Some(contents) = Seal::load(&place.store, &place.partition, stem, *kind).await?.segment else {
                continue;
            };
            if stem.offset >= self.offsets.start || files.contains_key(&(stem.clone(), contents.kind())) {
                let segment = Segment::new(place, stem, i64::MAX, &contents, Index::InSeal(stem.clone()));
                for block in contents.blocks {
                    segment.read(place, &[block], &(0..i64::MAX)).await?;
                }
            }
        }
        Ok(())
    }

    /// Moves the start up to the last seal that ends at or before `offset`, and removes all that lies before it.
    pub(crate) async fn drop_before(&self, offset: i64, rehearsal: bool) -> Result<Dropped> {
        let (place, offset) = (&self.place, offset.min(self.sealed.until).max(self.offsets.start));
        let files = listing::partition(place).await?;
        let early = files.keys().filter(|(stem, kind)| *kind == Kind::Seal && stem.offset < offset);
        let loads = stream::iter(early.map(|(stem, _)| stem.clone()).collect::<Vec<_>>()).map(|stem| async move {
            let seal = Seal::load(&place.store, &place.partition, &stem, Kind::Seal).await?;
            Ok::<_, crate::Error>((stem, seal.until, seal.leader_epoch))
        });
        let seals: Vec<_> = loads.buffered(FILES_AT_ONCE).try_collect().await?;
        let last = seals.iter().map(|(_, until, epoch)| (*until, *epoch)).filter(|(until, _)| *until <= offset).max();
        let (start, leader_epoch) = last.unwrap_or_default().max((self.offsets.start, None));

        let straddles =
            |stem: &Stem| seals.binary_search_by_key(&stem, |seal| &seal.0).is_ok_and(|at| seals[at].1 > start);
        let doomed =
            files.iter().filter(|((stem, kind), _)| stem.offset < start && (*kind == Kind::Start || !straddles(stem)));
        let mut dropped = Dropped { records: self.narrowed(0..start).await?.stats().records, ..Dropped::default() };
        let [mut starts, mut segments, mut spent] = [Vec::new(), Vec::new(), Vec::new()];
        for ((stem, kind), length) in doomed {
            let key = stem.key(&place.partition, *kind);
            match kind {
                Kind::Start => starts.push(key),
                Kind::Seal => spent.push(key),
                Kind::Log | Kind::ZstdLog => {
                    dropped += Dropped { records: 0, segments: 1, stored_bytes: *length };
                    segments.push(key);
                }
            }
        }
        if rehearsal {
            return Ok(dropped);
        }
        if start > self.offsets.start {
            self.write_start(start, leader_epoch).await?;
        }
        // Once the old starts have gone, nothing before the new one counts. So a crash here leaves only litter.
        for keys in [starts, segments, spent] {
            let removals = stream::iter(keys).map(|key| async move { place.store.remove(&key).await });
            removals.buffer_unordered(FILES_AT_ONCE).try_collect::<()>().await?;
        }
        Ok(dropped)
    }

    async fn write_start(&self, offset: i64, leader_epoch: Option<i32>) -> Result<()> {
        let losses = self.losses.iter().filter(|loss| loss.from >= offset || loss.until > offset).cloned().collect();
        let start = Seal::new(self.partition(), offset..offset);
        let start = Seal { leader_epoch, losses, sealed_ms: self.sealed.started_ms, ..start };
        let key = Stem { offset, writer: layout::new_writer_id() }.key(self.partition(), Kind::Start);
        documents::save(&self.place.store, &key, &start).await
    }
}
