//! The two rules for what a word is.

use std::fmt;

use serde::{Deserialize, Serialize};
use unicode_segmentation::{UnicodeSegmentation, UnicodeWords};

/// How a sentence, once in lower case, is cut into words.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Split {
    /// At Unicode's word boundaries, keeping what has a letter or a digit.
    #[default]
    Words,
    /// As Java's `split(" ")`: at every space, keeping punctuation, and all empty words but those at the end.
    Space,
}

impl fmt::Display for Split {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Words => "words",
            Self::Space => "space",
        })
    }
}

impl Split {
    /// The words of a sentence, which borrow `buffer`. Bytes that are not UTF-8 become U+FFFD.
    pub(super) fn words<'a>(self, sentence: &[u8], buffer: &'a mut String) -> Words<'a> {
        match str::from_utf8(sentence) {
            Ok(text) if text.is_ascii() => {
                buffer.clear();
                buffer.push_str(text);
                buffer.make_ascii_lowercase();
            }
            _ => *buffer = String::from_utf8_lossy(sentence).to_lowercase(),
        }
        let text = buffer.trim_end_matches(' ');
        // For Java, an empty sentence is one empty word, and one of spaces alone has none.
        Words { split: self, rest: Some(text).filter(|_| !text.is_empty() || sentence.is_empty()), within: None }
    }
}

/// The iterator behind [`Split::words`].
pub(super) struct Words<'a> {
    split: Split,
    rest: Option<&'a str>,
    /// What is left of a stretch between spaces that is more than ASCII letters and digits.
    within: Option<UnicodeWords<'a>>,
}

impl<'a> Iterator for Words<'a> {
    type Item = &'a [u8];

    #[inline]
    fn next(&mut self) -> Option<&'a [u8]> {
        loop {
            if let Some(within) = &mut self.within {
                match within.next() {
                    Some(word) => return Some(word.as_bytes()),
                    None => self.within = None,
                }
            }
            let text = self.rest?;
            let bytes = text.as_bytes();
            let plain = bytes.iter().take_while(|byte| byte.is_ascii_alphanumeric()).count();
            let end = plain + bytes[plain..].iter().take_while(|byte| **byte != b' ').count();
            self.rest = text.get(end + 1..);
            if self.split == Split::Space || (plain == end && end > 0) {
                return Some(&bytes[..end]);
            }
            self.within = Some(text[..end].unicode_words());
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::batch::testing::seeded;

    fn words(split: Split, sentence: impl AsRef<[u8]>) -> Vec<String> {
        split.words(sentence.as_ref(), &mut String::new()).map(|word| str::from_utf8(word).unwrap().into()).collect()
    }

    #[test]
    fn space_is_javas_rule() {
        let cases: [(&str, &[&str]); 9] = [
            ("Hello, world!", &["hello,", "world!"]),
            ("a  b", &["a", "", "b"]),
            ("  a", &["", "", "a"]),
            ("a  ", &["a"]),
            ("", &[""]),
            ("   ", &[]),
            ("a\tb\u{a0}c d\r", &["a\tb\u{a0}c", "d\r"]),
            ("ΟΔΟΣ İ", &["οδος", "i\u{307}"]),
            ("!!!", &["!!!"]),
        ];
        for (sentence, expected) in cases {
            assert_eq!(words(Split::Space, sentence), expected, "{sentence:?}");
        }
        assert_eq!(words(Split::Space, b"A\xff \xc0\x80"), ["a\u{fffd}", "\u{fffd}\u{fffd}"]);
    }

    #[test]
    fn words_leave_out_punctuation_and_blanks() {
        assert_eq!(words(Split::Words, "\u{feff}Hello,  world!\r"), ["hello", "world"]);
        assert_eq!(words(Split::Words, "Don't x-y\tCafé 3.14"), ["don't", "x", "y", "café", "3.14"]);
        for blank in ["", " ", "!!! ?"] {
            assert_eq!(words(Split::Words, blank), [""; 0]);
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn the_fast_path_agrees_with_unicode(sentence in "[a-cA-C0-2 .,:'_éΣ日\t-]{0,40}") {
            let lower = sentence.to_lowercase();
            prop_assert_eq!(words(Split::Words, &sentence), lower.unicode_words().collect::<Vec<_>>());
        }
    }
}
