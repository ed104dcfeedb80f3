//! Finds how much of an unsealed segment is whole.

use bytes::Bytes;

use super::documents::{Segment, SegmentBlock};
use super::listing::Kind;
use crate::Result;
use crate::batch::{Batch, crc32c};
use crate::cassette::entry::{BLOCK_BYTES, MAX_BLOCK_BYTES, batches_in};
use crate::cassette::{Stats, Store};

/// What lies at the front of some bytes of a segment.
enum Front {
    Block(Vec<Batch>, usize),
    CutShort,
    Damaged,
}

/// The blocks up to the first that is cut short or damaged, and the last one's leader epoch. After a power cut,
/// anything may follow them.
pub(super) async fn scan(
    store: &Store,
    key: &str,
    kind: Kind,
    file_length: u64,
    from: i64,
) -> Result<(Segment, Option<i32>)> {
    let mut segment = Segment { zstd: kind == Kind::ZstdLog, ..Segment::default() };
    let (mut bytes, mut next_offset, mut leader_epoch) = (Bytes::new(), from, None);
    loop {
        match if segment.zstd { first_frame(&bytes) } else { first_batches(&bytes) } {
            Front::Block(batches, length) if in_order(&batches, &mut next_offset) => {
                let (position, checksum) = (segment.length, crc32c(&bytes.split_to(length)));
                let stats = Stats::of(&batches, &mut segment.traffic);
                segment.blocks.push(SegmentBlock {
                    until: next_offset,
                    position,
                    length: length as u32,
                    checksum,
                    stats,
                });
                segment.length += length as u64;
                leader_epoch = batches.last().and_then(Batch::leader_epoch);
            }
            Front::CutShort if bytes.len() <= MAX_BLOCK_BYTES => {
                let end = file_length.min(segment.length + (2 * bytes.len().max(BLOCK_BYTES)) as u64);
                if end == segment.length + bytes.len() as u64 {
                    return Ok((segment, leader_epoch));
                }
                bytes = store.read_range(key, segment.length..end).await?;
            }
            _ => {
                tracing::warn!("{} was never sealed, and is damaged from byte {} on", store.show(key), segment.length);
                return Ok((segment, leader_epoch));
            }
        }
    }
}

fn first_frame(bytes: &Bytes) -> Front {
    match zstd::zstd_safe::find_frame_compressed_size(bytes) {
        Ok(length) if length > 0 => match batches_in(bytes.slice(..length), true) {
            Ok(batches) => Front::Block(batches, length),
            Err(_) => Front::Damaged,
        },
        _ => Front::CutShort,
    }
}

fn first_batches(bytes: &Bytes) -> Front {
    let (mut rest, mut batches) = (bytes.clone(), Vec::new());
    while bytes.len() - rest.len() < BLOCK_BYTES {
        match Batch::split_from(&mut rest) {
            Ok(Some(batch)) => batches.push(batch),
            Ok(None) if batches.is_empty() => return Front::CutShort,
            Err(_) if batches.is_empty() => return Front::Damaged,
            _ => break,
        }
    }
    Front::Block(batches, bytes.len() - rest.len())
}

/// Offsets lie outside a batch's checksum.
fn in_order(batches: &[Batch], next_offset: &mut i64) -> bool {
    let follows = |batch: &Batch| std::mem::replace(next_offset, batch.offsets().end) <= batch.offsets().start;
    !batches.is_empty() && batches.iter().all(follows)
}
