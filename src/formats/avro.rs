//! Avro container files of records, with nothing lost.

use std::io::{self, BufReader, Read};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use apache_avro::types::Value;
use apache_avro::{Codec, DeflateSettings, Reader, Schema, Writer};
use miniz_oxide::deflate::CompressionLevel;
use serde::{Serialize, Serializer};

use super::InputRecord;
use crate::batch::{Chunk, MAX_BATCH_BYTES, Record, TopicPartition};
use crate::{At, Error, Result};

const SCHEMA: &str = r#"{
  "type": "record",
  "name": "Record",
  "namespace": "ktape",
  "fields": [
    {"name": "topic", "type": "string"},
    {"name": "partition", "type": "int"},
    {"name": "offset", "type": "long"},
    {"name": "timestamp", "type": "long", "doc": "Milliseconds since 1970, or -1 for none"},
    {"name": "key", "type": ["null", "bytes"]},
    {"name": "value", "type": ["null", "bytes"]},
    {"name": "headers", "type": {"type": "array", "items": {
      "type": "record",
      "name": "Header",
      "fields": [{"name": "name", "type": "bytes"}, {"name": "value", "type": ["null", "bytes"]}]
    }}}
  ]
}"#;
const BLOCK_BYTES: usize = 512 << 10;
/// Two counts and a sync marker.
const EMPTY_BLOCK_BYTES: u64 = 18;

/// Makes the parts of one file. Its blocks do not depend on each other, so they can be made on every core.
#[derive(Debug)]
pub(crate) struct Encoder {
    schema: Schema,
    marker: [u8; 16],
}

#[derive(Serialize)]
struct AvroRow<'a> {
    topic: &'a str,
    partition: i32,
    offset: i64,
    timestamp: i64,
    key: Option<Raw<'a>>,
    value: Option<Raw<'a>>,
    headers: Vec<Header<'a>>,
}

#[derive(Serialize)]
struct Header<'a> {
    name: Raw<'a>,
    value: Option<Raw<'a>>,
}

struct Raw<'a>(&'a [u8]);

impl Encoder {
    pub fn new() -> Result<Self> {
        Ok(Self { schema: Schema::parse_str(SCHEMA).map_err(Error::failed)?, marker: fastrand::u128(..).to_be_bytes() })
    }

    /// What the file starts with.
    pub fn header(&self) -> Result<Vec<u8>> {
        self.writer(false)?.into_inner().map_err(Error::failed)
    }

    /// A chunk's records, in whole blocks.
    pub fn blocks(&self, chunk: &Chunk) -> Result<Vec<u8>> {
        let mut writer = self.writer(true)?;
        for batch in &chunk.batches {
            for record in batch.unpack()?.records() {
                writer.append_ser(AvroRow::of(&chunk.partition, record?)).map_err(Error::failed)?;
            }
        }
        writer.into_inner().map_err(Error::failed)
    }

    /// Deflate is the one codec that every Avro reader must have.
    fn writer(&self, has_header: bool) -> Result<Writer<'_, Vec<u8>>> {
        let codec = Codec::Deflate(DeflateSettings::new(CompressionLevel::BestSpeed));
        let builder = Writer::builder().schema(&self.schema).writer(Vec::new()).codec(codec).block_size(BLOCK_BYTES);
        builder.marker(self.marker).has_header(has_header).build().map_err(Error::failed)
    }
}

impl<'a> AvroRow<'a> {
    fn of(partition: &'a TopicPartition, record: Record<'a>) -> Self {
        let header = |(name, value): (_, Option<_>)| Header { name: Raw(name), value: value.map(Raw) };
        Self {
            topic: &partition.topic,
            partition: partition.index,
            offset: record.offset,
            timestamp: record.timestamp_ms,
            key: record.key.map(Raw),
            value: record.value.map(Raw),
            headers: record.headers.iter().map(header).collect(),
        }
    }
}

impl Serialize for Raw<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self.0)
    }
}

/// Reads a file's records.
pub(crate) struct Decoder<R> {
    rows: Reader<'static, CountingReader<BufReader<R>>>,
    bytes_read: Arc<AtomicU64>,
}

struct CountingReader<R>(R, Arc<AtomicU64>);

impl<R: Read> Decoder<R> {
    /// Reads the header.
    pub fn new(file: R) -> Result<Self> {
        apache_avro::util::max_allocation_bytes(MAX_BATCH_BYTES + 2 * BLOCK_BYTES);
        let bytes_read = Arc::default();
        let rows = Reader::new(CountingReader(BufReader::new(file), Arc::clone(&bytes_read)));
        Ok(Self { rows: rows.map_err(Error::failed).at("it is not an Avro container file")?, bytes_read })
    }

    /// The next record, or nothing at the end.
    pub fn read(&mut self) -> Result<Option<InputRecord>> {
        loop {
            let before = self.bytes_read.load(Ordering::Relaxed);
            if let Some(row) = self.rows.next() {
                return record_of(row.map_err(Error::failed).at("the file is damaged or cut short")?).map(Some);
            }
            // The library also reports the end at a block with no records, and at one cut off inside its count.
            match self.bytes_read.load(Ordering::Relaxed) - before {
                0 => return Ok(None),
                1..EMPTY_BLOCK_BYTES => return Err(Error::failed("the file is cut short")),
                _ => {}
            }
        }
    }
}

impl<R: Read> Read for CountingReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
        self.1.fetch_add(length as u64, Ordering::Relaxed);
        Ok(length)
    }
}

/// As in JSON Lines, only `value` is required and an unknown field is an error.
fn record_of(row: Value) -> Result<InputRecord> {
    let (mut input, mut value) = (InputRecord::default(), None);
    for (name, field) in fields_of(row)? {
        match (name.as_str(), plain(field)) {
            ("topic" | "partition" | "offset" | "timestamp" | "headers", Value::Null) => {}
            ("topic", Value::String(topic)) => input.topic = Some(topic),
            ("partition", Value::Long(index @ 0..=0xffff)) => input.partition = Some(index as i32),
            ("offset", Value::Long(offset)) => input.record.offset = offset,
            ("timestamp", Value::Long(time_ms)) => input.timestamp_ms = Some(time_ms),
            ("key", field) => input.record.key = bytes_of(&name, field)?,
            ("value", field) => value = Some(bytes_of(&name, field)?),
            ("headers", Value::Array(headers)) => {
                input.record.headers = headers.into_iter().map(header_of).collect::<Result<_>>().at("headers")?;
            }
            _ => return Err(schema_mismatch(format_args!("the field `{name}`"))),
        }
    }
    input.record.value = value.ok_or_else(|| schema_mismatch("a record with no field `value`"))?;
    Ok(input)
}

fn header_of(header: Value) -> Result<(Vec<u8>, Option<Vec<u8>>)> {
    match <[_; 2]>::try_from(fields_of(header)?) {
        Ok([(first, name), (second, value)]) if first == "name" && second == "value" => {
            let name = bytes_of(&first, plain(name))?.ok_or_else(|| schema_mismatch("a null name"))?;
            Ok((name, bytes_of(&second, plain(value))?))
        }
        _ => Err(schema_mismatch("an item that is not a `name` and a `value`")),
    }
}

fn fields_of(row: Value) -> Result<Vec<(String, Value)>> {
    match plain(row) {
        Value::Record(fields) => Ok(fields),
        _ => Err(schema_mismatch("an item that is not a record")),
    }
}

fn bytes_of(name: &str, field: Value) -> Result<Option<Vec<u8>>> {
    match field {
        Value::Null => Ok(None),
        Value::Bytes(bytes) => Ok(Some(bytes)),
        Value::String(text) => Ok(Some(text.into())),
        _ => Err(schema_mismatch(format_args!("the type of the field `{name}`"))),
    }
}

/// Other tools make every field nullable, and choose their own kind of integer.
fn plain(value: Value) -> Value {
    match value {
        Value::Union(_, inner) => plain(*inner),
        Value::Int(number) => Value::Long(number.into()),
        Value::TimestampMillis(time_ms) => Value::Long(time_ms),
        other => other,
    }
}

fn schema_mismatch(what: impl std::fmt::Display) -> Error {
    Error::failed(format_args!("{what} does not fit the schema of ktape's Avro exports"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::batch::testing::{any_records, batch_of, numbered, seeded};
    use crate::batch::{self, OwnedRecord};

    fn blocks(encoder: &Encoder, records: &[OwnedRecord]) -> Vec<u8> {
        let batches = vec![batch_of(records, batch::Codec::Lz4)];
        encoder.blocks(&Chunk::new(TopicPartition::new("t", 3), batches, 0)).unwrap()
    }

    fn decode(file: &[u8]) -> Result<Vec<OwnedRecord>> {
        let mut decoder = Decoder::new(file)?;
        let timed = |input: InputRecord| OwnedRecord { timestamp_ms: input.timestamp_ms.unwrap(), ..input.record };
        std::iter::from_fn(|| decoder.read().transpose()).map(|input| input.map(timed)).collect()
    }

    #[test]
    fn the_manual_shows_the_schema() {
        assert!(include_str!("../../docs/fixtures.md").contains(SCHEMA));
    }

    #[test]
    fn a_file_cut_anywhere_inside_a_block_is_an_error() {
        let (encoder, records) = (Encoder::new().unwrap(), Vec::from_iter((0..70).map(numbered)));
        let (header, block) = (encoder.header().unwrap(), blocks(&encoder, &records));
        for length in 1..block.len() {
            assert!(decode(&[&header, &block[..length]].concat()).is_err(), "{length}");
        }
    }

    #[test]
    fn a_block_with_no_records_is_not_the_end() {
        let encoder = Encoder::new().unwrap();
        let empty = [&[0, 4, 3, 0][..], &encoder.marker].concat();
        let file = [encoder.header().unwrap(), empty, blocks(&encoder, &[numbered(0)])].concat();
        assert_eq!(decode(&file).unwrap(), [numbered(0)]);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn any_records_survive(records in any_records()) {
            let encoder = Encoder::new().unwrap();
            prop_assert_eq!(decode(&[encoder.header().unwrap(), blocks(&encoder, &records)].concat()).unwrap(), records);
        }
    }
}
