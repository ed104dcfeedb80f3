//! Writes batches as a broker stores them. It shares no code with `batch/`, which cannot set most of these fields.

use bytes::{Buf, BufMut, Bytes};

use crate::batch::OwnedRecord;

pub const ZSTD: i16 = 4;
pub const CODEC: i16 = 0b111;
pub const LOG_APPEND_TIME: i16 = 1 << 3;
pub const TRANSACTIONAL: i16 = 1 << 4;
pub const CONTROL: i16 = 1 << 5;
pub const DELETE_HORIZON: i16 = 1 << 6;

/// The fields of a batch's header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BatchHeader {
    pub base_offset: i64,
    pub leader_epoch: i32,
    pub attributes: i16,
    pub last_offset_delta: i32,
    pub base_timestamp: i64,
    pub max_timestamp: i64,
    pub producer_id: i64,
    pub producer_epoch: i16,
    pub sequence: i32,
}

impl BatchHeader {
    /// What a producer with no id sends with these records.
    pub fn of(records: &[OwnedRecord]) -> Self {
        Self {
            base_offset: 0,
            leader_epoch: -1,
            attributes: 0,
            last_offset_delta: records.len() as i32 - 1,
            base_timestamp: records.first().map_or(-1, |record| record.timestamp_ms),
            max_timestamp: records.iter().map(|record| record.timestamp_ms).max().unwrap_or(-1),
            producer_id: -1,
            producer_epoch: -1,
            sequence: -1,
        }
    }

    pub fn read(mut batch: &[u8]) -> Self {
        let (base_offset, _length, leader_epoch) = (batch.get_i64(), batch.get_i32(), batch.get_i32());
        let (_magic, _checksum) = (batch.get_i8(), batch.get_u32());
        Self {
            base_offset,
            leader_epoch,
            attributes: batch.get_i16(),
            last_offset_delta: batch.get_i32(),
            base_timestamp: batch.get_i64(),
            max_timestamp: batch.get_i64(),
            producer_id: batch.get_i64(),
            producer_epoch: batch.get_i16(),
            sequence: batch.get_i32(),
        }
    }

    pub fn has(&self, bits: i16) -> bool {
        self.attributes & bits != 0
    }

    /// The offset after the batch.
    pub fn end(&self) -> i64 {
        self.base_offset + i64::from(self.last_offset_delta) + 1
    }

    /// The whole batch. Of the codecs, only zstd is written.
    pub fn encode(&self, records: &[&OwnedRecord]) -> Bytes {
        let mut payload = Vec::new();
        records.iter().for_each(|record| self.put_record(&mut payload, record));
        let mut attributes = self.attributes & !CODEC;
        if self.attributes & CODEC == ZSTD && !records.is_empty() {
            (payload, attributes) = (zstd::bulk::compress(&payload, 1).unwrap(), attributes | ZSTD);
        }
        let mut checked = Vec::with_capacity(40 + payload.len());
        checked.put_i16(attributes);
        checked.put_i32(self.last_offset_delta);
        checked.put_i64(self.base_timestamp);
        checked.put_i64(self.max_timestamp);
        checked.put_i64(self.producer_id);
        checked.put_i16(self.producer_epoch);
        checked.put_i32(self.sequence);
        checked.put_i32(records.len() as i32);
        checked.extend_from_slice(&payload);

        let mut batch = Vec::with_capacity(21 + checked.len());
        batch.put_i64(self.base_offset);
        batch.put_i32(9 + checked.len() as i32);
        batch.put_i32(self.leader_epoch);
        batch.put_i8(2);
        batch.put_u32(crc_fast::crc32_iscsi(&checked));
        batch.extend_from_slice(&checked);
        batch.into()
    }

    fn put_record(&self, out: &mut Vec<u8>, record: &OwnedRecord) {
        let mut body = vec![0];
        // Under the broker's time, the records keep the producer's, which nobody should read.
        put_varint(&mut body, if self.has(LOG_APPEND_TIME) { 0 } else { record.timestamp_ms - self.base_timestamp });
        put_varint(&mut body, record.offset - self.base_offset);
        put_bytes(&mut body, record.key.as_deref());
        put_bytes(&mut body, record.value.as_deref());
        put_varint(&mut body, record.headers.len() as i64);
        for (name, value) in &record.headers {
            put_bytes(&mut body, Some(name));
            put_bytes(&mut body, value.as_deref());
        }
        put_bytes(out, Some(&body));
    }
}

fn put_bytes(out: &mut Vec<u8>, bytes: Option<&[u8]>) {
    put_varint(out, bytes.map_or(-1, |bytes| bytes.len() as i64));
    out.extend_from_slice(bytes.unwrap_or_default());
}

fn put_varint(out: &mut Vec<u8>, number: i64) {
    let mut zigzag = ((number << 1) ^ (number >> 63)).cast_unsigned();
    while zigzag >= 0x80 {
        out.push(zigzag as u8 | 0x80);
        zigzag >>= 7;
    }
    out.push(zigzag as u8);
}
