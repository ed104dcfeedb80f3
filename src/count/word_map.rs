//! A map from words that keeps the short ones in place, which saves a cache miss on nearly every look-up.

use std::hash::{Hash, Hasher};

use foldhash::HashMap;

/// A word of up to 15 bytes, then zeros, then its length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Short([u8; 16]);

#[derive(Debug)]
pub(super) struct WordMap<V> {
    short: HashMap<Short, V>,
    long: HashMap<Box<[u8]>, V>,
}

impl Short {
    /// Two loads that overlap cost less than a copy of unknown length.
    #[inline]
    fn of(word: &[u8]) -> Option<Self> {
        let length = word.len();
        let overlaid = |first: u128, last: u128, width: usize| first | last << (8 * (length - width));
        let packed = match length {
            0..4 => word.iter().rfold(0, |packed, byte| packed << 8 | u128::from(*byte)),
            4..8 => {
                let [first, last] = [word.first_chunk()?, word.last_chunk()?].map(|bytes| u32::from_le_bytes(*bytes));
                overlaid(first.into(), last.into(), 4)
            }
            8..16 => {
                let [first, last] = [word.first_chunk()?, word.last_chunk()?].map(|bytes| u64::from_le_bytes(*bytes));
                overlaid(first.into(), last.into(), 8)
            }
            _ => return None,
        };
        Some(Self((packed | (length as u128) << 120).to_le_bytes()))
    }

    fn word(&self) -> &[u8] {
        &self.0[..self.0[15].into()]
    }
}

impl Hash for Short {
    #[inline]
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        hasher.write_u128(u128::from_le_bytes(self.0));
    }
}

impl<V> Default for WordMap<V> {
    fn default() -> Self {
        Self { short: HashMap::default(), long: HashMap::default() }
    }
}

impl<V> WordMap<V> {
    pub fn get(&self, word: &[u8]) -> Option<&V> {
        Short::of(word).map_or_else(|| self.long.get(word), |short| self.short.get(&short))
    }

    #[inline]
    pub fn get_mut(&mut self, word: &[u8]) -> Option<&mut V> {
        Short::of(word).map_or_else(|| self.long.get_mut(word), |short| self.short.get_mut(&short))
    }

    pub fn insert(&mut self, word: &[u8], value: V) -> Option<V> {
        match Short::of(word) {
            Some(short) => self.short.insert(short, value),
            None => self.long.insert(word.into(), value),
        }
    }

    pub fn remove(&mut self, word: &[u8]) -> Option<V> {
        Short::of(word).map_or_else(|| self.long.remove(word), |short| self.short.remove(&short))
    }

    pub fn iter(&self) -> impl Iterator<Item = (&[u8], &V)> {
        let short = self.short.iter().map(|(short, value)| (short.word(), value));
        short.chain(self.long.iter().map(|(word, value)| (&**word, value)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_of_every_length_stay_apart_even_if_they_are_zeros() {
        let words = (0..20).flat_map(|length| [Vec::from_iter(1..=length), vec![0; usize::from(length) + 1]]);
        let (mut words, mut map) = (Vec::from_iter(words), WordMap::default());
        words.iter().for_each(|word| assert_eq!(map.insert(word, word.clone()), None));
        assert!(map.iter().all(|(word, value)| word == value));
        assert!(words.iter().all(|word| map.get(word) == Some(word)));
        words.retain(|word| map.remove(word).is_none());
        assert_eq!((words.len(), map.iter().count()), (0, 0));
    }
}
