//! Records and batches for unit tests.

use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::{Batch, BatchBuilder, Codec, OwnedRecord};

/// The same few cases on every run.
pub fn seeded() -> ProptestConfig {
    ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() }
}

pub fn any_codec() -> impl Strategy<Value = Codec> {
    prop::sample::select(&Codec::ALL[..])
}

/// Several records with rising offsets. Half of the lists have gaps.
pub fn any_records() -> impl Strategy<Value = Vec<OwnedRecord>> {
    let bytes = || vec(any::<u8>(), 0..80);
    let timestamp = prop_oneof![Just(-1_i64), Just(0_i64), 1_700_000_000_000..1_700_000_009_000_i64, any::<i64>()];
    let headers = vec((bytes(), option::of(bytes())), 0..3);
    let parts = vec((1..4_i64, timestamp, option::of(bytes()), option::of(bytes()), headers), 2..30);
    (parts, any::<bool>()).prop_map(|(parts, has_gaps)| {
        let mut offset = 0_i64;
        let records = parts.into_iter().map(|(step, timestamp_ms, key, value, headers)| {
            offset += if has_gaps { step } else { 1 };
            OwnedRecord { offset, timestamp_ms, key, value, headers }
        });
        records.collect()
    })
}

/// A record with a key and a value, a second after the one at the offset before.
pub fn numbered(offset: i64) -> OwnedRecord {
    OwnedRecord {
        offset,
        timestamp_ms: 1_700_000_000_000 + 1000 * offset,
        key: Some(format!("key {offset}").into()),
        value: Some(format!("value {offset}").into()),
        headers: Vec::new(),
    }
}

pub fn numbered_batch(offsets: impl IntoIterator<Item = i64>, codec: Codec) -> Batch {
    batch_of(&offsets.into_iter().map(numbered).collect::<Vec<_>>(), codec)
}

pub fn batch_of(records: &[OwnedRecord], codec: Codec) -> Batch {
    let (mut builder, mut buffer) = (BatchBuilder::default(), Vec::new());
    for record in records {
        builder.push_at_offset(&record.as_record(&mut buffer)).unwrap();
    }
    builder.finish(codec).unwrap().unwrap()
}

pub fn records_of<'a>(batches: impl IntoIterator<Item = &'a Batch>) -> Vec<OwnedRecord> {
    let mut records = Vec::new();
    for batch in batches {
        records.extend(batch.unpack().unwrap().records().map(|record| OwnedRecord::from(record.unwrap())));
    }
    records
}
