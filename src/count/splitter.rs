//! The first stage: sentences to packs of words, each on the partition that counts them.

use std::sync::Arc;

use super::engine::{Outbox, Stage, Writer};
use super::pack::{self, Pack};
use super::plan::{Plan, headers_bytes, too_long};
use crate::batch::{Headers, Loss, LossCause, MAX_BATCH_BYTES, Record, TopicPartition, now_ms};
use crate::kafka::Committed;
use crate::{At, Error, Result};

/// A pack is closed at about this size.
const PACK_BYTES: usize = 16 << 10;
/// Each word carries a copy of its sentence's headers, and all the copies must fit in one transaction.
const MAX_COPIED_BYTES: usize = MAX_BATCH_BYTES;

pub(super) struct Splitter {
    plan: Arc<Plan>,
    input: TopicPartition,
    lower_case: String,
    packer: Packer,
}

/// A pack has one set of headers: those of one sentence, or none, for any number of sentences.
struct Packer {
    /// By partition, up to the last that has words.
    packs: Vec<Pack>,
    /// The partitions whose packs have words.
    open: Vec<i32>,
    outbox: Outbox,
}

impl Splitter {
    pub fn new(plan: &Arc<Plan>, input: &TopicPartition) -> Self {
        let packer = Packer { packs: Vec::new(), open: Vec::new(), outbox: Outbox::new(&plan.repartition) };
        Self { plan: Arc::clone(plan), input: input.clone(), lower_case: String::new(), packer }
    }
}

impl Stage for Splitter {
    fn check(&self, position: Option<&Committed>) -> Result<()> {
        let was_added = position.is_none() && self.input.index >= self.plan.bookmark.partitions;
        if was_added { Ok(()) } else { self.plan.bookmark.check(&self.plan.application, position).at(&self.input) }
    }

    async fn process(&mut self, record: &Record<'_>, writer: &mut Writer) -> Result<()> {
        let Some(sentence) = record.value else {
            writer.work.blanks += 1;
            return Ok(());
        };
        let Self { plan, input, lower_case, packer } = self;
        let (split, headers) = (plan.bookmark.split, record.headers);
        let carried_bytes = headers_bytes(headers);
        let max_word_bytes = plan.max_word_bytes.checked_sub(carried_bytes);
        if !headers.is_empty() {
            // Counting the words is seldom needed: lower case is at most three times as long.
            let too_many = |words: usize| words.saturating_mul(carried_bytes) > MAX_COPIED_BYTES;
            if max_word_bytes.is_none()
                || (too_many(3 * sentence.len()) && too_many(split.words(sentence, lower_case).count()))
            {
                let reason =
                    format!("a sentence whose {carried_bytes} bytes of headers are too many to give each word");
                writer.work.pass_over(input, record, reason);
                return Ok(());
            }
            packer.close_all(Headers::default());
        }
        let pack_bytes = PACK_BYTES.min(max_word_bytes.unwrap_or(0));
        for word in split.words(sentence, lower_case) {
            if Some(word.len()) > max_word_bytes {
                writer.work.pass_over(input, record, too_long(word));
                continue;
            }
            packer.push(word, record, pack_bytes);
            if packer.outbox.is_heavy() {
                packer.outbox.ship(writer).await?;
            }
        }
        if !headers.is_empty() {
            packer.close_all(headers);
        }
        Ok(())
    }

    fn miss(&mut self, loss: &Loss) -> Result<()> {
        if loss.cause == LossCause::TopicGone {
            return Err(Error::failed(loss));
        }
        tracing::warn!("{}, {loss}", self.input);
        Ok(())
    }

    async fn flush(&mut self, writer: &mut Writer) -> Result<String> {
        self.packer.close_all(Headers::default());
        self.packer.outbox.ship(writer).await?;
        // An idle task holds no memory, however many there are and whatever it has seen.
        (self.packer.packs, self.lower_case) = Default::default();
        self.plan.bookmark.write()
    }
}

impl Packer {
    #[inline]
    fn push(&mut self, word: &[u8], sentence: &Record<'_>, pack_bytes: usize) {
        let partition = self.outbox.outlet.partition_of(word);
        let index = partition as usize;
        if index >= self.packs.len() {
            self.packs.resize_with(index + 1, Pack::default);
        }
        match self.packs[index].bytes().len() {
            0 => self.open.push(partition),
            size if size + word.len() + pack::OVERHEAD_BYTES > pack_bytes => self.close(partition, sentence.headers),
            _ => {}
        }
        self.packs[index].push(word, sentence.timestamp_ms);
    }

    fn close_all(&mut self, headers: Headers<'_>) {
        while let Some(partition) = self.open.pop() {
            self.close(partition, headers);
        }
    }

    fn close(&mut self, partition: i32, headers: Headers<'_>) {
        let pack = &mut self.packs[partition as usize];
        let record = Record { timestamp_ms: now_ms(), value: Some(pack.bytes()), headers, ..Record::default() };
        self.outbox.push(partition, &record);
        pack.clear();
    }
}
