//! The records of the changelog: words' counts, and a copy of each committed offset. See `docs/count.md`.

use super::checkpoint::Checkpoint;
use super::engine::TopicBuffer;
use super::table::{POSITION_KEY, WordState};
use crate::batch::{Record, TopicPartition, now_ms};
use crate::kafka::Committed;
use crate::{Error, Result};

const POSITION_VERSION: u8 = 2;

/// Adds a word's record. A count of 0 is a tombstone.
pub(super) fn push_word(changelog: &mut TopicBuffer, partition: i32, word: &[u8], state: WordState, now_ms: i64) {
    let value = state.encode();
    let value = (state.count != 0).then_some(&value[..]);
    changelog.push(partition, &Record { timestamp_ms: now_ms, key: Some(word), value, ..Record::default() });
}

/// Adds the copy of a position, which outlasts the group's offsets, and gives the position to commit with it.
pub(super) fn push_position(
    changelog: &mut TopicBuffer,
    input: &TopicPartition,
    offset: i64,
    checkpoint: Checkpoint,
) -> Result<Committed> {
    let metadata = checkpoint.write()?;
    let key = [&[POSITION_KEY][..], &input.index.to_be_bytes(), input.topic.as_bytes()].concat();
    let value = [&[POSITION_VERSION][..], &offset.to_be_bytes(), metadata.as_bytes()].concat();
    let record = Record { timestamp_ms: now_ms(), key: Some(&key), value: Some(&value), ..Record::default() };
    changelog.push(input.index % changelog.topic.partitions, &record);
    Ok(Committed { offset, metadata })
}

/// Nothing if the record is a word's.
pub(super) fn read_position(record: &Record<'_>) -> Result<Option<(TopicPartition, Committed)>> {
    let Some([POSITION_KEY, key @ ..]) = record.key else { return Ok(None) };
    let read = || {
        let (index, topic) = key.split_first_chunk()?;
        let (offset, metadata) = record.value?.strip_prefix(&[POSITION_VERSION])?.split_first_chunk()?;
        let position =
            Committed { offset: i64::from_be_bytes(*offset), metadata: str::from_utf8(metadata).ok()?.into() };
        Some((TopicPartition::new(str::from_utf8(topic).ok()?, i32::from_be_bytes(*index)), position))
    };
    read()
        .map(Some)
        .ok_or_else(|| Error::failed(format_args!("offset {}: the record is not a position", record.offset)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_position_stays_as_documented() {
        let record =
            Record { key: Some(b"\xff\0\0\0\x03in"), value: Some(b"\x02\0\0\0\0\0\0\x01\0{}"), ..Record::default() };
        let position = Committed { offset: 256, metadata: "{}".into() };
        assert_eq!(read_position(&record).unwrap(), Some((TopicPartition::new("in", 3), position)));
        assert_eq!(read_position(&Record { key: Some(b"word"), ..record }).unwrap(), None);
    }
}
