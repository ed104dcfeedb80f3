//! The format's promises, checked by writing cassettes and reading them back.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use proptest::prelude::*;
use tempfile::TempDir;

use super::*;
use crate::Result;
use crate::batch::testing::{any_codec, any_records, batch_of, numbered, numbered_batch, records_of, seeded};
use crate::batch::{Batch, Chunk, Codec, Loss, LossCause, OwnedRecord, TopicPartition};

fn partition() -> TopicPartition {
    TopicPartition::new("orders", 0)
}

fn block_on<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(work)
}

async fn writer_at(folder: &Path, offset: i64) -> Writer {
    let mut writer = Writer::join(&Store::at(folder).unwrap(), &Origin::default()).await.unwrap();
    let topic = TopicDescription { name: "orders".into(), partitions: 1, ..TopicDescription::default() };
    writer.begin(&[topic], &[Opening { partition: partition(), offset }]).await.unwrap();
    writer
}

/// Each batch becomes a block of its own.
async fn append(writer: &mut Writer, batches: impl IntoIterator<Item = Batch>) {
    for batch in batches {
        let next_offset = batch.offsets().end;
        writer.append(Chunk::new(partition(), vec![batch], next_offset)).await.unwrap();
        writer.flush().await.unwrap();
    }
}

/// Leaves what a crash does: all written, and nothing sealed.
async fn crash(mut writer: Writer) {
    writer.announce().await.unwrap();
}

async fn open(folder: &Path) -> Result<Cassette> {
    Cassette::open(&Store::at(folder)?, |_| true).await
}

async fn read_track(track: Arc<RecordedPartition>) -> Result<Vec<OwnedRecord>> {
    let (count, mut reader, mut records) = (track.stats().records, PartitionReader::new(track), Vec::new());
    while let Some((_, read)) = reader.advance(300).await? {
        records.extend(records_of(&read.await?.batches));
    }
    assert_eq!(records.len() as u64, count, "the seals' count is wrong");
    Ok(records)
}

async fn read(folder: &Path) -> Result<Vec<OwnedRecord>> {
    read_track(Arc::clone(&open(folder).await?.topics[0].partitions[0])).await
}

fn files(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect()
}

fn numbered_range(offsets: std::ops::Range<i64>) -> Vec<OwnedRecord> {
    offsets.map(numbered).collect()
}

/// Too large and too random to count as tiny, so that its segment is a plain `.log`.
fn bulky(offset: i64) -> OwnedRecord {
    let mut random = fastrand::Rng::with_seed(offset.unsigned_abs());
    OwnedRecord { value: Some((0..1000).map(|_| random.u8(..)).collect()), ..numbered(offset) }
}

async fn three_segments() -> TempDir {
    let folder = TempDir::new().unwrap();
    let mut writer = writer_at(folder.path(), 0).await;
    for first in [0, 10, 20] {
        append(&mut writer, [numbered_batch(first..first + 10, Codec::None)]).await;
        writer.seal().await.unwrap();
    }
    writer.close().await.unwrap();
    folder
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, ..seeded() })]

    #[test]
    fn any_records_and_any_window_survive_a_cassette(
        records in any_records(), codec in any_codec(), per_batch in 1..9_usize, from in 0..40_i64, length in 0..40_i64
    ) {
        block_on(async {
            let folder = TempDir::new().unwrap();
            let mut writer = writer_at(folder.path(), 0).await;
            append(&mut writer, records.chunks(per_batch).map(|some| batch_of(some, codec))).await;
            writer.close().await.unwrap();
            assert_eq!(read(folder.path()).await.unwrap(), records);

            let cassette = open(folder.path()).await.unwrap();
            let window = cassette.topics[0].partitions[0].narrowed(from..from + length).await.unwrap();
            let inside = records.iter().filter(|record| (from..from + length).contains(&record.offset));
            assert_eq!(read_track(Arc::new(window)).await.unwrap(), inside.cloned().collect::<Vec<_>>());
        });
    }
}

#[tokio::test]
async fn an_unsealed_segment_cut_at_any_byte_opens_up_to_its_last_whole_batch() {
    for (records, codec, suffix) in
        [(numbered_range(0..3), Codec::None, ".log.zst"), ([0, 1].map(bulky).into(), Codec::Lz4, ".log")]
    {
        let folder = TempDir::new().unwrap();
        let mut writer = writer_at(folder.path(), 0).await;
        let mut ends = Vec::new();
        let segment =
            || files(folder.path()).into_iter().find(|path| path.to_string_lossy().ends_with(suffix)).unwrap();
        for record in records.chunks(1) {
            append(&mut writer, [batch_of(record, codec)]).await;
            writer.announce().await.unwrap();
            ends.push(fs::metadata(segment()).unwrap().len());
        }
        assert!(!open(folder.path()).await.unwrap().closed);
        let file = fs::OpenOptions::new().write(true).open(segment()).unwrap();
        for length in (0..=ends[ends.len() - 1]).rev() {
            file.set_len(length).unwrap();
            let whole = ends.iter().filter(|end| **end <= length).count();
            assert_eq!(read(folder.path()).await.unwrap(), records[..whole], "cut at {length}");
        }
    }
}

#[tokio::test]
async fn writers_that_overlap_give_each_record_once() {
    let folder = TempDir::new().unwrap();
    let mut first = writer_at(folder.path(), 0).await;
    append(&mut first, [numbered_batch(0..7, Codec::None)]).await;
    crash(first).await;
    let mut second = writer_at(folder.path(), 0).await;
    append(&mut second, [numbered_batch(0..5, Codec::Zstd), numbered_batch(5..12, Codec::Zstd)]).await;
    second.close().await.unwrap();
    assert_eq!(read(folder.path()).await.unwrap(), numbered_range(0..12));
}

#[tokio::test]
async fn a_missing_seal_or_segment_is_an_error_and_never_a_shorter_tape() {
    let folder = three_segments().await;
    let all = files(&folder.path().join("topics"));
    assert_eq!(all.len(), 8);
    let stem = |path: &Path| path.to_string_lossy().replace(".log.zst", "").replace(".json", "");
    let pairs = all.iter().map(|path| all.iter().filter(|other| stem(other) == stem(path)).collect::<Vec<_>>());
    for gone in all.iter().map(|path| vec![path]).chain(pairs) {
        gone.iter().for_each(|path| fs::rename(path, path.with_added_extension("away")).unwrap());
        assert!(open(folder.path()).await.unwrap_err().to_string().contains("missing"), "{gone:?}");
        gone.iter().for_each(|path| fs::rename(path.with_added_extension("away"), path).unwrap());
    }
    assert_eq!(read(folder.path()).await.unwrap(), numbered_range(0..30));
}

#[tokio::test]
async fn a_flipped_bit_in_any_file_is_an_error() {
    let (folder, mut random) = (three_segments().await, fastrand::Rng::with_seed(1));
    for path in files(folder.path()) {
        let whole = fs::read(&path).unwrap();
        for _ in 0..40 {
            let (mut flipped, at) = (whole.clone(), random.usize(..whole.len()));
            flipped[at] ^= 1 << random.u8(..8);
            fs::write(&path, flipped).unwrap();
            assert!(read(folder.path()).await.is_err(), "{path:?}, byte {at}");
        }
        fs::write(&path, whole).unwrap();
    }
}

#[tokio::test]
async fn unknown_fields_and_files_are_ignored_but_a_newer_version_is_refused() {
    let folder = three_segments().await;
    for path in files(folder.path()).iter().filter(|path| path.extension().unwrap() == "json") {
        let mut fields: serde_json::Value = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
        fields["later"] = "field".into();
        fs::write(path, format!("{fields:#}")).unwrap();
        fs::write(path.with_file_name("notes.txt"), "a stray file").unwrap();
    }
    assert_eq!(read(folder.path()).await.unwrap(), numbered_range(0..30));
    fs::write(folder.path().join("cassette.json"), r#"{"format_version":2}"#).unwrap();
    assert!(open(folder.path()).await.unwrap_err().to_string().contains("format version 2"));
}

#[tokio::test]
async fn losses_are_kept_and_repeated_offsets_are_not() {
    let folder = TempDir::new().unwrap();
    let mut writer = writer_at(folder.path(), 0).await;
    let losses = [Loss::new(0..5, LossCause::Deleted), Loss::new(3..5, LossCause::Truncated)];
    for (loss, next_offset) in losses.iter().zip([5, 3]) {
        writer
            .append(Chunk { loss: Some(loss.clone()), ..Chunk::new(partition(), Vec::new(), next_offset) })
            .await
            .unwrap();
    }
    append(&mut writer, [numbered_batch(3..8, Codec::None)]).await;
    writer.close().await.unwrap();
    assert_eq!(open(folder.path()).await.unwrap().topics[0].partitions[0].losses, losses);
    assert_eq!(read(folder.path()).await.unwrap(), numbered_range(5..8));
}

#[tokio::test]
async fn a_time_stands_for_the_first_offset_at_or_after_it() {
    let folder = three_segments().await;
    let cassette = open(folder.path()).await.unwrap();
    let at = |offset| numbered(offset).timestamp_ms;
    for (time_ms, offset) in [(1, 0), (at(10), 10), (at(14) + 1, 15), (at(29) + 1, 30)] {
        assert_eq!(cassette.topics[0].partitions[0].offset_at_time(time_ms).await.unwrap(), offset);
    }
}
