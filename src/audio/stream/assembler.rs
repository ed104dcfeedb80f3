//! Turns records back into sound. No I/O.

use std::collections::HashMap;
use std::time::Duration;

use super::wire::{SoundHeaders, unwrap_json, unwrap_unlabelled};
use crate::audio::format::WholeFrames;
use crate::audio::{Format, PartialFormat};
use crate::batch::{Record, TopicPartition};
use crate::{Error, Parameter, Result};

/// How audio files start. kafka-connect-sound 0.x cut them into records as they were.
const FILE_SIGNATURES: [&[u8]; 5] = [b"RIFF", b"fLaC", b"OggS", b"ID3\x03", b"ID3\x04"];

/// Whole frames, from one record.
#[derive(Debug)]
pub(in crate::audio) struct Sound {
    pub format: Format,
    pub pcm: Vec<u8>,
    pub offset: i64,
}

/// How far one partition's sound has been read.
#[derive(Debug, Default)]
struct StreamState {
    key: Option<Vec<u8>>,
    format: Option<Format>,
    frames: WholeFrames,
    next_position: Option<u64>,
}

#[derive(Debug)]
pub(super) struct Assembler {
    named: PartialFormat,
    /// Whether records without headers are known to hold JSON.
    expects_json: bool,
    streams: HashMap<TopicPartition, StreamState>,
    lost: Duration,
}

impl Assembler {
    pub fn new(named: PartialFormat, expects_json: bool) -> Self {
        Self { named, expects_json, streams: HashMap::new(), lost: Duration::ZERO }
    }

    /// The sound that the records' positions skip over.
    pub fn lost(&self) -> Duration {
        self.lost
    }

    pub fn is_inside_frame(&self) -> bool {
        self.streams.values().any(|stream| !stream.frames.remainder().is_empty())
    }

    pub fn take(&mut self, partition: &TopicPartition, record: &Record<'_>) -> Result<Sound> {
        let (label, value) = (SoundHeaders::from_headers(record.headers)?, record.value.unwrap_or_default());
        let format = self.format_of(label)?;
        let pcm = match label {
            Some(label) => label.pcm_of(value)?,
            None if self.expects_json => unwrap_json(value)?.into(),
            None => unwrap_unlabelled(value)?,
        };
        let stream = self.streams.entry(partition.clone()).or_default();
        if stream.format.is_none() && label.is_none() && FILE_SIGNATURES.iter().any(|start| pcm.starts_with(start)) {
            return Err(Error::failed("the records hold an audio file, not plain samples")
                .hint_with("decode it", Parameter::ImportRaw));
        }
        if stream.format != Some(format) {
            *stream = StreamState { format: Some(format), ..StreamState::default() };
        }
        if stream.key.as_deref() != record.key {
            (stream.key, stream.next_position) = (record.key.map(Vec::from), None);
        }
        let pcm = stream.frames.complete(&pcm, format);
        let position = label.and_then(|label| label.position);
        if let Some((position, expected)) = position.zip(stream.next_position) {
            self.lost = self.lost.saturating_add(format.length_of(position.saturating_sub(expected)));
        }
        stream.next_position = position.map(|position| position.saturating_add(format.frames_of(&pcm)));
        Ok(Sound { format, pcm, offset: record.offset })
    }

    fn format_of(&self, label: Option<SoundHeaders>) -> Result<Format> {
        let Some(SoundHeaders { format: stated, .. }) = label else { return self.named.or_default() };
        let asked = self.named.over(stated)?;
        if asked == stated {
            return Ok(stated);
        }
        let contradiction = format_args!("the record's headers say {stated}, not {asked}");
        Err(Error::usage(contradiction).hint("leave the format out: it is only for records without headers"))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::batch::OwnedRecord;
    use crate::batch::testing::seeded;

    fn take(assembler: &mut Assembler, value: &[u8], position: Option<u64>) -> Result<Vec<u8>> {
        let label = position.map(|_| SoundHeaders { format: Format::default(), position, is_json: false });
        let headers = label.map(SoundHeaders::to_headers).unwrap_or_default();
        let record = OwnedRecord { value: Some(value.into()), headers, ..OwnedRecord::default() };
        Ok(assembler.take(&TopicPartition::new("voice", 0), &record.as_record(&mut Vec::new()))?.pcm)
    }

    #[test]
    fn a_jump_ahead_is_lost_sound_and_a_jump_back_is_a_new_take() {
        let mut assembler = Assembler::new(PartialFormat::default(), false);
        for position in [500, 502, 504 + 441, 0, 2] {
            take(&mut assembler, &[0; 4], Some(position)).unwrap();
        }
        assert_eq!(assembler.lost(), Duration::from_millis(10));
    }

    #[test]
    fn labelled_samples_are_never_taken_for_anything_else() {
        let mut assembler = Assembler::new(PartialFormat::default(), true);
        for value in [&b"RIFF"[..], br#""AAAAAAAAAAAAAAAAAAAAAAAA""#] {
            assert_eq!(take(&mut assembler, value, Some(0)).unwrap(), value);
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn frames_split_across_records_come_out_whole(records in prop::collection::vec(prop::collection::vec(any::<u8>(), 0..20), 0..30)) {
            let named = PartialFormat { channels: Some(2), encoding: "s24le".parse().ok(), sample_rate: None };
            let mut assembler = Assembler::new(named, false);
            let pieces: Vec<_> = records.iter().map(|value| take(&mut assembler, value, None).unwrap()).collect();
            prop_assert!(pieces.iter().all(|piece| piece.len() % 6 == 0));
            let sent = records.concat();
            prop_assert_eq!(&pieces.concat(), &sent[..sent.len() - sent.len() % 6]);
        }
    }
}
