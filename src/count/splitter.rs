//! The first stage: sentences to lists of words, each on the partition that counts them.

use std::sync::Arc;

use super::changelog::push_position;
use super::checkpoint::Checkpoint;
use super::engine::{Processor, TopicBuffer, TransactionWriter};
use super::topology::{Topology, headers_bytes, too_long};
use super::word_list::{self, ListNumber, WordList};
use crate::batch::{Headers, Loss, LossCause, MAX_BATCH_BYTES, Record, TopicPartition, now_ms};
use crate::kafka::Committed;
use crate::{Error, Result};

/// A list is closed at about this size.
const LIST_BYTES: usize = 16 << 10;
/// Each word carries a copy of its sentence's headers, and all the copies must fit in one transaction.
const MAX_COPIED_BYTES: usize = MAX_BATCH_BYTES;

pub(super) struct Splitter {
    topology: Arc<Topology>,
    input: TopicPartition,
    lower_case: String,
    lists: ListWriter,
}

/// A list has one set of headers: those of one sentence, or none, for any number of sentences.
struct ListWriter {
    /// By partition, up to the last that has words.
    lists: Vec<WordList>,
    /// The partitions whose lists have words.
    open: Vec<i32>,
    buffer: TopicBuffer,
    next: ListNumber,
}

impl Splitter {
    pub fn new(topology: &Arc<Topology>, input: &TopicPartition) -> Self {
        let lists = ListWriter {
            lists: Vec::new(),
            open: Vec::new(),
            buffer: TopicBuffer::new(&topology.repartition),
            next: ListNumber { input: input.index, number: 0 },
        };
        Self { topology: Arc::clone(topology), input: input.clone(), lower_case: String::new(), lists }
    }
}

impl Processor for Splitter {
    fn resume(&mut self, position: Option<&Committed>) -> Result<()> {
        self.lists.next.number = self.topology.checkpoint_of(&self.input, position)?.lists;
        Ok(())
    }

    async fn process(&mut self, record: &Record<'_>, writer: &mut TransactionWriter) -> Result<()> {
        let Some(sentence) = record.value else {
            writer.work.null_values += 1;
            return Ok(());
        };
        let Self { topology, lower_case, lists, .. } = self;
        let (split, headers) = (topology.checkpoint.split, record.headers);
        let carried_bytes = headers_bytes(headers);
        let max_word_bytes = topology.max_word_bytes.checked_sub(carried_bytes);
        if !headers.is_empty() {
            // Counting the words is seldom needed: lower case is at most three times as long.
            let too_many = |words: usize| words.saturating_mul(carried_bytes) > MAX_COPIED_BYTES;
            if max_word_bytes.is_none()
                || (too_many(3 * sentence.len()) && too_many(split.words(sentence, lower_case).count()))
            {
                let reason =
                    format!("a sentence whose {carried_bytes} bytes of headers are too many to give each word");
                writer.work.skip(record, reason);
                return Ok(());
            }
            lists.close_all(Headers::default());
        }
        let list_bytes = LIST_BYTES.min(max_word_bytes.unwrap_or(0));
        for word in split.words(sentence, lower_case) {
            if Some(word.len()) > max_word_bytes {
                writer.work.skip(record, too_long(word));
                continue;
            }
            lists.push(word, record, list_bytes);
            if lists.buffer.is_full() {
                writer.send([&mut lists.buffer]).await?;
            }
        }
        if !headers.is_empty() {
            lists.close_all(headers);
        }
        Ok(())
    }

    fn on_loss(&mut self, loss: &Loss) -> Result<()> {
        if loss.cause == LossCause::TopicGone {
            return Err(Error::failed(loss));
        }
        Ok(())
    }

    async fn flush(&mut self, offset: i64, writer: &mut TransactionWriter) -> Result<Committed> {
        self.lists.close_all(Headers::default());
        let checkpoint = Checkpoint { lists: self.lists.next.number, ..self.topology.checkpoint };
        let mut changelog = TopicBuffer::new(&self.topology.changelog);
        let position = push_position(&mut changelog, &self.input, offset, checkpoint)?;
        writer.send([&mut self.lists.buffer, &mut changelog]).await?;
        // An idle task holds no memory, however many there are and whatever it has seen.
        (self.lists.lists, self.lower_case) = Default::default();
        Ok(position)
    }
}

impl ListWriter {
    #[inline]
    fn push(&mut self, word: &[u8], sentence: &Record<'_>, list_bytes: usize) {
        let partition = self.buffer.topic.partition_of(word);
        let index = partition as usize;
        if index >= self.lists.len() {
            self.lists.resize_with(index + 1, WordList::default);
        }
        match self.lists[index].bytes().len() {
            0 => self.open.push(partition),
            size if size + word.len() + word_list::OVERHEAD_BYTES > list_bytes => {
                self.close(partition, sentence.headers)
            }
            _ => {}
        }
        self.lists[index].push(word, sentence.timestamp_ms);
    }

    fn close_all(&mut self, headers: Headers<'_>) {
        while let Some(partition) = self.open.pop() {
            self.close(partition, headers);
        }
    }

    fn close(&mut self, partition: i32, headers: Headers<'_>) {
        let (list, key) = (&mut self.lists[partition as usize], self.next.take_key());
        let record = Record { timestamp_ms: now_ms(), key: Some(&key), value: Some(list.bytes()), headers, offset: 0 };
        self.buffer.push(partition, &record);
        list.clear();
    }
}
