//! Audio files, read and written a piece at a time.

mod flac;
mod lossy;
mod mp4;
mod read;
mod tags;
mod wav;
mod wav_header;
mod write;

pub use read::AudioInput;
pub(super) use read::decode;
pub use wav::read_wav;
pub use write::AudioOutput;
pub(super) use write::FileWriter;

use std::io;
use std::path::Path;

use super::Format;
use crate::{Error, Result};

/// Takes a file's sound as it is decoded, in whole frames.
pub type OnSound<'a> = dyn FnMut(Format, &[u8]) -> Result<()> + 'a;

fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_ascii_lowercase()
}

fn cut_short() -> Error {
    Error::failed("the file is cut short")
}

fn unsupported(what: impl std::fmt::Display) -> Error {
    Error::failed(format_args!("{what} is not supported")).hint("convert it first, as with `ffmpeg -i FILE out.flac`")
}

fn damaged(cause: impl std::fmt::Display) -> Error {
    Error::failed(format_args!("the file is damaged ({cause})"))
}

fn changes(what: impl std::fmt::Display) -> Error {
    Error::failed(format_args!("the file changes its {what}"))
}

fn read_error(error: io::Error) -> Error {
    if error.kind() == io::ErrorKind::UnexpectedEof { cut_short() } else { error.into() }
}
