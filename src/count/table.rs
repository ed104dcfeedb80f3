//! The counts in memory, and their records in the changelog. See `docs/count.md`.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::word_list::newer_format;
use super::word_map::WordMap;
use crate::batch::Record;
use crate::{At, Error, Result};

const VERSION: u8 = 1;
pub(super) const STATE_BYTES: usize = 17;
/// Starts the key of a record that holds a position. No word starts with it, as it is not UTF-8.
pub(super) const POSITION_KEY: u8 = 0xff;

/// What is known of one word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct WordState {
    pub count: i64,
    /// The latest time of any of its occurrences.
    pub timestamp_ms: i64,
}

impl WordState {
    /// Its value in the changelog.
    pub fn encode(self) -> [u8; STATE_BYTES] {
        let mut value = [VERSION; STATE_BYTES];
        value[1..9].copy_from_slice(&self.count.to_be_bytes());
        value[9..].copy_from_slice(&self.timestamp_ms.to_be_bytes());
        value
    }

    /// Reads a record of our changelog.
    pub fn decode(record: &Record<'_>) -> Result<Self> {
        let (version, fields) = record.value.unwrap_or_default().split_first().unwrap_or((&0, &[]));
        match (*version, fields.as_chunks()) {
            (VERSION, (&[count, timestamp], [])) => {
                Ok(Self { count: i64::from_be_bytes(count), timestamp_ms: i64::from_be_bytes(timestamp) })
            }
            (2..32, _) => Err(newer_format("changelog", *version)),
            _ => Err(Error::failed("the record is not one of ktape's counts")),
        }
    }
}

#[derive(Debug)]
struct Slot {
    state: WordState,
    /// The round in which it last changed.
    round: u64,
}

/// Words and their counts.
#[derive(Debug)]
pub(super) struct CountTable {
    slots: WordMap<Slot>,
    total: i64,
    round: u64,
}

impl Default for CountTable {
    fn default() -> Self {
        Self { slots: WordMap::default(), total: 0, round: 1 }
    }
}

impl CountTable {
    /// Counts one occurrence. Also tells whether it is the word's first in this round.
    #[inline]
    pub fn add(&mut self, word: &[u8], timestamp_ms: i64) -> (WordState, bool) {
        self.total = self.total.wrapping_add(1);
        let Some(Slot { state, round }) = self.slots.get_mut(word) else {
            let state = WordState { count: 1, timestamp_ms };
            self.slots.insert(word, Slot { state, round: self.round });
            return (state, true);
        };
        *state = WordState { count: state.count.wrapping_add(1), timestamp_ms: state.timestamp_ms.max(timestamp_ms) };
        (*state, std::mem::replace(round, self.round) != self.round)
    }

    pub fn start_round(&mut self) {
        self.round += 1;
    }

    /// Applies a record of a changelog whose values `decode` reads. A tombstone removes its word.
    pub fn apply(&mut self, record: &Record<'_>, decode: fn(&Record<'_>) -> Result<WordState>) -> Result<()> {
        let word = record.key.unwrap_or_default();
        if word.first() == Some(&POSITION_KEY) {
            return Ok(());
        }
        let state = record.value.map(|_| decode(record)).transpose().at(format_args!("offset {}", record.offset))?;
        self.set(word, state);
        Ok(())
    }

    pub fn set(&mut self, word: &[u8], state: Option<WordState>) {
        let old = match state {
            Some(state) => self.slots.insert(word, Slot { state, round: 0 }),
            None => self.slots.remove(word),
        };
        let (added, removed) = (state.map_or(0, |state| state.count), old.map_or(0, |old| old.state.count));
        self.total = self.total.wrapping_add(added).wrapping_sub(removed);
    }

    pub fn get(&self, word: &[u8]) -> Option<WordState> {
        self.slots.get(word).map(|slot| slot.state)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&[u8], WordState)> {
        self.slots.iter().map(|(word, slot)| (word, slot.state))
    }

    /// The sum of the counts.
    pub fn total(&self) -> i64 {
        self.total
    }

    /// The most frequent words, and among equals the first in byte order.
    pub fn top(&self, count: usize) -> Vec<(&[u8], i64)> {
        let mut best = BinaryHeap::new();
        for (word, state) in self.iter() {
            best.push((Reverse(state.count), word));
            if best.len() > count {
                best.pop();
            }
        }
        best.into_sorted_vec().into_iter().map(|(Reverse(count), word)| (word, count)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_word_keeps_its_latest_time_and_changes_once_a_round() {
        let mut table = CountTable::default();
        assert_eq!(table.add(b"a", 5), (WordState { count: 1, timestamp_ms: 5 }, true));
        assert_eq!(table.add(b"a", 3), (WordState { count: 2, timestamp_ms: 5 }, false));
        table.start_round();
        assert_eq!(table.add(b"a", 9), (WordState { count: 3, timestamp_ms: 9 }, true));
        table.add(b"c", 0);
        table.add(b"b", 0);
        assert_eq!((table.top(2), table.total()), (vec![(&b"a"[..], 3), (b"b", 1)], 5));
    }

    #[test]
    fn format_1_stays_as_documented() {
        let value = b"\x01\0\0\0\0\0\0\0\x07\0\0\0\0\0\0\x01\0";
        assert_eq!(&WordState { count: 7, timestamp_ms: 256 }.encode(), value);
        let mut table = CountTable::default();
        let mut apply = |value| table.apply(&Record { key: Some(b"a"), value, ..Record::default() }, WordState::decode);
        assert!(apply(Some(b"\x02")).unwrap_err().to_string().contains("format 2"));
        assert!(apply(Some(&value[..9])).is_err());
        for value in [Some(&value[..]), None, Some(value), Some(value)] {
            apply(value).unwrap();
        }
        assert_eq!((table.get(b"a"), table.total()), (Some(WordState { count: 7, timestamp_ms: 256 }), 7));
    }
}
