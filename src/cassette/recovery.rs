//! Finds how much of an unsealed segment is whole.

use bytes::Bytes;

use super::Store;
use super::layout::Kind;
use super::seal::{BLOCK_BYTES, Contents, MAX_BLOCK_BYTES};
use super::segment::Encoding;
use crate::Result;
use crate::batch::{Batch, crc32c};

/// What lies at the front of some bytes of a segment.
enum Front {
    Block(Vec<Batch>, usize),
    CutShort,
    Damaged,
}

/// Lists the blocks up to the first that is cut short or damaged. After a power cut, anything may follow them.
pub(super) async fn scan(store: &Store, key: &str, kind: Kind, file_length: u64, from: i64) -> Result<Contents> {
    let mut contents = Contents { zstd: kind == Kind::ZstdLog, ..Contents::default() };
    let (mut bytes, mut next_offset) = (Bytes::new(), from);
    loop {
        match if contents.zstd { first_frame(&bytes) } else { first_batches(&bytes) } {
            Front::Block(batches, length) if in_order(&batches, &mut next_offset) => {
                if contents.blocks.is_empty() {
                    contents.note_headers(&batches);
                }
                contents.push(&batches, length as u64, crc32c(&bytes.split_to(length)));
            }
            Front::CutShort if bytes.len() <= MAX_BLOCK_BYTES => {
                let end = file_length.min(contents.length + (2 * bytes.len().max(BLOCK_BYTES)) as u64);
                if end == contents.length + bytes.len() as u64 {
                    return Ok(contents);
                }
                bytes = store.read_range(key, contents.length..end).await?;
            }
            _ => {
                tracing::warn!("{} was never sealed, and is damaged from byte {} on", store.show(key), contents.length);
                return Ok(contents);
            }
        }
    }
}

fn first_frame(bytes: &Bytes) -> Front {
    match zstd::zstd_safe::find_frame_compressed_size(bytes) {
        Ok(length) if length > 0 => match Encoding::Zstd.decode(bytes.slice(..length)) {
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
