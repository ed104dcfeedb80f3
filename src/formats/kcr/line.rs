//! One line of a partition file: a record as a JSON object.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::fmt;

use serde::de::{self, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::batch::{Headers, Record};
use crate::formats::jsonl::describe;
use crate::{Error, MAX_PARTITIONS};

/// How a cassette spells values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Values {
    /// As text: version 0.1.
    Text,
    /// As hex: version 2.0, and the Java fork.
    Hex,
}

/// Why a line is not a record.
#[derive(Clone, Debug, thiserror::Error)]
pub(super) enum Flaw {
    /// It ends before its object does.
    #[error("it is incomplete")]
    Incomplete,
    /// All is well but for its value.
    #[error("the value is not hex")]
    NotHex,
    /// Anything else.
    #[error(transparent)]
    Malformed(Error),
}

/// Reads lines into buffers that it uses again.
#[derive(Debug)]
pub(super) struct LineParser {
    values: Values,
    key: Vec<u8>,
    value: Vec<u8>,
    headers: Vec<u8>,
}

/// An unknown field is a flaw, as it is to kcr, so that a typo cannot drop a key.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Fields<'a> {
    #[serde(borrow)]
    headers: Option<Pairs<'a>>,
    timestamp: Integer,
    partition: Integer,
    offset: Integer,
    #[serde(borrow)]
    key: Option<Text<'a>>,
    #[serde(borrow, deserialize_with = "Option::deserialize")]
    value: Option<Text<'a>>,
}

#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

/// A JSON object's members, in their order.
#[derive(Default)]
struct Pairs<'a>(Vec<(Text<'a>, Option<Text<'a>>)>);

/// With or without quotes.
struct Integer(i64);

impl LineParser {
    /// A parser for one version's lines.
    pub fn new(values: Values) -> Self {
        Self { values, key: Vec::new(), value: Vec::new(), headers: Vec::new() }
    }

    /// A line's partition and record, or nothing if it is blank.
    pub fn parse(&mut self, line: &[u8]) -> Result<Option<(i32, Record<'_>)>, Flaw> {
        let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line).trim_ascii_end();
        match line.trim_ascii_start().first() {
            None => return Ok(None),
            Some(b'{') => {}
            Some(_) => return Err(Flaw::Malformed(Error::failed("expected a JSON object, in UTF-8"))),
        }
        let fields: Fields<'_> = serde_json::from_slice(line)
            .map_err(|error| if error.is_eof() { Flaw::Incomplete } else { Flaw::Malformed(describe(error)) })?;
        if !(0..MAX_PARTITIONS as i64).contains(&fields.partition.0) {
            let problem = Error::failed(format_args!("the partition is not from 0 to {}", MAX_PARTITIONS - 1));
            return Err(Flaw::Malformed(problem));
        }
        let value = match (&fields.value, self.values) {
            (None, _) => None,
            (Some(text), Values::Text) => Some(text.copy_to(&mut self.value)),
            (Some(digits), Values::Hex) => {
                self.value.resize(digits.0.len() / 2, 0);
                hex::decode_to_slice(digits.bytes(), &mut self.value).map_err(|_| Flaw::NotHex)?;
                Some(self.value.as_slice())
            }
        };
        let pairs = fields.headers.unwrap_or_default().0;
        let pairs = pairs.iter().map(|(name, value)| (name.bytes(), value.as_ref().map(Text::bytes)));
        let record = Record {
            offset: fields.offset.0,
            timestamp_ms: fields.timestamp.0,
            key: fields.key.map(|key| key.copy_to(&mut self.key)),
            value,
            headers: Headers::encode(pairs, &mut self.headers),
        };
        Ok(Some((fields.partition.0 as i32, record)))
    }
}

/// Appends a record's line as kcr 2.0 spells it, or else says what of the record no line can hold.
pub(crate) fn write_line(out: &mut Vec<u8>, partition: i32, record: &Record<'_>) -> Result<(), &'static str> {
    #[derive(Serialize)]
    struct AllButValue<'a> {
        #[serde(skip_serializing_if = "Vec::is_empty", serialize_with = "as_object")]
        headers: Vec<(&'a str, &'a str)>,
        timestamp: i64,
        partition: i32,
        offset: i64,
        #[serde(skip_serializing_if = "Option::is_none")]
        key: Option<&'a str>,
    }
    fn as_object<S: Serializer>(pairs: &[(&str, &str)], serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(pairs.iter().copied())
    }
    let value = record.value.ok_or("a tombstone")?;
    let key = record.key.map(str::from_utf8).transpose().map_err(|_| "a key that is not UTF-8")?;
    let headers = headers_as_text(record.headers)?;
    let fields = AllButValue { headers, timestamp: record.timestamp_ms, partition, offset: record.offset, key };
    serde_json::to_writer(&mut *out, &fields).map_err(|_| "a record that is not JSON")?;
    // Hex needs no escapes, so most of the line can pass by the JSON writer.
    out.pop();
    out.extend_from_slice(br#","value":""#);
    out.extend_from_slice(hex::encode(value).as_bytes());
    out.extend_from_slice(b"\"}\n");
    Ok(())
}

fn headers_as_text(headers: Headers<'_>) -> Result<Vec<(&str, &str)>, &'static str> {
    let text = |bytes| str::from_utf8(bytes).map_err(|_| "a header that is not UTF-8");
    let mut names = BTreeSet::new();
    let pairs = headers.iter().map(|(name, value)| match names.insert(name) {
        true => Ok((text(name)?, text(value.ok_or("a null header value")?)?)),
        false => Err("a repeated header"),
    });
    pairs.collect()
}

impl Text<'_> {
    fn bytes(&self) -> &[u8] {
        self.0.as_bytes()
    }

    fn copy_to<'b>(&self, buffer: &'b mut Vec<u8>) -> &'b [u8] {
        self.bytes().clone_into(buffer);
        buffer
    }
}

impl<'de: 'a, 'a> Deserialize<'de> for Pairs<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de: 'a, 'a> Visitor<'de> for Pairs<'a> {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an object of headers")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut members: A) -> Result<Self, A::Error> {
        while let Some(pair) = members.next_entry()? {
            self.0.push(pair);
        }
        Ok(self)
    }
}

impl<'de> Deserialize<'de> for Integer {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self(0))
    }
}

impl Visitor<'_> for Integer {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an integer")
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<Self, E> {
        Ok(Self(number))
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<Self, E> {
        number.try_into().map(Self).map_err(E::custom)
    }

    fn visit_str<E: de::Error>(self, digits: &str) -> Result<Self, E> {
        digits.parse().map(Self).map_err(E::custom)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::batch::OwnedRecord;
    use crate::batch::testing::seeded;

    const LINE: &str =
        r#"{"headers":{"z":"é","a":"\n"},"timestamp":5,"partition":2,"offset":7,"key":"süd","value":"6aff"}"#;

    fn parse(line: impl AsRef<[u8]>) -> Result<Option<(i32, OwnedRecord)>, Flaw> {
        Ok(LineParser::new(Values::Hex).parse(line.as_ref())?.map(|(partition, record)| (partition, record.into())))
    }

    #[test]
    fn every_spelling_that_kcr_accepts_is_the_same_record() {
        let headers = vec![("z".into(), Some("é".into())), ("a".into(), Some("\n".into()))];
        let (key, value) = (Some("süd".into()), Some(vec![0x6a, 0xff]));
        let record = OwnedRecord { offset: 7, timestamp_ms: 5, key, value, headers };
        let loose = r#" { "value": "6AFF", "key": "s\u00fcd", "offset": 7, "partition": 2, "timestamp": "5",
            "headers": {"z": "é", "a": "\u000a"} } "#;
        for line in [LINE, loose, &format!("\u{feff}{LINE}\r\n")] {
            assert_eq!(parse(line).unwrap(), Some((2, record.clone())), "{line}");
        }
    }

    #[test]
    fn a_line_cut_anywhere_is_incomplete() {
        for length in 1..LINE.len() {
            assert!(matches!(parse(&LINE.as_bytes()[..length]), Err(Flaw::Incomplete)), "{length}");
        }
    }

    #[test]
    fn a_slip_of_the_hand_is_a_flaw_and_not_another_record() {
        for (right, wrong, cause) in [
            (r#""key""#, r#""kye""#, "unknown field `kye`"),
            (r#","value":"6aff""#, "", "missing field `value`"),
            ("6aff", "6af", "the value is not hex"),
            ("6aff", "0x6a", "the value is not hex"),
            (":2,", ":-2,", "the partition is not"),
            (":5,", ":5.5,", "invalid type"),
        ] {
            let flaw = parse(LINE.replace(right, wrong)).unwrap_err().to_string();
            assert!(flaw.starts_with(cause), "{flaw}");
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_record_of_text_survives(key: Option<String>, value: Vec<u8>, header: (String, String), timestamp_ms: i64) {
            let headers = vec![(header.0.into(), Some(header.1.into()))];
            let record = OwnedRecord { offset: 3, timestamp_ms, key: key.map(Vec::from), value: Some(value), headers };
            let mut line = Vec::new();
            write_line(&mut line, 1, &record.as_record(&mut Vec::new())).unwrap();
            prop_assert_eq!(parse(line).unwrap(), Some((1, record)));
        }
    }
}
