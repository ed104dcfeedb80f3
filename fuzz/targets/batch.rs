//! Any bytes as a batch. Records that can be read must survive being built into a batch again.
#![no_main]

use bytes::Bytes;
use ktape::Result;
use ktape::batch::{Batch, BatchBuilder, HEADER_BYTES};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let _ = Batch::split_from(&mut Bytes::copy_from_slice(data));
    if data.len() >= HEADER_BYTES {
        let _ = round_trip(with_right_length_and_checksum(data.to_vec()));
    }
});

fn with_right_length_and_checksum(mut bytes: Vec<u8>) -> Bytes {
    let (length, checksum) = (bytes.len() as u32 - 12, crc_fast::crc32_iscsi(&bytes[21..]));
    bytes[8..12].copy_from_slice(&length.to_be_bytes());
    bytes[17..21].copy_from_slice(&checksum.to_be_bytes());
    bytes.into()
}

fn round_trip(mut log: Bytes) -> Result<()> {
    let batch = Batch::split_from(&mut log)?.expect("its length is right");
    let (unpacked, mut builder) = (batch.unpack()?, BatchBuilder::default());
    unpacked.records().try_for_each(|record| builder.push_at_offset(&record?))?;
    if let Some(rebuilt) = builder.finish(batch.codec())? {
        let again = rebuilt.unpack().expect("our own batch unpacks");
        assert!(again.records().map(Result::unwrap).eq(unpacked.records().map(Result::unwrap)));
    }
    Ok(())
}
