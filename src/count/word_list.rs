//! The value of a record in the repartition topic: many words in order, with their times. See `docs/count.md`.

use crate::batch::Record;
use crate::{Error, Result};

const VERSION: u8 = 1;
/// A lower tag is the length of a word.
const LONG_WORD: u8 = 254;
const TIME: u8 = 255;
/// The most that a list of one word needs beside the word.
pub(super) const OVERHEAD_BYTES: usize = 15;
pub(super) const KEY_BYTES: usize = 12;

/// The record's key: which splitter sent the list, and how many it had sent before.
pub(super) struct ListNumber {
    pub input: i32,
    pub number: i64,
}

impl ListNumber {
    /// The first release wrote no keys.
    pub fn of(record: &Record<'_>) -> Option<Self> {
        let (input, number) = record.key?.split_first_chunk()?;
        Some(Self { input: i32::from_be_bytes(*input), number: i64::from_be_bytes(number.try_into().ok()?) })
    }

    /// Gives this number's key, and moves on to the next.
    pub fn take_key(&mut self) -> [u8; KEY_BYTES] {
        let mut key = [0; KEY_BYTES];
        key[..4].copy_from_slice(&self.input.to_be_bytes());
        key[4..].copy_from_slice(&self.number.to_be_bytes());
        self.number += 1;
        key
    }
}

/// A list being filled.
#[derive(Debug, Default)]
pub(super) struct WordList {
    bytes: Vec<u8>,
    timestamp_ms: Option<i64>,
}

impl WordList {
    #[inline]
    pub fn push(&mut self, word: &[u8], timestamp_ms: i64) {
        if self.timestamp_ms != Some(timestamp_ms) {
            if self.timestamp_ms.replace(timestamp_ms).is_none() {
                self.bytes.push(VERSION);
            }
            self.bytes.push(TIME);
            self.bytes.extend_from_slice(&timestamp_ms.to_be_bytes());
        }
        match u8::try_from(word.len()) {
            Ok(length @ ..LONG_WORD) => self.bytes.push(length),
            _ => {
                self.bytes.push(LONG_WORD);
                self.bytes.extend_from_slice(&(word.len() as u32).to_be_bytes());
            }
        }
        self.bytes.extend_from_slice(word);
    }

    /// Empty until it has a word.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn clear(&mut self) {
        self.bytes.clear();
        self.timestamp_ms = None;
    }
}

/// Reads a list.
pub(super) struct WordListReader<'a> {
    rest: &'a [u8],
    timestamp_ms: i64,
}

impl<'a> WordListReader<'a> {
    pub fn new(list: &'a [u8]) -> Result<Self> {
        match list {
            [VERSION, TIME, ..] => Ok(Self { rest: &list[1..], timestamp_ms: 0 }),
            [version @ 2..32, TIME, ..] => Err(newer_format("list of words", *version)),
            _ => Err(not_a_list()),
        }
    }

    /// The next word and its time, or nothing at the end.
    #[inline]
    pub fn next(&mut self) -> Result<Option<(&'a [u8], i64)>> {
        if self.rest.is_empty() { Ok(None) } else { self.read().map(Some).ok_or_else(not_a_list) }
    }

    #[inline]
    fn read(&mut self) -> Option<(&'a [u8], i64)> {
        let length = loop {
            match *self.rest.split_off_first()? {
                TIME => self.timestamp_ms = i64::from_be_bytes(self.take()?),
                LONG_WORD => break u32::from_be_bytes(self.take()?) as usize,
                length => break length.into(),
            }
        };
        Some((self.rest.split_off(..length)?, self.timestamp_ms))
    }

    fn take<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.rest.split_off(..N)?.try_into().ok()
    }
}

fn not_a_list() -> Error {
    Error::failed("it is not a list of words")
}

/// The refusal of what a later release wrote.
pub(super) fn newer_format(what: &str, version: u8) -> Error {
    Error::usage(format_args!("the {what} has format {version}, which is newer than this ktape")).hint("upgrade ktape")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::batch::testing::seeded;

    fn read(list: &[u8]) -> Result<Vec<(Vec<u8>, i64)>> {
        let mut reader = WordListReader::new(list)?;
        std::iter::from_fn(|| reader.next().transpose())
            .map(|item| item.map(|(word, time)| (word.into(), time)))
            .collect()
    }

    #[test]
    fn format_1_stays_as_documented() {
        let mut list = WordList::default();
        [("hi", 2), ("", 2), ("x", -1)].iter().for_each(|(word, time)| list.push(word.as_bytes(), *time));
        assert_eq!(list.bytes(), b"\x01\xff\0\0\0\0\0\0\0\x02\x02hi\0\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01x");
        assert!(read(b"\x02\xff").unwrap_err().to_string().contains("format 2"));
        assert!(read(&list.bytes()[..12]).is_err());
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn words_come_back_as_written(words in prop::collection::vec((prop::collection::vec(any::<u8>(), 0..300), -1..2_i64), 1..20)) {
            let mut list = WordList::default();
            for (word, time) in &words {
                let before = list.bytes().len();
                list.push(word, *time);
                prop_assert!(list.bytes().len() - before <= word.len() + OVERHEAD_BYTES);
            }
            prop_assert_eq!(read(list.bytes()).unwrap(), words);
        }
    }
}
