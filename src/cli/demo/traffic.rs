//! The demo's records, and their rhythm.

use std::path::Path;

use ktape::batch::{OwnedRecord, now_ms};
use ktape::formats::{Input, InputRecord};
use ktape::{At, Error, Result};

/// The embedded cluster keeps 5 MiB a partition, so only so much of a file is used.
const MAX_LINES: usize = 2000;
const MAX_LINE_BYTES: usize = 1500;
const LEAST_RECORDS: usize = 600;
/// Each phase's start and length in milliseconds, and its share of the records in percent.
const PHASES: [(usize, usize, usize); 4] = [(0, 1500, 12), (1500, 600, 18), (2100, 700, 58), (4400, 1600, 12)];
const LENGTH_MS: i64 = 6000;

/// The start of a file, or else made-up orders.
pub fn lines(file: Option<&Path>) -> Result<Vec<Vec<u8>>> {
    let Some(file) = file else { return Ok(made_up()) };
    let (name, reader) = crate::cli::send::open(Some(file))?;
    let records = Input::lines(name.clone(), reader, None).records.take(MAX_LINES);
    let lines = records.map(|input| Ok(input?.1.record.value.into_iter().flatten().take(MAX_LINE_BYTES).collect()));
    let lines = lines.collect::<Result<Vec<_>>>().at(&name)?;
    if lines.is_empty() { Err(Error::failed("the file has no lines to send").at(name)) } else { Ok(lines) }
}

fn made_up() -> Vec<Vec<u8>> {
    const COLOURS: [&str; 4] = ["blue", "red", "green", "amber"];
    const GOODS: [&str; 5] = ["shirt", "hat", "scarf", "coat", "umbrella"];
    let mut random = fastrand::Rng::with_seed(7);
    // The lesser of two draws favours the first words, as real orders do.
    let mut pick = |words: &[&'static str]| words[random.usize(..words.len()).min(random.usize(..words.len()))];
    (0..LEAST_RECORDS).map(|_| format!("{} {}", pick(&COLOURS), pick(&GOODS)).into()).collect()
}

/// The lines as traffic that has just ended, repeated if there are too few to show a rhythm.
pub fn shaped(lines: Vec<Vec<u8>>) -> Input {
    let (start_ms, count) = (now_ms() - LENGTH_MS, lines.len().max(LEAST_RECORDS));
    let times = PHASES.into_iter().flat_map(move |(from_ms, length_ms, percent)| {
        let records = (count * percent).div_ceil(100);
        (0..records).map(move |number| start_ms + (from_ms + length_ms * number / records) as i64)
    });
    let records = (1..).zip(times.take(count).zip(lines.into_iter().cycle())).map(|(number, (time_ms, value))| {
        let key = Some(format!("order-{number}").into());
        let record = OwnedRecord { key, value: Some(value), ..OwnedRecord::default() };
        Ok((number, InputRecord { timestamp_ms: Some(time_ms), record, ..InputRecord::default() }))
    });
    Input { name: "the demo's traffic".to_owned(), unit: "record", records: Box::new(records) }
}
