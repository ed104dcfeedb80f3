//! Picks the committed data out of a stretch of log, by the batches' headers alone.

use std::collections::HashSet;

use bytes::Bytes;

use crate::Result;
use crate::batch::{Batch, Chunk};

/// An aborted transaction: its first offset, and its producer's id.
pub(super) type Aborted = (i64, i64);

/// Adds the log's whole batches to the chunk, apart from markers and aborted data, and moves it past all of them.
/// Gives the first offset of the first stretch from which compaction has taken a record.
pub(super) fn read_committed(mut log: Bytes, mut aborted: Vec<Aborted>, chunk: &mut Chunk) -> Result<Option<i64>> {
    aborted.sort_unstable();
    let mut upcoming = aborted.into_iter().peekable();
    let (mut aborting, mut first_gap) = (HashSet::new(), None);
    while let Some(batch) = Batch::split_from(&mut log)? {
        let end = batch.offsets().end;
        while let Some((_, producer_id)) = upcoming.next_if(|(first_offset, _)| *first_offset < end) {
            aborting.insert(producer_id);
        }
        if end > chunk.next_offset {
            let start = batch.offsets().start;
            if start > chunk.next_offset || i64::from(batch.record_count()) < end - start {
                first_gap.get_or_insert(chunk.next_offset);
            }
            chunk.next_offset = end;
            chunk.leader_epoch = batch.leader_epoch();
        }
        if batch.is_control() {
            aborting.remove(&batch.producer_id());
        } else if !(batch.is_transactional() && aborting.contains(&batch.producer_id())) {
            chunk.batches.push(batch);
        }
    }
    Ok(first_gap)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::batch::testing::{numbered_batch, records_of};
    use crate::batch::{Codec, TopicPartition};

    #[test]
    fn markers_and_aborted_batches_are_passed_over() {
        let (plain, data, marker) = (0, 1 << 4, 3 << 4);
        let kinds = [(data, 7), (data, 8), (plain, -1), (data, 7), (marker, 7), (data, 7), (marker, 8), (marker, 7)];
        let mut log = Vec::new();
        for (offset, (bits, producer_id)) in (10..).zip(kinds) {
            log.extend_from_slice(numbered_batch([offset], Codec::None).with_attributes(bits, producer_id).bytes());
        }
        log.extend_from_slice(&numbered_batch([18], Codec::None).bytes()[..70]);

        let mut chunk = Chunk::new(TopicPartition::new("t", 0), Vec::new(), 10);
        assert_eq!(read_committed(log.into(), vec![(4, 7)], &mut chunk).unwrap(), None);
        let offsets: Vec<_> = records_of(&chunk.batches).iter().map(|record| record.offset).collect();
        assert_eq!((offsets, chunk.next_offset), (vec![11, 12, 15], 18));
    }
}
