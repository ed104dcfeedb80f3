//! Records from a user's file or pipe.

use std::io::{BufRead, BufReader, Cursor, Read};

use encoding_rs_io::DecodeReaderBytesBuilder;

use super::{InputRecord, avro, jsonl};
use crate::batch::MAX_BATCH_BYTES;
use crate::{At, Error, Parameter, Result};

const MAX_LINE_BYTES: usize = MAX_BATCH_BYTES;
const MAX_DOCUMENT_BYTES: usize = 64 << 20;
const BUFFER_BYTES: usize = 256 << 10;

/// A line and its number.
type Line = (u64, Vec<u8>);

/// Records, each with its number in its file, counted from 1. Reading may block.
pub type InputRecords = Box<dyn Iterator<Item = Result<(u64, InputRecord)>> + Send>;

/// Records to send, and how a message should place one of them.
pub struct Input {
    /// The file's name.
    pub name: String,
    /// What the numbers count, such as `line`.
    pub unit: &'static str,
    /// The records.
    pub records: InputRecords,
}

impl Input {
    /// A record for each line that is not blank. The key is what comes before the first `separator`.
    pub fn lines(name: String, reader: impl Read + Send + 'static, separator: Option<Vec<u8>>) -> Self {
        let records = numbered_lines(reader).map(move |line| {
            let (number, mut value) = line?;
            let key = separator.as_deref().map(|separator| take_key(&mut value, separator)).transpose();
            Ok((number, InputRecord::new(key.at(format_args!("line {number}"))?, value)))
        });
        Self { name, unit: "line", records: Box::new(records) }
    }

    /// A record for each line of JSON. It also takes an array of records, or records that span several lines.
    pub fn json_lines(name: String, reader: impl Read + Send + 'static) -> Self {
        let objects = std::iter::once_with(|| {
            let mut lines = numbered_lines(reader).peekable();
            let first = lines.peek().and_then(|line| Some(line.as_ref().ok()?.1.trim_ascii()));
            let objects = if matches!(first, Some([b'[', ..] | [b'{'])) { objects_in(&mut lines) } else { Vec::new() };
            objects.into_iter().chain(lines)
        });
        let records = objects.flatten().map(|line| {
            let (number, line) = line?;
            Ok((number, jsonl::read(&line).at(format_args!("line {number}"))?))
        });
        Self { name, unit: "line", records: Box::new(records) }
    }

    /// The records of an Avro container file.
    pub fn avro(name: String, reader: impl Read + Send + 'static) -> Self {
        let records = numbered("record", || avro::Decoder::new(reader), |decoder, _| decoder.read());
        Self { name, unit: "record", records: Box::new(records) }
    }

    /// A record for each `chunk_bytes` of the input, whatever it holds.
    pub fn chunks(name: String, reader: impl Read + Send + 'static, chunk_bytes: usize) -> Self {
        let records = numbered(
            "chunk",
            || Ok(BufReader::with_capacity(BUFFER_BYTES, reader)),
            move |reader, _| {
                let mut value = Vec::new();
                let length = reader.take(chunk_bytes as u64).read_to_end(&mut value)?;
                Ok((length > 0).then(|| InputRecord::new(None, value)))
            },
        );
        Self { name, unit: "chunk", records: Box::new(records) }
    }
}

/// The objects in a whole JSON text, each with the number of the line that it starts on.
fn objects_in(lines: impl Iterator<Item = Result<Line>>) -> Vec<Result<Line>> {
    let (mut text, mut last) = (Vec::new(), 1);
    for line in lines {
        let (number, line) = match line {
            Ok(line) if text.len() <= MAX_DOCUMENT_BYTES => line,
            Ok(_) => {
                let problem = format!("JSON that is not one record a line may have {} MiB", MAX_DOCUMENT_BYTES >> 20);
                return vec![Err(Error::failed(problem).hint("convert it with `jq -c '.[]'`"))];
            }
            Err(error) => return vec![Err(error)],
        };
        text.extend((last..number).map(|_| b'\n').chain(line));
        last = number;
    }
    let (mut number, mut position) = (1, 0);
    let numbered = |object: &str| {
        let start = object.as_ptr().addr() - text.as_ptr().addr();
        number += memchr::memchr_iter(b'\n', &text[std::mem::replace(&mut position, start)..start]).count() as u64;
        Ok((number, object.into()))
    };
    jsonl::split_document(&text)
        .map_or_else(|error| vec![Err(error)], |objects| objects.into_iter().map(numbered).collect())
}

fn take_key(line: &mut Vec<u8>, separator: &[u8]) -> Result<Vec<u8>> {
    let missing = || Error::failed(format_args!("it has no key separator \"{}\"", separator.escape_ascii()));
    let length = memchr::memmem::find(line, separator).ok_or_else(missing)?;
    Ok(line.drain(..length + separator.len()).take(length).collect())
}

/// Numbers what `next` reads. `open` may block too, so it is left to the first read.
fn numbered<R, T>(
    unit: &'static str,
    open: impl FnOnce() -> Result<R>,
    next: impl Fn(&mut R, u64) -> Result<Option<T>> + Copy,
) -> impl Iterator<Item = Result<(u64, T)>> {
    std::iter::once_with(open).flat_map(move |mut opened| {
        (1..).map_while(move |number| match &mut opened {
            Ok(reader) => {
                next(reader, number).at(format_args!("{unit} {number}")).map(|item| Some((number, item?))).transpose()
            }
            Err(error) => (number == 1).then(|| Err(error.clone())),
        })
    })
}

/// The lines that are not blank, without a byte order mark or their ends.
fn numbered_lines(reader: impl Read) -> impl Iterator<Item = Result<Line>> {
    let lines = numbered("line", || decoded(reader), |text, number| read_line(text, number == 1));
    lines.filter(|line| !line.as_ref().is_ok_and(|(_, line)| line.trim_ascii().is_empty()))
}

fn decoded(mut reader: impl Read) -> Result<impl BufRead> {
    // The decoder waits for three bytes, which a typed line of one letter has only if it ends in CRLF.
    let mut start = Vec::new();
    reader.by_ref().take(2).read_to_end(&mut start)?;
    if let [letter, b'\n'] = start[..] {
        start = vec![letter, b'\r', b'\n'];
    }
    let text =
        DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(Cursor::new(start).chain(reader));
    Ok(BufReader::with_capacity(BUFFER_BYTES, text))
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
            .hint_with("send binary data", Parameter::Format("chunks")));
    }
    Ok(Some(line))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn keys_and_values(text: &'static [u8]) -> Vec<(Option<Vec<u8>>, Vec<u8>)> {
        let records = Input::lines(String::new(), text, Some(b"::".into())).records;
        records.map(|input| input.unwrap().1.record).map(|record| (record.key, record.value.unwrap())).collect()
    }

    #[test]
    fn text_reads_the_same_however_it_was_saved() {
        let clean = keys_and_values(b"a::b::c\n::\xff\n");
        assert_eq!(clean, [(Some(b"a".into()), b"b::c".into()), (Some(vec![]), vec![0xff])]);
        assert_eq!(keys_and_values(b"\xef\xbb\xbfa::b::c\r\n\r\n \t\n::\xff"), clean);
    }

    #[test]
    fn lines_that_end_in_cr_alone_are_not_taken_for_one() {
        let first = Input::lines(String::new(), &b"a\rb\r"[..], None).records.next().unwrap();
        assert!(first.unwrap_err().to_string().contains("CR but no LF"));
        assert_eq!(keys_and_values(b"k::a\rb\n"), [(Some(b"k".into()), b"a\rb".into())]);
    }
}
