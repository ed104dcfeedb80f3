//! JSON Lines: one record a line, with nothing lost.

use std::io::{self, Write};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::de::Error as _;
use serde::ser::SerializeMap;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;

use crate::batch::{Headers, OwnedRecord, Record, TopicPartition};
use crate::{Error, Result};

/// A record from a user's file, which may leave its place and time open.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Draft {
    /// The topic that it says it is from.
    pub topic: Option<String>,
    /// Its partition.
    pub partition: Option<i32>,
    /// Its time. The one inside `record` plays no part.
    pub timestamp_ms: Option<i64>,
    /// Its key, value and headers.
    pub record: OwnedRecord,
}

/// Writes a record's line, without the line's end.
pub fn write(out: impl Write, partition: &TopicPartition, record: &Record<'_>) -> io::Result<()> {
    #[derive(Serialize)]
    struct Line<'a> {
        topic: &'a str,
        partition: i32,
        offset: i64,
        timestamp: i64,
        key: Option<Shown<'a>>,
        value: Option<Shown<'a>>,
        #[serde(serialize_with = "pairs")]
        headers: Headers<'a>,
    }
    fn pairs<S: Serializer>(headers: &Headers<'_>, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(headers.iter().map(|(name, value)| (Shown(name), value.map(Shown))))
    }
    let line = Line {
        topic: &partition.topic,
        partition: partition.index,
        offset: record.offset,
        timestamp: record.timestamp_ms,
        key: record.key.map(Shown),
        value: record.value.map(Shown),
        headers: record.headers,
    };
    Ok(serde_json::to_writer(out, &line)?)
}

/// Reads one line. Only `value` is required, and an unknown field is an error, so a typo cannot make a tombstone.
pub fn read(line: &[u8]) -> Result<Draft> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Line {
        topic: Option<String>,
        partition: Option<u16>,
        offset: Option<i64>,
        timestamp: Option<i64>,
        key: Option<Given>,
        #[serde(deserialize_with = "Option::deserialize")]
        value: Option<Given>,
        headers: Option<Vec<(Given, Option<Given>)>>,
    }
    if !line.trim_ascii_start().starts_with(b"{") {
        return Err(Error::failed(r#"expected a JSON object, such as {"value":"hello"}"#));
    }
    let line: Line = serde_json::from_slice(line).map_err(describe)?;
    let bytes = |given: Option<Given>| given.map(|given| given.0);
    let headers = line.headers.into_iter().flatten().map(|(name, value)| (name.0, bytes(value))).collect();
    let (key, value, offset) = (bytes(line.key), bytes(line.value), line.offset.unwrap_or_default());
    let record = OwnedRecord { offset, timestamp_ms: 0, key, value, headers };
    Ok(Draft { topic: line.topic, partition: line.partition.map(i32::from), timestamp_ms: line.timestamp, record })
}

/// Words a fault in one line of JSON. The caller knows which line it is; the parser takes each for the first.
pub(crate) fn describe(error: serde_json::Error) -> Error {
    let message = error.to_string();
    let cause = message.rsplit_once(" at line ").map_or(message.as_str(), |(cause, _)| cause);
    Error::failed(format_args!("{cause} (column {})", error.column()))
}

/// Bytes as a string if they are UTF-8, and else as `{"base64": …}`.
struct Shown<'a>(&'a [u8]);

impl Serialize for Shown<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if let Ok(text) = str::from_utf8(self.0) {
            return serializer.serialize_str(text);
        }
        let mut map = serializer.serialize_map(Some(1))?;
        map.serialize_entry("base64", &BASE64_STANDARD.encode(self.0))?;
        map.end()
    }
}

struct Given(Vec<u8>);

impl<'de> Deserialize<'de> for Given {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match Value::deserialize(deserializer)? {
            Value::String(text) => Ok(Self(text.into())),
            other => match other
                .as_object()
                .filter(|fields| fields.len() == 1)
                .and_then(|fields| fields.get("base64")?.as_str())
            {
                Some(encoded) => BASE64_STANDARD
                    .decode(encoded)
                    .map(Self)
                    .map_err(|cause| D::Error::custom(format!("bad base64: {cause}"))),
                None => {
                    Err(D::Error::custom(r#"bytes must be a string, {"base64":"…"} or null; put JSON inside a string"#))
                }
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::batch::testing::{any_records, seeded};

    #[test]
    fn the_documented_line_comes_back_to_the_letter() {
        let line = r#"{"topic":"t","partition":0,"offset":7,"timestamp":1700000000000,"key":"k1","value":{"base64":"AAEC/w=="},"headers":[["a","1"],["a",null]]}"#;
        let record = OwnedRecord { timestamp_ms: 1_700_000_000_000, ..read(line.as_bytes()).unwrap().record };
        assert_eq!(record.value, Some(vec![0, 1, 2, 255]));
        let mut written = Vec::new();
        write(&mut written, &TopicPartition::new("t", 0), &record.as_record(&mut Vec::new())).unwrap();
        assert_eq!(String::from_utf8(written).unwrap(), line);
    }

    #[test]
    fn only_an_explicit_null_is_a_tombstone() {
        assert_eq!(read(br#"{"value":null}"#).unwrap(), Draft::default());
        for (line, cause) in [
            (r#"{"key":"k"}"#, "missing field `value`"),
            (r#"{"vaule":"v"}"#, "unknown field `vaule`"),
            (r#"{"value":{"a":1}}"#, "bytes must be a string"),
            ("[null,null,null,null,null,null,null]", "expected a JSON object"),
        ] {
            assert!(read(line.as_bytes()).unwrap_err().to_string().starts_with(cause), "{line}");
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn any_record_survives(records in any_records()) {
            for record in records {
                let mut line = Vec::new();
                write(&mut line, &TopicPartition::new("t", 3), &record.as_record(&mut Vec::new())).unwrap();
                let draft = read(&line).unwrap();
                prop_assert_eq!((draft.partition, draft.timestamp_ms), (Some(3), Some(record.timestamp_ms)));
                prop_assert_eq!(draft.record, OwnedRecord { timestamp_ms: 0, ..record });
            }
        }
    }
}
