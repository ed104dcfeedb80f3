//! Joins a partition's seals and segments into one track, or says what is missing.

use std::collections::BTreeSet;

use futures::{StreamExt, TryStreamExt, stream};

use super::layout::{Kind, Stem};
use super::listing::{self, Files};
use super::partition::Sealed;
use super::runs::Runs;
use super::seal::{Contents, Seal};
use super::segment::{Index, Place, Segment};
use super::{RecordedPartition, Traffic, recovery};
use crate::{Error, Result};

const SEALS_AT_ONCE: usize = 8;
/// A listing is no snapshot: beside a recorder or a prune, it can show a gap that was never there.
const LISTINGS: usize = 5;

/// A partition's whole track, which must reach as far as the runs say.
pub(super) async fn whole(place: Place, files: Files, runs: &Runs) -> Result<(RecordedPartition, Traffic)> {
    settled(place, files, Some(runs)).await
}

/// A partition's last seal and what follows it, which is all that a writer needs to go on.
pub(super) async fn tail(place: Place, files: Files) -> Result<RecordedPartition> {
    Ok(settled(place, files, None).await?.0)
}

async fn settled(place: Place, mut files: Files, runs: Option<&Runs>) -> Result<(RecordedPartition, Traffic)> {
    for _ in 1..LISTINGS {
        let error = match Chain::join(place.clone(), &files, runs).await {
            Ok(joined) => return Ok(joined),
            Err(error) => error,
        };
        let now = listing::partition(&place).await?;
        if now.keys().eq(files.keys()) {
            return Err(error);
        }
        files = now;
    }
    Chain::join(place, &files, runs).await
}

/// Takes the union, by offset, of what every writer left.
struct Chain<'a> {
    files: &'a Files,
    track: RecordedPartition,
    traffic: Traffic,
    /// How far the segments taken so far reach.
    taken_until: i64,
}

impl<'a> Chain<'a> {
    /// Without runs to hold it to, only the tail is joined.
    async fn join(place: Place, files: &'a Files, runs: Option<&Runs>) -> Result<(RecordedPartition, Traffic)> {
        let of_kind = |wanted| files.keys().filter(move |(_, kind)| *kind == wanted).map(|(stem, _)| stem.clone());
        let mut chain = Self::at_start(place.clone(), files).await?;
        let mut sealed: Vec<_> = of_kind(Kind::Seal).collect();
        if let Some(last) = sealed.last().map(|stem| stem.offset).filter(|_| runs.is_none()) {
            sealed.retain(|stem| stem.offset == last);
            chain.skip_to(last);
        }
        let loads = stream::iter(sealed).map(|stem| load_seal(place.clone(), stem));
        let (mut seals, mut claimed) = (loads.buffered(SEALS_AT_ONCE), BTreeSet::new());
        while let Some((stem, seal)) = seals.try_next().await? {
            claimed.extend(seal.segment.is_some().then(|| stem.clone()));
            chain.add_sealed(&stem, seal).await?;
        }
        for ((stem, kind), length) in files {
            if matches!(kind, Kind::Log | Kind::ZstdLog) && !claimed.contains(stem) {
                let writer_closed = runs.is_some_and(|runs| runs.closed_writers.contains(&stem.writer));
                chain.add_unsealed(stem, *kind, *length, writer_closed).await?;
            }
        }
        if let Some(reach) = runs.and_then(|runs| runs.partitions.get(&place.partition)) {
            chain.reach(reach.end)?;
        }
        Ok((chain.track, chain.traffic))
    }

    async fn at_start(place: Place, files: &'a Files) -> Result<Self> {
        let Some((stem, _)) = files.keys().find(|(_, kind)| *kind == Kind::Start) else {
            let problem =
                if files.is_empty() { "the partition is missing" } else { "the seal of its start is missing" };
            return Err(damaged(&place, problem));
        };
        let Seal { from, leader_epoch, sealed_ms, losses, .. } =
            Seal::load(&place.store, &place.partition, stem, Kind::Start).await?;
        let sealed = Sealed { until: from, leader_epoch, started_ms: sealed_ms };
        let track = RecordedPartition {
            place,
            segments: Vec::new(),
            offsets: from..from,
            losses,
            sealed,
            header_names: Vec::new(),
        };
        Ok(Self { files, track, traffic: Traffic::default(), taken_until: from })
    }

    fn skip_to(&mut self, offset: i64) {
        self.track.sealed.until = self.track.sealed.until.max(offset);
        self.track.offsets.end = self.track.offsets.end.max(offset);
    }

    /// Fails unless the seals so far lead to `offset`. Recorders that begin at the same moment each write a start.
    fn reach(&mut self, offset: i64) -> Result<()> {
        let is_start = |(stem, kind): &(Stem, Kind)| *kind == Kind::Start && stem.offset == offset;
        if offset > self.track.sealed.until && !self.files.keys().any(is_start) {
            let (first, last) = (self.track.sealed.until, offset - 1);
            let problem = format_args!("offsets {first} to {last} are missing: no seal covers them");
            return Err(damaged(&self.track.place, problem));
        }
        self.skip_to(offset);
        Ok(())
    }

    async fn add_sealed(&mut self, stem: &Stem, seal: Seal) -> Result<()> {
        // What begins before the start was pruned, unless it reaches past it and is still whole.
        let is_gone = seal.segment.as_ref().is_some_and(|own| !self.files.contains_key(&(stem.clone(), own.kind())));
        if seal.from < self.track.offsets.start && (is_gone || seal.until <= self.track.offsets.start) {
            return Ok(());
        }
        self.reach(seal.from)?;
        if seal.until >= self.track.sealed.until {
            self.track.sealed.leader_epoch = seal.leader_epoch;
        }
        self.skip_to(seal.until);
        for loss in seal.losses {
            if !self.track.losses.contains(&loss) {
                self.track.losses.push(loss);
            }
        }
        let Some(contents) = seal.segment else { return Ok(()) };
        let until = contents.blocks.last().map_or(seal.from, |block| block.until);
        let segment = Segment::new(&self.track.place, stem, until, &contents, Index::InSeal(stem.clone()));
        let file = self.track.place.store.show(&segment.key);
        match self.files.get(&(stem.clone(), contents.kind())) {
            Some(length) if *length == contents.length => self.take(segment, &contents).await,
            Some(length) => Err(damaged(
                &self.track.place,
                format_args!("{file} has {length} bytes, and its seal says {}", contents.length),
            )),
            None => Err(damaged(&self.track.place, format_args!("the segment {file} is missing"))),
        }
    }

    async fn add_unsealed(&mut self, stem: &Stem, kind: Kind, length: u64, writer_closed: bool) -> Result<()> {
        let place = self.track.place.clone();
        let key = stem.key(&place.partition, kind);
        if writer_closed && stem.offset >= self.track.offsets.start {
            return Err(damaged(&place, format_args!("the seal of {} is missing", place.store.show(&key))));
        }
        // Whoever sealed past it copied it first.
        if stem.offset < self.track.sealed.until {
            return Ok(());
        }
        // A writer seals each segment before it starts the next.
        self.reach(stem.offset)?;
        let contents = recovery::scan(&place.store, &key, kind, length, stem.offset).await?;
        let until = contents.blocks.last().map_or(stem.offset, |block| block.until);
        self.track.offsets.end = self.track.offsets.end.max(until);
        let index = Index::Known(contents.blocks.as_slice().into());
        self.take(Segment::new(&place, stem, until, &contents, index), &contents).await
    }

    /// Adds the part of a segment that no earlier one has.
    async fn take(&mut self, segment: Segment, contents: &Contents) -> Result<()> {
        let place = &self.track.place;
        let Some(part) = segment.narrowed(place, &(self.taken_until..i64::MAX)).await? else { return Ok(()) };
        if part.offsets == segment.offsets {
            self.traffic.merge(&contents.traffic);
        } else {
            for stats in part.blocks(place).await?.iter().map(|block| block.stats) {
                if let Some((earliest_ms, latest_ms)) = stats.earliest_ms.zip(stats.latest_ms) {
                    self.traffic.add(earliest_ms, latest_ms, stats.records);
                }
            }
        }
        if self.track.segments.is_empty() {
            self.track.header_names.clone_from(&contents.header_names);
        }
        self.taken_until = part.offsets.end;
        self.track.segments.push(part);
        Ok(())
    }
}

async fn load_seal(place: Place, stem: Stem) -> Result<(Stem, Seal)> {
    Seal::load(&place.store, &place.partition, &stem, Kind::Seal).await.map(|seal| (stem, seal))
}

fn damaged(place: &Place, problem: impl std::fmt::Display) -> Error {
    Error::failed(format_args!("{}: {problem}", place.partition))
        .hint(format_args!("the cassette {} is damaged: bring the files back from a copy", place.store))
}
