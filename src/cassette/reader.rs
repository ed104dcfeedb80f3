//! Reads a partition from any offset onwards.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};

use super::RecordedPartition;
use super::entry::Entry;
use super::files::explain;
use super::tree::{Cursor, Tree};
use crate::batch::{Batch, Chunk, TopicPartition};
use crate::{At, Result};

/// Small blocks lie in different packs, so one read is several requests.
const BLOCKS_PER_READ: usize = 64;
const BLOCKS_AT_ONCE: usize = 16;

/// A position in a recorded partition.
#[derive(Clone, Debug)]
pub(crate) struct PartitionReader {
    partition: Arc<RecordedPartition>,
    cursor: Cursor,
}

impl PartitionReader {
    pub fn new(partition: Arc<RecordedPartition>) -> Self {
        Self { cursor: partition.cursor(), partition }
    }

    pub fn seek(&mut self, offset: i64) {
        self.cursor.position = offset;
    }

    /// Moves past the next block, and those behind it that fit in `max_bytes`. Gives their size in memory and the work
    /// of reading them, so that several reads can be under way at once.
    pub async fn advance(
        &mut self,
        max_bytes: usize,
    ) -> Result<Option<(usize, impl Future<Output = Result<Chunk>> + Send + use<>)>> {
        let (mut blocks, mut bytes, partition) = (Vec::new(), 0, self.partition.partition().clone());
        while blocks.is_empty() || (blocks.len() < BLOCKS_PER_READ && bytes < max_bytes) {
            let position = self.cursor.position;
            let block = match self.cursor.next(|entry| entry.stats.records > 0).await {
                Ok(Some(block)) => block,
                Err(error) if blocks.is_empty() => return Err(explain(error.at(partition))),
                _ => {
                    self.cursor.position = position;
                    break;
                }
            };
            let size = block.stats.bytes.max(block.length.into()) as usize;
            if !blocks.is_empty() && bytes + size > max_bytes {
                self.cursor.position = position;
                break;
            }
            bytes += size;
            blocks.extend(block.clipped(&(position..i64::MAX)));
        }
        let (tree, next_offset) = (self.cursor.tree.clone(), self.cursor.position);
        Ok((!blocks.is_empty()).then_some((bytes, async move {
            let reads = stream::iter(blocks).map(|block| read(tree.clone(), partition.clone(), block));
            let batches = reads.buffered(BLOCKS_AT_ONCE).try_concat().await.map_err(explain)?;
            Ok(Chunk::new(partition, batches, next_offset))
        })))
    }
}

async fn read(tree: Tree, partition: TopicPartition, block: Entry) -> Result<Vec<Batch>> {
    let batches = tree.batches(&block).await;
    batches.at(format_args!("{partition}, offsets {} to {}", block.from, block.until - 1))
}
