//! Joins a partition's seals and segments into one track, or says what is missing.

use std::collections::{BTreeMap, BTreeSet};

use futures::{StreamExt, TryStreamExt, stream};

use super::layout::{Kind, Stem};
use super::seal::Seal;
use super::segment::{Index, Place, Segment};
use super::track::Sealed;
use super::{Track, Traffic, recovery};
use crate::{Error, Result};

const SEALS_AT_ONCE: usize = 8;

/// The files in a partition's folder, with their lengths.
pub(super) type Files = BTreeMap<(Stem, Kind), u64>;

/// Takes the union, by offset, of what every writer left.
pub(super) struct Chain<'a> {
    files: &'a Files,
    track: Track,
    traffic: Traffic,
    /// How far the segments taken so far reach.
    taken_until: i64,
}

impl<'a> Chain<'a> {
    /// `promised_end` is how far the writers' runs say that the seals reach.
    pub async fn join(
        place: Place,
        files: &'a Files,
        closed_writers: &BTreeSet<String>,
        promised_end: Option<i64>,
    ) -> Result<(Track, Traffic)> {
        let mut chain = Self::at_start(place.clone(), files).await?;
        let stems: BTreeSet<_> =
            files.keys().filter(|(_, kind)| *kind != Kind::Start).map(|(stem, _)| stem.clone()).collect();
        let loads = stream::iter(stems)
            .map(|stem| load_seal(place.clone(), files.contains_key(&(stem.clone(), Kind::Seal)), stem));
        let mut seals = loads.buffered(SEALS_AT_ONCE);
        while let Some((stem, seal)) = seals.try_next().await? {
            let has_sealed_segment = seal.as_ref().is_some_and(|seal| seal.segment.is_some());
            if let Some(seal) = seal {
                chain.add_sealed(&stem, seal).await?;
            }
            if !has_sealed_segment {
                chain.add_unsealed(&stem, closed_writers.contains(&stem.writer)).await?;
            }
        }
        match promised_end.filter(|end| *end > chain.track.sealed.until) {
            Some(end) => Err(chain.gap(end)),
            None => Ok((chain.track, chain.traffic)),
        }
    }

    async fn at_start(place: Place, files: &'a Files) -> Result<Self> {
        let Some((stem, _)) = files.keys().find(|(_, kind)| *kind == Kind::Start) else {
            let problem =
                if files.is_empty() { "the partition is missing" } else { "the seal of its start is missing" };
            return Err(damaged(&place, problem));
        };
        let start = Seal::load(&place.store, &place.partition, stem, Kind::Start).await?.from;
        let sealed = Sealed { until: start, leader_epoch: None };
        let track = Track { place, segments: Vec::new(), offsets: start..start, losses: Vec::new(), sealed };
        Ok(Self { files, track, traffic: Traffic::default(), taken_until: start })
    }

    async fn add_sealed(&mut self, stem: &Stem, seal: Seal) -> Result<()> {
        if seal.from > self.track.sealed.until {
            return Err(self.gap(seal.from));
        }
        if seal.until >= self.track.sealed.until {
            self.track.sealed = Sealed { until: seal.until, leader_epoch: seal.leader_epoch };
        }
        self.track.offsets.end = self.track.offsets.end.max(seal.until);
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
            Some(length) if *length == contents.length => self.take(segment, &contents.traffic).await,
            Some(length) => Err(damaged(
                &self.track.place,
                format_args!("{file} has {length} bytes, and its seal says {}", contents.length),
            )),
            None => Err(damaged(&self.track.place, format_args!("the segment {file} is missing"))),
        }
    }

    async fn add_unsealed(&mut self, stem: &Stem, writer_closed: bool) -> Result<()> {
        let place = self.track.place.clone();
        for kind in [Kind::Log, Kind::ZstdLog] {
            let Some(length) = self.files.get(&(stem.clone(), kind)) else { continue };
            let key = stem.key(&place.partition, kind);
            if writer_closed {
                return Err(damaged(&place, format_args!("the seal of {} is missing", place.store.show(&key))));
            }
            // A writer seals each segment before it starts the next.
            if stem.offset > self.track.sealed.until {
                return Err(self.gap(stem.offset));
            }
            let contents = recovery::scan(&place.store, &key, kind, *length, stem.offset).await?;
            let until = contents.blocks.last().map_or(stem.offset, |block| block.until);
            self.track.offsets.end = self.track.offsets.end.max(until);
            let index = Index::Known(contents.blocks.as_slice().into());
            self.take(Segment::new(&place, stem, until, &contents, index), &contents.traffic).await?;
        }
        Ok(())
    }

    /// Adds the part of a segment that no earlier one has.
    async fn take(&mut self, segment: Segment, traffic: &Traffic) -> Result<()> {
        let place = &self.track.place;
        let Some(part) = segment.narrowed(place, &(self.taken_until..i64::MAX)).await? else { return Ok(()) };
        if part.offsets == segment.offsets {
            self.traffic.merge(traffic);
        } else {
            for tally in part.blocks(place).await?.iter().map(|block| block.tally) {
                if let Some((earliest_ms, latest_ms)) = tally.earliest_ms.zip(tally.latest_ms) {
                    self.traffic.add(earliest_ms, latest_ms, tally.records);
                }
            }
        }
        self.taken_until = part.offsets.end;
        self.track.segments.push(part);
        Ok(())
    }

    fn gap(&self, until: i64) -> Error {
        let (first, last) = (self.track.sealed.until, until - 1);
        damaged(&self.track.place, format_args!("offsets {first} to {last} are missing: no seal covers them"))
    }
}

async fn load_seal(place: Place, exists: bool, stem: Stem) -> Result<(Stem, Option<Seal>)> {
    let seal = if exists { Some(Seal::load(&place.store, &place.partition, &stem, Kind::Seal).await?) } else { None };
    Ok((stem, seal))
}

fn damaged(place: &Place, problem: impl std::fmt::Display) -> Error {
    Error::failed(format_args!("{}: {problem}", place.partition))
        .hint(format_args!("the cassette {} is damaged: bring the files back from a copy", place.store))
}
