//! The second stage: packs of words to counts.

use std::ops::RangeInclusive;
use std::sync::Arc;

use super::Emit;
use super::engine::{Outbox, Stage, Work, Writer};
use super::pack::Unpacker;
use super::plan::{Plan, headers_bytes, too_long};
use super::table::{Entry, Table};
use super::word_map::WordMap;
use crate::batch::{Headers, Loss, OwnedRecord, Record, TopicPartition, now_ms};
use crate::kafka::Committed;
use crate::{At, ErrorKind, Result};

pub(super) struct Counter {
    plan: Arc<Plan>,
    input: TopicPartition,
    table: Table,
    /// The words that have changed since the last commit, end to end, and their lengths.
    changed: (Vec<u8>, Vec<usize>),
    /// With [`Emit::Latest`], the last pack of each changed word, if that had headers, and nothing else of it.
    last_packs: WordMap<Arc<OwnedRecord>>,
    output: Output,
    changelog: Outbox,
}

struct Output {
    outbox: Outbox,
    now_ms: i64,
    times: RangeInclusive<i64>,
}

impl Counter {
    pub fn new(plan: &Arc<Plan>, input: &TopicPartition) -> Self {
        Self {
            plan: Arc::clone(plan),
            input: input.clone(),
            table: Table::default(),
            changed: Default::default(),
            last_packs: WordMap::default(),
            output: Output { outbox: Outbox::new(&plan.output), now_ms: 0, times: 0..=0 },
            changelog: Outbox::new(&plan.changelog),
        }
    }

    async fn count(&mut self, pack: &Record<'_>, writer: &mut Writer) -> Result<()> {
        let counted = self.tally(pack, &mut writer.work)?;
        if self.plan.emit == Emit::Latest {
            let kept = (!pack.headers.is_empty()).then(|| Arc::new(Record { value: None, ..*pack }.into()));
            counted.iter().for_each(|(word, _)| self.keep_headers(word, kept.as_ref()));
            return Ok(());
        }
        self.output.read_clock();
        for (word, entry) in counted {
            self.output.push(word, entry, pack.headers);
            if self.output.outbox.is_heavy() {
                self.output.outbox.ship(writer).await?;
            }
        }
        Ok(())
    }

    /// Gives each word with its new count. In a loop of their own, the table's cache misses overlap.
    fn tally<'a>(&mut self, pack: &Record<'a>, work: &mut Work) -> Result<Vec<(&'a [u8], Entry)>> {
        let (mut words, mut counted) = (Unpacker::new(pack.value.unwrap_or_default())?, Vec::new());
        let max_word_bytes = self.plan.max_word_bytes.checked_sub(headers_bytes(pack.headers));
        while let Some((word, timestamp_ms)) = words.next()? {
            // The first stage checks this too, but a topic's limit may have been lowered since.
            if Some(word.len()) > max_word_bytes {
                work.pass_over(&self.input, pack, too_long(word));
            } else {
                counted.push((word, Entry { count: 0, timestamp_ms }));
            }
        }
        for (word, entry) in &mut counted {
            let is_first_change;
            (*entry, is_first_change) = self.table.add(word, entry.timestamp_ms);
            if is_first_change {
                self.changed.0.extend_from_slice(word);
                self.changed.1.push(word.len());
            }
        }
        work.items += counted.len() as u64;
        Ok(counted)
    }

    fn keep_headers(&mut self, word: &[u8], pack: Option<&Arc<OwnedRecord>>) {
        match pack {
            Some(pack) => self.last_packs.insert(word, Arc::clone(pack)),
            None => self.last_packs.remove(word),
        };
    }
}

impl Stage for Counter {
    fn restore(&mut self, record: &Record<'_>) -> Result<()> {
        self.table.apply(record, Entry::decode)
    }

    fn check(&self, position: Option<&Committed>) -> Result<()> {
        self.plan.bookmark.with_total(self.table.total()).check(&self.plan.application, position).at(&self.input)
    }

    async fn process(&mut self, pack: &Record<'_>, writer: &mut Writer) -> Result<()> {
        self.count(pack, writer).await.map_err(|error| match error.kind() {
            ErrorKind::Failed => self.plan.application.refusal(error.at(format_args!("offset {}", pack.offset))),
            _ => error,
        })
    }

    fn miss(&mut self, loss: &Loss) -> Result<()> {
        Err(self.plan.application.refusal(format_args!("words that were not yet counted are gone ({loss})")))
    }

    async fn flush(&mut self, writer: &mut Writer) -> Result<String> {
        let ((words, lengths), last_packs) = (std::mem::take(&mut self.changed), std::mem::take(&mut self.last_packs));
        let (mut words, mut buffer) = (words.as_slice(), Vec::new());
        self.output.read_clock();
        for length in lengths {
            let word = words.split_off(..length).unwrap_or_default();
            let Some(entry) = self.table.get(word) else { continue };
            log(&mut self.changelog, self.input.index, word, entry, self.output.now_ms);
            if self.plan.emit == Emit::Latest {
                let headers = last_packs.get(word).map(|pack| pack.as_record(&mut buffer).headers);
                self.output.push(word, entry, headers.unwrap_or_default());
            }
            for outbox in [&mut self.output.outbox, &mut self.changelog] {
                if outbox.is_heavy() {
                    outbox.ship(writer).await?;
                }
            }
        }
        self.output.outbox.ship(writer).await?;
        self.changelog.ship(writer).await?;
        self.table.start_round();
        self.plan.bookmark.with_total(self.table.total()).write()
    }
}

/// Adds a word's record to a changelog.
pub(super) fn log(changelog: &mut Outbox, partition: i32, word: &[u8], entry: Entry, now_ms: i64) {
    let value = entry.encode();
    changelog
        .push(partition, &Record { timestamp_ms: now_ms, key: Some(word), value: Some(&value), ..Record::default() });
}

impl Output {
    fn read_clock(&mut self) {
        self.now_ms = now_ms();
        self.times = self.outbox.outlet.times(self.now_ms);
    }

    #[inline]
    fn push(&mut self, word: &[u8], Entry { count, timestamp_ms }: Entry, headers: Headers<'_>) {
        // A time that the topic rejects would otherwise stop the count at that sentence for good.
        let timestamp_ms = if self.times.contains(&timestamp_ms) { timestamp_ms } else { self.now_ms };
        let value = count.to_be_bytes();
        let record = Record { offset: 0, timestamp_ms, key: Some(word), value: Some(&value), headers };
        self.outbox.push(self.outbox.outlet.partition_of(word), &record);
    }
}
