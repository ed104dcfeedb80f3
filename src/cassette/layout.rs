//! The names of a cassette's files. Each is built from numbers or checked parts.

use std::fmt;

pub(crate) const MANIFEST: &str = "cassette.json";
pub(super) const INDEX: &str = "index";
pub(super) const PACKS: &str = "packs";
pub(super) const RUNS: &str = "runs";

/// The advice for damage to any of these but a pack.
pub(super) const REPAIR: &str = "bring the files back from a copy, or repair the cassette, which rebuilds its index";

const PIECE_SUFFIX: &str = ".jsonl.zst";
/// A piece's name counts down from here, so that the newest comes first in a listing.
pub(super) const LAST_PIECE: u64 = 999_999_999_999;

/// Which pack: each writer numbers its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct PackId {
    pub writer: u32,
    pub number: u32,
}

impl PackId {
    pub fn parse(key: &str) -> Option<Self> {
        let (writer, number) = key.strip_prefix(PACKS)?.strip_prefix('/')?.strip_suffix(".pack")?.split_once('/')?;
        Some(Self { writer: writer.parse().ok()?, number: number.parse().ok()? }).filter(|id| id.to_string() == key)
    }
}

impl fmt::Display for PackId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{PACKS}/{}/{:010}.pack", self.writer, self.number)
    }
}

pub(super) fn piece_key(number: u64) -> String {
    format!("{INDEX}/{:012}{PIECE_SUFFIX}", LAST_PIECE.saturating_sub(number))
}

pub(super) fn piece_number(key: &str) -> Option<u64> {
    let digits = key.strip_prefix(INDEX)?.strip_prefix('/')?.strip_suffix(PIECE_SUFFIX)?;
    LAST_PIECE.checked_sub(digits.parse().ok()?).filter(|number| piece_key(*number) == key)
}

/// The file that exists while a run is open. `since` is the piece that registers the run.
pub(super) fn run_key(since: u64, id: u64) -> String {
    format!("{RUNS}/{since}-{id:016x}")
}

pub(super) fn run_of(key: &str) -> Option<(u64, u64)> {
    let (since, id) = key.strip_prefix(RUNS)?.strip_prefix('/')?.split_once('-')?;
    Some((since.parse().ok()?, u64::from_str_radix(id, 16).ok()?))
}
