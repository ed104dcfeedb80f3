//! Cuts one partition's batches into blocks and segments.
//!
//! Each job takes the open file from the job before it. So blocks are compressed side by side, yet written in order,
//! and nothing is written or sealed after a failure.

use bytes::Bytes;
use tokio::task::JoinHandle;

use super::pipeline::Pipeline;
use crate::Result;
use crate::batch::{Batch, Chunk, Codec, Loss, crc32c_of, trim, zstd_compress};
use crate::cassette::documents;
use crate::cassette::layout::{Kind, Stem};
use crate::cassette::seal::{BLOCK_BYTES, Contents, Seal};
use crate::cassette::segment::Place;
use crate::cassette::store::Upload;

/// Bounds a seal's size, and what must be scanned after a crash.
const BLOCKS_PER_SEGMENT: usize = 128;
/// A compressed batch below this is mostly header, and has had too little to learn from.
const TINY_BATCH_BYTES: usize = 1 << 10;

struct OpenFile {
    upload: Upload,
    contents: Contents,
}

pub(super) struct Lane {
    place: Place,
    /// Names the segment being written, whose range starts where the last seal ended.
    stem: Stem,
    next_offset: i64,
    leader_epoch: Option<i32>,
    losses: Vec<Loss>,
    /// Batches that wait for enough others to make a block.
    held: Vec<Batch>,
    held_bytes: usize,
    /// The size of the batches that the next seal will cover.
    unsealed_bytes: usize,
    blocks: usize,
    zstd: bool,
    last_job: Option<JoinHandle<Result<Option<OpenFile>>>>,
}

impl Lane {
    pub fn new(place: Place, stem: Stem) -> Self {
        let (next_offset, losses, held) = (stem.offset, Vec::new(), Vec::new());
        Self {
            place,
            stem,
            next_offset,
            leader_epoch: None,
            losses,
            held,
            held_bytes: 0,
            unsealed_bytes: 0,
            blocks: 0,
            zstd: false,
            last_job: None,
        }
    }

    /// Where the last seal that was started ends.
    pub fn sealed_until(&self) -> i64 {
        self.stem.offset
    }

    /// At most so much stays in memory until the next seal, for want of a file to append to.
    pub fn buffered_bytes(&self) -> usize {
        if self.place.store.is_bucket() { self.unsealed_bytes } else { 0 }
    }

    /// Less than `hold_bytes` may be held back for the next call.
    pub async fn append(&mut self, chunk: Chunk, hold_bytes: usize, pipeline: &Pipeline) -> Result<()> {
        let mut copied = self.held.len();
        for batch in chunk.batches {
            // After a truncation the source repeats offsets, and the tape cannot.
            let Some(batch) = trim(batch, &(self.next_offset..i64::MAX))? else { continue };
            if !self.held.is_empty() && self.held_bytes + batch.size() > BLOCK_BYTES {
                self.write_held(pipeline).await?;
                copied = 0;
            }
            self.next_offset = batch.offsets().end;
            self.leader_epoch = batch.leader_epoch();
            self.held_bytes += batch.size();
            self.unsealed_bytes += batch.size();
            self.held.push(batch);
        }
        if chunk.next_offset >= self.next_offset {
            (self.next_offset, self.leader_epoch) = (chunk.next_offset, chunk.leader_epoch);
        }
        if let Some(loss) = chunk.loss {
            // Sealed at once, so that an unsealed segment never hides a hole.
            self.losses.push(loss);
            self.leader_epoch = None;
            self.hand_over_held(pipeline).await?;
            return self.write_seal(pipeline).await;
        }
        if self.held_bytes >= hold_bytes {
            return self.write_held(pipeline).await;
        }
        // A slice would keep its whole fetch answer in memory.
        self.held[copied..].iter_mut().for_each(|batch| *batch = batch.at_offset(batch.offsets().start));
        Ok(())
    }

    pub async fn write_held(&mut self, pipeline: &Pipeline) -> Result<()> {
        self.hand_over_held(pipeline).await?;
        if self.blocks >= BLOCKS_PER_SEGMENT { self.write_seal(pipeline).await } else { Ok(()) }
    }

    /// An idle partition writes nothing.
    pub async fn seal(&mut self, pipeline: &Pipeline) -> Result<()> {
        self.hand_over_held(pipeline).await?;
        if self.next_offset > self.stem.offset { self.write_seal(pipeline).await } else { Ok(()) }
    }

    async fn hand_over_held(&mut self, pipeline: &Pipeline) -> Result<()> {
        if self.held.is_empty() {
            return Ok(());
        }
        let (batches, bytes) = (std::mem::take(&mut self.held), std::mem::take(&mut self.held_bytes));
        let is_first = self.blocks == 0;
        if is_first {
            let gains = |batch: &&Batch| batch.codec() == Codec::None || batch.size() < TINY_BATCH_BYTES;
            self.zstd = 2 * batches.iter().filter(gains).map(Batch::size).sum::<usize>() > bytes;
        }
        self.blocks += 1;
        let (place, stem, zstd, before) = (self.place.clone(), self.stem.clone(), self.zstd, self.last_job.take());
        let job = async move {
            let (pieces, mut block) = encode(&batches, zstd)?;
            if is_first {
                block.note_headers(&batches);
            }
            drop(batches);
            let mut file = handed_over(before).await?.unwrap_or_else(|| OpenFile {
                upload: place.store.create(stem.key(&place.partition, block.kind())),
                contents: Contents { zstd, ..Contents::default() },
            });
            file.upload.append(pieces).await?;
            file.contents.append(&block);
            Ok(Some(file))
        };
        self.last_job = Some(pipeline.spawn(bytes, job).await?);
        Ok(())
    }

    async fn write_seal(&mut self, pipeline: &Pipeline) -> Result<()> {
        let Place { store, partition } = self.place.clone();
        let mut seal = Seal::new(&partition, self.stem.offset..self.next_offset);
        seal.leader_epoch = self.leader_epoch;
        // The next seal will have this one's name if the range is empty, so it must tell of the same losses.
        seal.losses = if seal.from == seal.until { self.losses.clone() } else { std::mem::take(&mut self.losses) };
        let (key, before) = (self.stem.key(&partition, Kind::Seal), self.last_job.take());
        let bytes = self.buffered_bytes();
        (self.stem.offset, self.blocks, self.unsealed_bytes) = (self.next_offset, 0, 0);
        let job = async move {
            if let Some(OpenFile { upload, contents }) = handed_over(before).await? {
                upload.finish().await?;
                seal.segment = Some(contents);
            }
            documents::save(&store, &key, &seal).await.map(|()| None)
        };
        self.last_job = Some(pipeline.spawn(bytes, job).await?);
        Ok(())
    }
}

async fn handed_over(job: Option<JoinHandle<Result<Option<OpenFile>>>>) -> Result<Option<OpenFile>> {
    match job {
        Some(job) => job.await?,
        None => Ok(None),
    }
}

/// The bytes of one block, and its entry for the seal.
fn encode(batches: &[Batch], zstd: bool) -> Result<(Vec<Bytes>, Contents)> {
    let mut pieces: Vec<_> = batches.iter().map(|batch| batch.bytes().clone()).collect();
    if zstd {
        pieces = vec![zstd_compress(&pieces.concat())?.into()];
    }
    let mut block = Contents { zstd, ..Contents::default() };
    block.push(batches, pieces.iter().map(|piece| piece.len() as u64).sum(), crc32c_of(&pieces));
    Ok((pieces, block))
}
