//! Sound as records: one key on one partition.

mod assembler;
mod reader;
mod selection;
mod subscription;
mod wire;
mod writer;

pub(super) use reader::StreamReader;
pub use selection::{StreamId, StreamSelection};
pub(super) use wire::{FORMAT_HEADER, SoundHeaders, Wrapping};
pub(super) use writer::{StreamAddress, StreamWriter};
