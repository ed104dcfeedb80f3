//! Reads a track from any offset onwards.

use std::sync::Arc;

use super::RecordedPartition;
use super::seal::Block;
use crate::Result;
use crate::batch::Chunk;

/// A place on a track.
#[derive(Clone, Debug)]
pub(crate) struct PartitionReader {
    track: Arc<RecordedPartition>,
    position: i64,
    /// The number of the segment last read, and its blocks.
    loaded: Option<(usize, Arc<[Block]>)>,
}

impl PartitionReader {
    pub fn new(track: Arc<RecordedPartition>) -> Self {
        Self { position: track.offsets.start, track, loaded: None }
    }

    pub fn seek(&mut self, offset: i64) {
        self.position = offset;
    }

    /// Moves past the next block, and those behind it that fit in `max_bytes`. Gives their size, and the work of reading them,
    /// so that several reads can be under way at once.
    pub async fn advance(
        &mut self,
        max_bytes: usize,
    ) -> Result<Option<(usize, impl Future<Output = Result<Chunk>> + Send + use<>)>> {
        let number = self.track.segments.partition_point(|segment| segment.offsets.end <= self.position);
        let Some(segment) = self.track.segments.get(number) else { return Ok(None) };
        let blocks = match self.loaded.take().filter(|(loaded, _)| *loaded == number) {
            Some((_, blocks)) => blocks,
            None => segment.blocks(&self.track.place).await?,
        };
        let ahead = &blocks[blocks.partition_point(|block| block.until <= self.position)..];
        let sizes = ahead.iter().scan(0, |sum, block| {
            *sum += block.stats.bytes.max(block.length);
            Some(*sum)
        });
        let count = sizes.take_while(|sum| *sum <= max_bytes as u64).count().max(1).min(ahead.len());
        let until = if count == ahead.len() { segment.offsets.end } else { ahead[count - 1].until };
        let offsets = self.position.max(segment.offsets.start)..until;
        let (track, chosen) = (Arc::clone(&self.track), ahead[..count].to_vec());
        (self.position, self.loaded) = (until, Some((number, blocks)));
        let bytes: u64 = chosen.iter().map(|block| block.stats.bytes.max(block.length)).sum();
        Ok(Some((bytes as usize, async move {
            let batches = track.segments[number].read(&track.place, &chosen, &offsets).await?;
            Ok(Chunk::new(track.partition().clone(), batches, until))
        })))
    }
}
