//! Decodes an answer without trusting its counts: kafka-protocol reserves room for as many items as one claims.

use std::ops::Range;

use bytes::{Buf, Bytes, TryGetError};
use kafka_protocol::protocol::Decodable;
use kafka_protocol::protocol::buf::ByteBuf;

/// A number up to this is harmless as a count. Vendors' tags, which look like counts, go past 10,000.
const HARMLESS: usize = 1 << 16;

/// Every item takes at least a byte, so no true count is above the bytes that remain. A larger varint is refused.
/// A larger 32-bit number is lowered, as it may be no count at all: if it is one, the decoding fails for want of bytes.
struct Bounded {
    bytes: Bytes,
    has_lowered: bool,
}

pub(super) fn decode<T: Decodable>(bytes: &mut Bytes, version: i16) -> Result<T, String> {
    let mut bounded = Bounded { bytes: bytes.clone(), has_lowered: false };
    let trial = T::decode(&mut bounded, version).map_err(|cause| cause.to_string())?;
    if bounded.has_lowered {
        return T::decode(bytes, version).map_err(|cause| cause.to_string());
    }
    *bytes = bounded.bytes;
    Ok(trial)
}

impl Bounded {
    fn limit(&self) -> usize {
        self.bytes.len().max(HARMLESS)
    }
}

impl Buf for Bounded {
    fn remaining(&self) -> usize {
        self.bytes.remaining()
    }

    fn chunk(&self) -> &[u8] {
        self.bytes.chunk()
    }

    fn advance(&mut self, count: usize) {
        self.bytes.advance(count);
    }

    fn try_get_i32(&mut self) -> Result<i32, TryGetError> {
        let limit = i32::try_from(self.limit()).unwrap_or(i32::MAX);
        let number = self.bytes.try_get_i32()?;
        self.has_lowered |= number > limit;
        Ok(number.min(limit))
    }

    /// Only booleans and the bytes of varints are read this way.
    fn try_get_u8(&mut self) -> Result<u8, TryGetError> {
        let length = self.bytes.iter().take(4).take_while(|byte| **byte >= 0x80).count() + 1;
        let varint = self.bytes.iter().take(length).rfold(0, |number, byte| number << 7 | u64::from(byte & 0x7f));
        if varint > self.limit() as u64 {
            return Err(TryGetError { requested: varint as usize, available: self.bytes.len() });
        }
        self.bytes.try_get_u8()
    }
}

impl ByteBuf for Bounded {
    fn peek_bytes(&mut self, range: Range<usize>) -> Bytes {
        self.bytes.peek_bytes(range)
    }

    fn get_bytes(&mut self, size: usize) -> Bytes {
        self.bytes.get_bytes(size)
    }
}

#[cfg(test)]
mod tests {
    use kafka_protocol::messages::MetadataResponse;
    use kafka_protocol::messages::metadata_response::{MetadataResponsePartition, MetadataResponseTopic};
    use kafka_protocol::protocol::Encodable;

    use super::*;

    /// Without the bound, each of the false counts asks for hundreds of gigabytes, which ends the process.
    #[test]
    fn a_false_count_anywhere_is_an_error_and_large_numbers_survive() {
        let partition = MetadataResponsePartition::default().with_leader_epoch(i32::MAX);
        let topic = MetadataResponseTopic::default().with_partitions(vec![partition]);
        let response = MetadataResponse::default().with_topics(vec![topic]);
        for (version, count) in [(8, &[0x7f, 0xff, 0xff, 0xff][..]), (12, &[0xff, 0xff, 0xff, 0xff, 0x0f])] {
            let mut bytes = Vec::new();
            response.encode(&mut bytes, version).unwrap();
            assert_eq!(decode::<MetadataResponse>(&mut bytes.clone().into(), version).unwrap(), response);
            for at in 0..bytes.len() - count.len() {
                assert!(decode::<MetadataResponse>(&mut [&bytes[..at], count].concat().into(), version).is_err());
            }
        }
    }
}
