//! The second stage: lists of words to counts.

use std::ops::RangeInclusive;
use std::sync::Arc;

use super::Emit;
use super::changelog::{push_position, push_word};
use super::checkpoint::Checkpoint;
use super::engine::{Processor, TopicBuffer, TransactionWriter, WorkDone};
use super::table::{CountTable, WordState};
use super::topology::{Topology, headers_bytes, too_long};
use super::word_list::WordListReader;
use super::word_map::WordMap;
use crate::batch::{Headers, Loss, OwnedRecord, Record, TopicPartition, now_ms};
use crate::kafka::Committed;
use crate::{At, ErrorKind, Result};

pub(super) struct WordCounter {
    topology: Arc<Topology>,
    input: TopicPartition,
    table: CountTable,
    /// How many numbered lists it has counted.
    lists: i64,
    /// The words that have changed since the last commit, end to end, and their lengths.
    changed: (Vec<u8>, Vec<usize>),
    /// With [`Emit::Latest`], the last list of each changed word, if that had headers, and nothing else of it.
    last_lists: WordMap<Arc<OwnedRecord>>,
    output: CountOutput,
    changelog: TopicBuffer,
}

struct CountOutput {
    buffer: TopicBuffer,
    now_ms: i64,
    times: RangeInclusive<i64>,
}

impl WordCounter {
    pub fn new(topology: &Arc<Topology>, input: &TopicPartition) -> Self {
        Self {
            topology: Arc::clone(topology),
            input: input.clone(),
            table: CountTable::default(),
            lists: 0,
            changed: Default::default(),
            last_lists: WordMap::default(),
            output: CountOutput { buffer: TopicBuffer::new(&topology.output), now_ms: 0, times: 0..=0 },
            changelog: TopicBuffer::new(&topology.changelog),
        }
    }

    async fn count(&mut self, list: &Record<'_>, writer: &mut TransactionWriter) -> Result<()> {
        self.lists += i64::from(list.key.is_some());
        let counted = self.add_words(list, &mut writer.work)?;
        if self.topology.emit == Emit::Latest {
            let kept = (!list.headers.is_empty()).then(|| Arc::new(Record { value: None, ..*list }.into()));
            counted.iter().for_each(|(word, _)| self.keep_headers(word, kept.as_ref()));
            return Ok(());
        }
        self.output.read_clock();
        for (word, state) in counted {
            self.output.push(word, state, list.headers);
            if self.output.buffer.is_full() {
                writer.send([&mut self.output.buffer]).await?;
            }
        }
        Ok(())
    }

    /// Gives each word with its new count. In a loop of their own, the table's cache misses overlap.
    fn add_words<'a>(&mut self, list: &Record<'a>, work: &mut WorkDone) -> Result<Vec<(&'a [u8], WordState)>> {
        let (mut words, mut counted) = (WordListReader::new(list.value.unwrap_or_default())?, Vec::new());
        let max_word_bytes = self.topology.max_word_bytes.checked_sub(headers_bytes(list.headers));
        while let Some((word, timestamp_ms)) = words.next()? {
            // The first stage checks this too, but a topic's limit may have been lowered since.
            if Some(word.len()) > max_word_bytes {
                work.skip(list, too_long(word));
            } else {
                counted.push((word, WordState { count: 0, timestamp_ms }));
            }
        }
        for (word, state) in &mut counted {
            let is_first_change;
            (*state, is_first_change) = self.table.add(word, state.timestamp_ms);
            if is_first_change {
                self.changed.0.extend_from_slice(word);
                self.changed.1.push(word.len());
            }
        }
        work.items += counted.len() as u64;
        Ok(counted)
    }

    fn keep_headers(&mut self, word: &[u8], list: Option<&Arc<OwnedRecord>>) {
        match list {
            Some(list) => self.last_lists.insert(word, Arc::clone(list)),
            None => self.last_lists.remove(word),
        };
    }
}

impl Processor for WordCounter {
    fn restore(&mut self, record: &Record<'_>) -> Result<()> {
        self.table.apply(record, WordState::decode)
    }

    fn resume(&mut self, position: Option<&Committed>) -> Result<()> {
        let checkpoint = self.topology.checkpoint_of(&self.input, position)?;
        self.lists = checkpoint.lists;
        checkpoint.check_total(&self.topology.application, self.table.total()).at(&self.input)
    }

    async fn process(&mut self, list: &Record<'_>, writer: &mut TransactionWriter) -> Result<()> {
        self.count(list, writer).await.map_err(|error| match error.kind() {
            ErrorKind::Failed => self.topology.application.refusal(error.at(format_args!("offset {}", list.offset))),
            _ => error,
        })
    }

    fn on_loss(&mut self, loss: &Loss) -> Result<()> {
        Err(self.topology.application.refusal(format_args!("words that were not yet counted are gone ({loss})")))
    }

    async fn flush(&mut self, offset: i64, writer: &mut TransactionWriter) -> Result<Committed> {
        let ((words, lengths), last_lists) = (std::mem::take(&mut self.changed), std::mem::take(&mut self.last_lists));
        let (mut words, mut scratch) = (words.as_slice(), Vec::new());
        self.output.read_clock();
        for length in lengths {
            let word = words.split_off(..length).unwrap_or_default();
            let Some(state) = self.table.get(word) else { continue };
            push_word(&mut self.changelog, self.input.index, word, state, self.output.now_ms);
            if self.topology.emit == Emit::Latest {
                let headers = last_lists.get(word).map(|list| list.as_record(&mut scratch).headers);
                self.output.push(word, state, headers.unwrap_or_default());
            }
            if self.output.buffer.is_full() || self.changelog.is_full() {
                writer.send([&mut self.output.buffer, &mut self.changelog]).await?;
            }
        }
        let checkpoint = Checkpoint { total: self.table.total(), lists: self.lists, ..self.topology.checkpoint };
        let position = push_position(&mut self.changelog, &self.input, offset, checkpoint)?;
        writer.send([&mut self.output.buffer, &mut self.changelog]).await?;
        self.table.start_round();
        Ok(position)
    }
}

impl CountOutput {
    fn read_clock(&mut self) {
        self.now_ms = now_ms();
        self.times = self.buffer.topic.times(self.now_ms);
    }

    #[inline]
    fn push(&mut self, word: &[u8], WordState { count, timestamp_ms }: WordState, headers: Headers<'_>) {
        // A time that the topic rejects would otherwise stop the count at that sentence for good.
        let timestamp_ms = if self.times.contains(&timestamp_ms) { timestamp_ms } else { self.now_ms };
        let value = count.to_be_bytes();
        let record = Record { offset: 0, timestamp_ms, key: Some(word), value: Some(&value), headers };
        self.buffer.push(self.buffer.topic.partition_of(word), &record);
    }
}
