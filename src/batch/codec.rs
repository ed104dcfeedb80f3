//! Kafka's five ways to compress a batch's records.

use std::cell::RefCell;
use std::io::{self, Read, Write};
use std::str::FromStr;

use zstd::zstd_safe::{CCtx, CParameter, DCtx, ParamSwitch};

use super::MAX_BATCH_BYTES;
use crate::{Error, Result};

/// Java frames snappy this way: a magic word, then the format's version and the oldest that can read it.
const XERIAL_HEADER: &[u8; 16] = b"\x82SNAPPY\0\0\0\0\x01\0\0\0\x01";
const XERIAL_BLOCK_BYTES: usize = 32 << 10;
/// A fifth faster than level 1 on JSON, and 7% larger: a table that fits a core's first cache, and longer strides.
const ZSTD_TUNING: [CParameter; 4] = [
    CParameter::CompressionLevel(-2),
    CParameter::HashLog(12),
    CParameter::MinMatch(6),
    CParameter::LiteralCompressionMode(ParamSwitch::Enable),
];

thread_local! {
    // Making a context costs more than a small batch does.
    static ZSTD_ENCODER: RefCell<CCtx<'static>> = RefCell::default();
    static ZSTD_DECODER: RefCell<DCtx<'static>> = RefCell::default();
}

/// How a batch's records are compressed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[expect(missing_docs, reason = "the names are Kafka's")]
pub enum Codec {
    #[default]
    None = 0,
    Gzip = 1,
    Snappy = 2,
    Lz4 = 3,
    Zstd = 4,
}

impl Codec {
    /// Every codec, in the order of Kafka's ids.
    pub const ALL: [Self; 5] = [Self::None, Self::Gzip, Self::Snappy, Self::Lz4, Self::Zstd];

    /// The name in Kafka's `compression.type`.
    pub fn name(self) -> &'static str {
        ["none", "gzip", "snappy", "lz4", "zstd"][self as usize]
    }

    pub(super) fn compress(self, records: &[u8], out: &mut Vec<u8>) -> io::Result<()> {
        match self {
            Self::None => out.extend_from_slice(records),
            Self::Gzip => {
                let mut encoder = flate2::write::GzEncoder::new(out, flate2::Compression::default());
                encoder.write_all(records)?;
                encoder.finish()?;
            }
            Self::Snappy => {
                out.extend_from_slice(XERIAL_HEADER);
                for block in records.chunks(XERIAL_BLOCK_BYTES) {
                    let packed = snap::raw::Encoder::new().compress_vec(block)?;
                    out.extend_from_slice(&(packed.len() as u32).to_be_bytes());
                    out.extend_from_slice(&packed);
                }
            }
            Self::Lz4 => {
                let frame = lz4_flex::frame::FrameInfo::new().block_size(lz4_flex::frame::BlockSize::Max64KB);
                let mut encoder = lz4_flex::frame::FrameEncoder::with_frame_info(frame, out);
                encoder.write_all(records)?;
                encoder.finish()?;
            }
            Self::Zstd => out.extend_from_slice(&zstd_compress(records)?),
        }
        Ok(())
    }

    pub(super) fn decompress(self, packed: &[u8]) -> Result<Vec<u8>> {
        let limit = MAX_BATCH_BYTES;
        match self {
            Self::None => Ok(packed.to_vec()),
            Self::Gzip => read_within(flate2::bufread::MultiGzDecoder::new(packed), limit),
            Self::Snappy => snappy_decompress(packed, limit),
            Self::Lz4 => read_within(lz4_flex::frame::FrameDecoder::new(packed), limit),
            Self::Zstd => zstd_decompress(packed, limit),
        }
        .map_err(|cause| Error::failed(format_args!("cannot unpack its {} data: {cause}", self.name())))
    }
}

impl FromStr for Codec {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let found = Self::ALL.into_iter().find(|codec| codec.name().eq_ignore_ascii_case(name));
        found.ok_or_else(|| Error::usage("expected none, gzip, snappy, lz4 or zstd"))
    }
}

/// Makes one standard zstd frame.
pub(crate) fn zstd_compress(plain: &[u8]) -> io::Result<Vec<u8>> {
    let mut frame = Vec::with_capacity(zstd::compress_bound(plain.len()));
    let compress = |context: &mut CCtx<'_>| {
        ZSTD_TUNING.into_iter().try_for_each(|parameter| context.set_parameter(parameter).map(drop))?;
        context.compress2(&mut frame, plain)
    };
    ZSTD_ENCODER.with_borrow_mut(compress).map_err(zstd_error)?;
    frame.shrink_to_fit();
    Ok(frame)
}

/// Unpacks zstd frames that hold at most `limit` bytes.
pub(crate) fn zstd_decompress(packed: &[u8], limit: usize) -> io::Result<Vec<u8>> {
    ZSTD_DECODER.with_borrow_mut(|context| {
        let one_frame = zstd::zstd_safe::find_frame_compressed_size(packed) == Ok(packed.len());
        match zstd::zstd_safe::get_frame_content_size(packed) {
            Ok(Some(size)) if size > limit as u64 => Err(too_large()),
            // A known size saves the copy out of the decoder's window.
            Ok(Some(size)) if one_frame => {
                let mut plain = Vec::with_capacity(size as usize);
                context.decompress(&mut plain, packed).map_err(zstd_error)?;
                Ok(plain)
            }
            _ => {
                context.reset(zstd::zstd_safe::ResetDirective::SessionOnly).map_err(zstd_error)?;
                read_within(zstd::stream::read::Decoder::with_context(packed, context), limit)
            }
        }
    })
}

fn zstd_error(code: usize) -> io::Error {
    io::Error::other(zstd::zstd_safe::get_error_name(code))
}

/// Java's clients frame their snappy blocks; librdkafka and franz-go send one bare block.
fn snappy_decompress(packed: &[u8], limit: usize) -> io::Result<Vec<u8>> {
    let mut plain = Vec::new();
    let mut append = |block: &[u8]| {
        let start = plain.len();
        let end = start + snap::raw::decompress_len(block)?;
        if end > limit {
            return Err(too_large());
        }
        plain.resize(end, 0);
        Ok(snap::raw::Decoder::new().decompress(block, &mut plain[start..])?)
    };
    if packed.starts_with(&XERIAL_HEADER[..8]) {
        let mut rest = packed.get(XERIAL_HEADER.len()..).unwrap_or_default();
        while let Some((length, tail)) = rest.split_first_chunk() {
            rest = tail;
            append(rest.split_off(..u32::from_be_bytes(*length) as usize).ok_or(io::ErrorKind::UnexpectedEof)?)?;
        }
    } else {
        append(packed)?;
    }
    Ok(plain)
}

fn read_within(decoder: impl Read, limit: usize) -> io::Result<Vec<u8>> {
    let mut plain = Vec::new();
    decoder.take(limit as u64 + 1).read_to_end(&mut plain)?;
    if plain.len() > limit { Err(too_large()) } else { Ok(plain) }
}

fn too_large() -> io::Error {
    io::Error::other(format!("it expands past the limit of {} MiB", MAX_BATCH_BYTES >> 20))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bare_snappy_reads_like_framed_snappy() {
        let text = b"the same few words, the same few words".repeat(2000);
        let bare = snap::raw::Encoder::new().compress_vec(&text).unwrap();
        assert_eq!(Codec::Snappy.decompress(&bare).unwrap(), text);
    }

    #[test]
    fn data_that_expands_past_the_limit_is_refused() {
        let zeros = vec![0; 1001];
        let streamed = zstd::encode_all(&zeros[..], 1).unwrap();
        let snappy = snap::raw::Encoder::new().compress_vec(&zeros).unwrap();
        assert_eq!(zstd_decompress(&streamed, 1001).unwrap(), zeros);
        for refusal in [
            zstd_decompress(&streamed, 1000),
            zstd_decompress(&zstd_compress(&zeros).unwrap(), 1000),
            snappy_decompress(&snappy, 1000),
        ] {
            assert!(refusal.unwrap_err().to_string().contains("expands past the limit"));
        }
    }
}
