//! Batches that Java's producer would never write, built from the protocol's description.

use std::io::Write;
use std::net::TcpStream;

use bytes::{BufMut, BytesMut};
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{ProduceRequest, ProduceResponse, RequestHeader, TopicName};
use kafka_protocol::protocol::{Decodable, Encodable, StrBytes, encode_request_header_into_buffer};

use super::kafka_proxy::read_frame;
use super::{ApiKey, EPOCH_MS, Kafka};

/// The records of a batch, before compression.
#[derive(Default)]
pub struct RawRecords {
    pub bytes: Vec<u8>,
    count: i32,
}

impl RawRecords {
    /// Adds a record with no key, whose headers have no values.
    pub fn push(&mut self, after_epoch_ms: i64, value: &[u8], header_names: &[&[u8]]) {
        let mut record = vec![0];
        [after_epoch_ms, self.count.into(), -1, value.len() as i64].iter().for_each(|n| varint(&mut record, *n));
        record.extend(value);
        varint(&mut record, header_names.len() as i64);
        for name in header_names {
            varint(&mut record, name.len() as i64);
            record.extend(*name);
            varint(&mut record, -1);
        }
        varint(&mut self.bytes, record.len() as i64);
        self.bytes.extend(record);
        self.count += 1;
    }

    /// A batch with these records' count around `payload`. Codecs: 0 none, 1 gzip, 2 snappy, 3 lz4, 4 zstd.
    pub fn batch(&self, codec: i16, payload: &[u8]) -> Vec<u8> {
        let mut checked = Vec::new();
        checked.put_i16(codec);
        checked.put_i32(self.count - 1);
        checked.put_i64(EPOCH_MS);
        checked.put_i64(EPOCH_MS); // the broker corrects this maximum
        checked.put_bytes(0xff, 14); // no producer id, epoch or sequence
        checked.put_i32(self.count);
        checked.put_slice(payload);
        let mut batch = vec![0; 8];
        batch.put_i32(checked.len() as i32 + 9);
        batch.put_i32(-1);
        batch.put_i8(2);
        batch.put_u32(crc_fast::crc32_iscsi(&checked));
        batch.extend(checked);
        batch
    }
}

fn varint(out: &mut Vec<u8>, number: i64) {
    let mut zigzag = ((number << 1) ^ (number >> 63)) as u64;
    while zigzag >= 0x80 {
        out.push(zigzag as u8 | 0x80);
        zigzag >>= 7;
    }
    out.push(zigzag as u8);
}

impl Kafka {
    /// Writes one batch to partition 0 of a one-broker cluster.
    #[track_caller]
    pub fn produce_raw(&self, topic: &str, batch: Vec<u8>) {
        const VERSION: i16 = 8;
        let partition = PartitionProduceData::default().with_records(Some(batch.into()));
        let name = TopicName(StrBytes::from_string(topic.to_owned()));
        let data = TopicProduceData::default().with_name(name).with_partition_data(vec![partition]);
        let request = ProduceRequest::default().with_acks(1).with_timeout_ms(60_000).with_topic_data(vec![data]);
        let header =
            RequestHeader::default().with_request_api_key(ApiKey::Produce as i16).with_request_api_version(VERSION);
        let mut frame = BytesMut::new();
        encode_request_header_into_buffer(&mut frame, &header).unwrap();
        request.encode(&mut frame, VERSION).unwrap();

        let mut broker = TcpStream::connect(&self.bootstrap).unwrap();
        broker.write_all(&[&(frame.len() as u32).to_be_bytes(), &frame[..]].concat()).unwrap();
        let answer = ProduceResponse::decode(&mut read_frame(&broker).unwrap().slice(8..), VERSION).unwrap();
        assert_eq!(answer.responses[0].partition_responses[0].error_code, 0, "{answer:?}");
    }
}
