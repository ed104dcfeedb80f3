//! Records from a user's file or pipe.

use std::io::{BufRead, BufReader, Read};

use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::batch::{MAX_BATCH_BYTES, OwnedRecord};
use crate::formats::avro;
use crate::formats::jsonl::{self, Draft};
use crate::{At, Error, Result};

const MAX_LINE_BYTES: usize = MAX_BATCH_BYTES;
const BUFFER_BYTES: usize = 256 << 10;

/// Records, each with its number in its file, counted from 1. Reading may block.
pub type Drafts = Box<dyn Iterator<Item = Result<(u64, Draft)>> + Send>;

/// Records to send, and how a message should place one of them.
pub struct Input {
    /// The file's name.
    pub name: String,
    /// What the numbers count, such as `line`.
    pub unit: &'static str,
    /// The records.
    pub drafts: Drafts,
}

/// Where the key of a line of text comes from.
#[derive(Clone, Debug, Default)]
pub enum LineKey {
    /// The whole line is the value.
    #[default]
    None,
    /// What stands before the first of these. A line without one has no key.
    Before(String),
}

impl Input {
    /// A record for each line that is not blank.
    pub fn lines(name: String, reader: impl Read + Send + 'static, key: LineKey) -> Self {
        let draft = move |mut value: Vec<u8>| {
            let key = match &key {
                LineKey::None => None,
                LineKey::Before(separator) => memchr::memmem::find(&value, separator.as_bytes())
                    .map(|length| value.drain(..length + separator.len()).take(length).collect()),
            };
            Draft { record: OwnedRecord { key, value: Some(value), ..OwnedRecord::default() }, ..Draft::default() }
        };
        let drafts = numbered_lines(reader).map(move |line| line.map(|(number, line)| (number, draft(line))));
        Self { name, unit: "line", drafts: Box::new(drafts) }
    }

    /// A record for each line of JSON.
    pub fn json_lines(name: String, reader: impl Read + Send + 'static) -> Self {
        let drafts = numbered_lines(reader).map(|line| {
            let (number, line) = line?;
            Ok((number, jsonl::read(&line).at(format_args!("line {number}"))?))
        });
        Self { name, unit: "line", drafts: Box::new(drafts) }
    }

    /// The records of an Avro container file.
    pub fn avro(name: String, reader: impl Read + Send + 'static) -> Self {
        // Even the header is left to the first read, which may block.
        let decoder = std::iter::once_with(move || avro::Decoder::new(reader));
        let drafts = decoder.flat_map(|mut decoder| {
            (1..).map_while(move |number| match &mut decoder {
                Ok(decoder) => {
                    let draft = decoder.read().at(format_args!("record {number}"));
                    draft.map(|draft| Some((number, draft?))).transpose()
                }
                Err(error) => (number == 1).then(|| Err(error.clone())),
            })
        });
        Self { name, unit: "record", drafts: Box::new(drafts) }
    }

    /// A record for each `chunk_bytes` of the input, whatever it holds.
    pub fn chunks(name: String, reader: impl Read + Send + 'static, chunk_bytes: usize) -> Self {
        let mut reader = BufReader::with_capacity(BUFFER_BYTES, reader);
        let drafts = (1..).map_while(move |number| {
            let mut value = Vec::new();
            match reader.by_ref().take(chunk_bytes as u64).read_to_end(&mut value) {
                Ok(0) => None,
                Ok(_) => {
                    let record = OwnedRecord { value: Some(value), ..OwnedRecord::default() };
                    Some(Ok((number, Draft { record, ..Draft::default() })))
                }
                Err(error) => Some(Err(error.into())),
            }
        });
        Self { name, unit: "chunk", drafts: Box::new(drafts) }
    }
}

/// The lines that are not blank, without a byte order mark or their ends.
fn numbered_lines(reader: impl Read + Send + 'static) -> impl Iterator<Item = Result<(u64, Vec<u8>)>> {
    let lines = std::iter::once_with(move || decoded(reader)).flat_map(|mut text| {
        (1..).map_while(move |number| {
            let line = read_line(&mut text, number == 1).at(format_args!("line {number}"));
            line.map(|line| line.map(|line| (number, line))).transpose()
        })
    });
    lines.filter(|line| !line.as_ref().is_ok_and(|(_, line)| line.trim_ascii().is_empty()))
}

/// The decoder waits for three bytes, so a shorter first line that is typed would wait for the next.
fn decoded(reader: impl Read + Send + 'static) -> Box<dyn BufRead + Send> {
    let mut bytes = BufReader::with_capacity(BUFFER_BYTES, reader);
    if bytes.fill_buf().is_ok_and(<[u8]>::is_ascii) {
        return Box::new(bytes);
    }
    let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes);
    Box::new(BufReader::with_capacity(BUFFER_BYTES, text))
}

fn read_line(text: &mut impl BufRead, is_first: bool) -> Result<Option<Vec<u8>>> {
    let mut line = Vec::new();
    if text.take(MAX_LINE_BYTES as u64 + 2).read_until(b'\n', &mut line)? == 0 {
        return Ok(None);
    }
    let has_lf = line.pop_if(|last| *last == b'\n').is_some();
    line.pop_if(|last| *last == b'\r');
    if is_first && !has_lf && line.contains(&b'\r') {
        return Err(Error::failed("the input has CR but no LF, so it may be one line or several")
            .hint("save it with LF or CRLF line ends"));
    }
    if line.len() > MAX_LINE_BYTES {
        return Err(Error::failed(format_args!("it is past the limit of {} MiB", MAX_LINE_BYTES >> 20))
            .hint("send binary data with --format chunks"));
    }
    Ok(Some(line))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn keys_and_values(text: &'static [u8]) -> Vec<(Option<Vec<u8>>, Vec<u8>)> {
        let drafts = Input::lines(String::new(), text, LineKey::Before("::".into())).drafts;
        drafts.map(|draft| draft.unwrap().1.record).map(|record| (record.key, record.value.unwrap())).collect()
    }

    #[test]
    fn text_reads_the_same_however_it_was_saved() {
        let clean = keys_and_values(b"a::b::c\n\xff\n");
        assert_eq!(clean, [(Some(b"a".into()), b"b::c".into()), (None, vec![0xff])]);
        assert_eq!(keys_and_values(b"\xef\xbb\xbfa::b::c\r\n\r\n \t\n\xff"), clean);
    }

    #[test]
    fn lines_that_end_in_cr_alone_are_not_taken_for_one() {
        let first = Input::lines(String::new(), &b"a\rb\r"[..], LineKey::None).drafts.next().unwrap();
        assert!(first.unwrap_err().to_string().contains("CR but no LF"));
        assert_eq!(keys_and_values(b"a\rb\n"), [(None, b"a\rb".into())]);
    }
}
