//! JSON Lines: one record a line, with nothing lost.

use std::borrow::Cow;
use std::fmt;
use std::io::{self, Write};
use std::str::FromStr;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::de::{Error as _, MapAccess, SeqAccess, Visitor};
use serde::ser::SerializeMap;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::value::RawValue;

use super::InputRecord;
use crate::batch::{Headers, OwnedRecord, Record, TopicPartition};
use crate::{Error, Parameter, Result};

/// Writes a record's line, without the line's end.
pub fn write(out: impl Write, partition: &TopicPartition, record: &Record<'_>) -> io::Result<()> {
    #[derive(Serialize)]
    struct Line<'a> {
        topic: &'a str,
        partition: i32,
        offset: i64,
        timestamp: i64,
        key: Option<BytesOut<'a>>,
        value: Option<BytesOut<'a>>,
        #[serde(serialize_with = "pairs")]
        headers: Headers<'a>,
    }
    fn pairs<S: Serializer>(headers: &Headers<'_>, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(headers.iter().map(|(name, value)| (BytesOut(name), value.map(BytesOut))))
    }
    let line = Line {
        topic: &partition.topic,
        partition: partition.index,
        offset: record.offset,
        timestamp: record.timestamp_ms,
        key: record.key.map(BytesOut),
        value: record.value.map(BytesOut),
        headers: record.headers,
    };
    Ok(serde_json::to_writer(out, &line)?)
}

/// Reads one record, in our form or in that of `kcat -J`.
///
/// Only the value is required, and an unknown field is an error, so a typo cannot make a tombstone.
pub fn read(line: &[u8]) -> Result<InputRecord> {
    if !line.trim_ascii_start().starts_with(b"{") {
        return Err(Error::failed(r#"expected a JSON object, such as {"value":"hello"}"#));
    }
    let is_from_kcat = || memchr::memmem::find(line, br#""payload":"#).is_some();
    read_own(line).or_else(|error| if is_from_kcat() { read_kcat(line) } else { Err(error) }).map_err(|error| {
        if error.to_string().starts_with("unknown field") {
            describe(error).hint_with("send each line as a value, whatever it holds,", Parameter::Format("lines"))
        } else {
            describe(error)
        }
    })
}

fn read_own(line: &[u8]) -> serde_json::Result<InputRecord> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Line {
        topic: Option<String>,
        #[serde(default, deserialize_with = "whole_number")]
        partition: Option<u16>,
        #[serde(default, deserialize_with = "whole_number")]
        offset: Option<i64>,
        #[serde(default, deserialize_with = "time_ms")]
        timestamp: Option<i64>,
        key: Option<BytesIn>,
        #[serde(deserialize_with = "Option::deserialize")]
        value: Option<BytesIn>,
        headers: Option<HeadersIn>,
    }
    let line: Line = serde_json::from_slice(line)?;
    let [key, value] = [line.key, line.value].map(|bytes| Some(bytes?.0));
    let (offset, headers) = (line.offset.unwrap_or_default(), line.headers.unwrap_or_default().0);
    let record = OwnedRecord { offset, timestamp_ms: 0, key, value, headers };
    Ok(InputRecord {
        topic: line.topic,
        partition: line.partition.map(i32::from),
        timestamp_ms: line.timestamp,
        record,
    })
}

fn read_kcat(line: &[u8]) -> serde_json::Result<InputRecord> {
    /// kcat puts any bytes into a string, UTF-8 or not.
    #[derive(Deserialize)]
    struct Text<'a>(#[serde(borrow)] Cow<'a, [u8]>);
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Line<'a> {
        topic: Option<String>,
        partition: Option<u16>,
        offset: Option<i64>,
        #[serde(rename = "tstype")]
        _timestamp_type: Option<String>,
        ts: Option<i64>,
        #[serde(rename = "broker")]
        _broker: Option<i32>,
        /// Names and values take turns.
        #[serde(borrow, default)]
        headers: Vec<Option<Text<'a>>>,
        key: Option<Text<'a>>,
        #[serde(deserialize_with = "Option::deserialize")]
        payload: Option<Text<'a>>,
    }
    let line: Line<'_> = serde_json::from_slice(line)?;
    let bytes = |text: &Option<Text<'_>>| text.as_ref().map(|text| text.0.to_vec());
    let header = |pair: &[_]| match pair {
        [Some(Text(name)), value] => Ok((name.to_vec(), bytes(value))),
        _ => Err(serde_json::Error::custom("kcat's headers must be a name, then a value, and so on")),
    };
    let headers = line.headers.chunks(2).map(header).collect::<Result<_, _>>()?;
    let (key, value, offset) = (bytes(&line.key), bytes(&line.payload), line.offset.unwrap_or_default());
    let record = OwnedRecord { offset, timestamp_ms: 0, key, value, headers };
    Ok(InputRecord { topic: line.topic, partition: line.partition.map(i32::from), timestamp_ms: line.ts, record })
}

/// The values in a JSON text, with the items of each array in place of the array.
pub(super) fn split_document(text: &[u8]) -> Result<Vec<&str>> {
    let mut items = Vec::<&RawValue>::new();
    for value in serde_json::Deserializer::from_slice(text).into_iter::<&RawValue>() {
        let value = value.map_err(Error::failed)?;
        items.extend(serde_json::from_str(value.get()).unwrap_or(vec![value]));
    }
    Ok(items.into_iter().map(RawValue::get).collect())
}

/// Describes an error in one line of JSON. The caller knows which line it is; the parser takes each for the first.
pub(crate) fn describe(error: serde_json::Error) -> Error {
    let message = error.to_string();
    let cause = message.rsplit_once(" at line ").map_or(message.as_str(), |(cause, _)| cause);
    Error::failed(format_args!("{cause} (column {})", error.column()))
}

/// Bytes as a string if they are UTF-8, and else as `{"base64": …}`.
struct BytesOut<'a>(&'a [u8]);

impl Serialize for BytesOut<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if let Ok(text) = str::from_utf8(self.0) {
            return serializer.serialize_str(text);
        }
        let mut map = serializer.serialize_map(Some(1))?;
        map.serialize_entry("base64", &BASE64_STANDARD.encode(self.0))?;
        map.end()
    }
}

/// Reads a value's text, with or without quotes.
fn scalar<'de, D: Deserializer<'de>, T>(
    deserializer: D,
    expected: &str,
    parse: fn(&str) -> Option<T>,
) -> Result<Option<T>, D::Error> {
    let Some(json) = Option::<&RawValue>::deserialize(deserializer)?.map(RawValue::get) else { return Ok(None) };
    parse(json.trim_matches('"'))
        .map(Some)
        .ok_or_else(|| D::Error::custom(format!("expected {expected}, not {json:.40}")))
}

/// Data frames write `7.0` for 7.
fn parse_whole<T: FromStr>(text: &str) -> Option<T> {
    text.strip_suffix(".0").unwrap_or(text).parse().ok()
}

fn whole_number<'de, D: Deserializer<'de>, T: FromStr>(deserializer: D) -> Result<Option<T>, D::Error> {
    scalar(deserializer, "the number of a partition or an offset", parse_whole)
}

fn time_ms<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<i64>, D::Error> {
    scalar(deserializer, "whole milliseconds since 1970, or a time such as 2026-03-01T09:00:00Z", |text| {
        parse_whole(text).or_else(|| Some(text.parse::<jiff::Timestamp>().ok()?.as_millisecond()))
    })
}

/// A string's text, the bytes of `{"base64": …}`, or any other JSON as it is written.
struct BytesIn(Vec<u8>);

impl<'de> Deserialize<'de> for BytesIn {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Encoded {
            base64: String,
        }
        let json = <&RawValue>::deserialize(deserializer)?.get();
        if json.starts_with('"') {
            return serde_json::from_str::<String>(json).map(|text| Self(text.into())).map_err(D::Error::custom);
        }
        match serde_json::from_str(json).ok().filter(|_| json.starts_with('{')) {
            Some(Encoded { base64 }) => BASE64_STANDARD
                .decode(base64)
                .map(Self)
                .map_err(|cause| D::Error::custom(format!("bad base64: {cause}"))),
            None => Ok(Self(json.into())),
        }
    }
}

/// Headers in order and with any repeats: an object, or a list of `[name, value]` or `{"key": …, "value": …}`.
#[derive(Default)]
struct HeadersIn(Vec<(Vec<u8>, Option<Vec<u8>>)>);

impl<'de> Deserialize<'de> for HeadersIn {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self::default())
    }
}

impl<'de> Visitor<'de> for HeadersIn {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(r#"headers such as {"a":"1"} or [["a","1"]]"#)
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut headers: A) -> Result<Self, A::Error> {
        while let Some((name, value)) = headers.next_entry::<String, Option<BytesIn>>()? {
            self.0.push((name.into(), value.map(|value| value.0)));
        }
        Ok(self)
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut headers: A) -> Result<Self, A::Error> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields, expecting = "a header as [name, value]")]
        struct Header {
            #[serde(alias = "key")]
            name: BytesIn,
            #[serde(deserialize_with = "Option::deserialize")]
            value: Option<BytesIn>,
        }
        while let Some(Header { name, value }) = headers.next_element()? {
            self.0.push((name.0, value.map(|value| value.0)));
        }
        Ok(self)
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
        assert_eq!(read(br#"{"value":null}"#).unwrap(), InputRecord::default());
        for (line, cause) in [
            (r#"{"key":"k"}"#, "missing field `value`"),
            (r#"{"vaule":"v"}"#, "unknown field `vaule`"),
            (r#"{"ts":1,"payload":"v","vaule":"v"}"#, "unknown field `vaule`"),
            (r#"{"headers":["a"],"payload":null}"#, "kcat's headers"),
            ("[null,null,null,null,null,null,null]", "expected a JSON object"),
        ] {
            assert!(read(line.as_bytes()).unwrap_err().to_string().starts_with(cause), "{line}");
        }
    }

    #[test]
    fn json_values_and_headers_are_sent_as_they_are_written() {
        let json = r#"{"z":12345678901234567890.10, "a":["AA=="]}"#;
        let pairs = [("b", Some("2")), ("a", None), ("b", Some("true"))];
        for headers in [
            r#"{"b":"2","a":null,"b":true}"#,
            r#"[["b",2],["a",null],["b","true"]]"#,
            r#"[{"key":"b","value":"2"},{"name":"a","value":null},{"key":"b","value":"true"}]"#,
        ] {
            let record =
                read(format!(r#"{{"key":["AA=="],"value":{json},"headers":{headers}}}"#).as_bytes()).unwrap().record;
            assert_eq!((record.key, record.value), (Some(br#"["AA=="]"#.into()), Some(json.into())));
            assert_eq!(record.headers, pairs.map(|(name, value)| (name.into(), value.map(Vec::from))));
        }
    }

    #[test]
    fn numbers_and_times_are_read_as_exports_write_them() {
        for fields in [
            r#""partition":2.0,"timestamp":"1700000000000""#,
            r#""partition":"2","timestamp":"2023-11-14T23:13:20+01:00""#,
        ] {
            let input = read(format!(r#"{{{fields},"value":""}}"#).as_bytes()).unwrap();
            assert_eq!((input.partition, input.timestamp_ms), (Some(2), Some(1_700_000_000_000)));
        }
        assert!(read(br#"{"timestamp":1700000000.5,"value":""}"#).unwrap_err().cause().contains("whole milliseconds"));
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn any_record_survives(records in any_records()) {
            for record in records {
                let mut line = Vec::new();
                write(&mut line, &TopicPartition::new("t", 3), &record.as_record(&mut Vec::new())).unwrap();
                let input = read(&line).unwrap();
                prop_assert_eq!((input.partition, input.timestamp_ms), (Some(3), Some(record.timestamp_ms)));
                prop_assert_eq!(input.record, OwnedRecord { timestamp_ms: 0, ..record });
            }
        }
    }
}
