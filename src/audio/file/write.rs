//! Writes WAV, FLAC and raw PCM. A file appears under its name only when it is whole.

use std::fmt;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use flac_codec::byteorder::LittleEndian;
use flac_codec::encode::{FlacByteWriter, Options};
use tempfile::NamedTempFile;

use super::{extension, wav_header};
use crate::audio::convert::Converter;
use crate::audio::encoding::Kind;
use crate::audio::{Encoding, Format};
use crate::{At, Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Container {
    Wav,
    Flac,
    Raw,
}

enum Place {
    File(Draft),
    Pipe(Box<dyn Write + Send>),
}

/// A temporary file, beside the one that it will become.
struct Draft {
    file: NamedTempFile,
    path: PathBuf,
    overwrite: bool,
}

/// Where an audio file goes.
pub struct Output {
    container: Container,
    place: Place,
}

impl Output {
    /// A file of the kind that its extension names.
    pub fn file(path: &Path, overwrite: bool) -> Result<Self> {
        let container = match extension(path).as_str() {
            "wav" => Container::Wav,
            "flac" => Container::Flac,
            "raw" | "pcm" => Container::Raw,
            _ => return Err(Error::usage("the name must end in .wav, .flac or .raw").at(path.display())),
        };
        if !overwrite && path.symlink_metadata().is_ok() {
            return Err(Error::failed("the file exists").hint("add --force to replace it").at(path.display()));
        }
        let file = NamedTempFile::with_prefix_in(".ktape-", path.parent().unwrap_or(path)).at(path.display())?;
        Ok(Self { container, place: Place::File(Draft { file, path: path.into(), overwrite }) })
    }

    /// WAV with its length left open, as other programs write it to a pipe.
    pub fn pipe(pipe: impl Write + Send + 'static) -> Self {
        Self { container: Container::Wav, place: Place::Pipe(Box::new(pipe)) }
    }

    /// The format in which it can hold these samples unchanged.
    fn stored(&self, format: Format) -> Result<Format> {
        let encoding = match (self.container, format.encoding.kind()) {
            (Container::Raw, _) => format.encoding,
            (Container::Wav, _) => format.encoding.in_wav(),
            (Container::Flac, Kind::Signed | Kind::Unsigned) => Encoding::signed(format.encoding.bytes() as u32 * 8),
            (Container::Flac, Kind::MuLaw | Kind::ALaw) => Encoding::S16LE,
            (Container::Flac, Kind::Float) => {
                return Err(Error::usage(format_args!("FLAC cannot hold {} samples", format.encoding)).hint("use .wav"));
            }
        };
        Ok(Format { encoding, ..format })
    }
}

impl fmt::Display for Output {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.place {
            Place::File(draft) => draft.path.display().fmt(f),
            Place::Pipe(_) => f.write_str("standard output"),
        }
    }
}

enum Encoder {
    Plain(BufWriter<Box<dyn Write + Send>>),
    Flac(Box<FlacByteWriter<BufWriter<File>, LittleEndian>>),
}

/// An audio file in the making. If it is dropped, no file is left.
pub(in crate::audio) struct Writer {
    encoder: Encoder,
    converter: Converter,
    data_bytes: u64,
    container: Container,
    draft: Option<Draft>,
}

impl Writer {
    pub fn new(output: Output, format: Format) -> Result<Self> {
        let (stored, container) = (output.stored(format)?, output.container);
        let plain = |place: Box<dyn Write + Send>| -> Result<Encoder> {
            let mut plain = BufWriter::new(place);
            if container == Container::Wav {
                plain.write_all(&wav_header::header(stored, None))?;
            }
            Ok(Encoder::Plain(plain))
        };
        let (encoder, draft) = match output.place {
            Place::File(draft) if container == Container::Flac => (flac(draft.file.reopen()?, stored)?, Some(draft)),
            Place::File(draft) => (plain(Box::new(draft.file.reopen()?))?, Some(draft)),
            Place::Pipe(pipe) => (plain(pipe)?, None),
        };
        Ok(Self { encoder, converter: Converter::new(format, stored)?, data_bytes: 0, container, draft })
    }

    /// Appends whole frames.
    pub fn write(&mut self, pcm: &[u8]) -> Result<()> {
        let pcm = self.converter.convert(pcm)?;
        self.data_bytes += pcm.len() as u64;
        match &mut self.encoder {
            Encoder::Plain(plain) => Ok(plain.write_all(&pcm)?),
            Encoder::Flac(flac) => Ok(flac.write_all(&pcm)?),
        }
    }

    /// Completes the file, and gives it its name.
    pub fn finish(self) -> Result<()> {
        match self.encoder {
            Encoder::Plain(mut plain) => plain.flush()?,
            Encoder::Flac(flac) => flac.finalize().map_err(Error::failed)?,
        }
        let Some(Draft { mut file, path, overwrite }) = self.draft else { return Ok(()) };
        if self.container == Container::Wav {
            let header = wav_header::header(self.converter.output(), Some(self.data_bytes));
            file.as_file().set_len(header.len() as u64 + self.data_bytes.next_multiple_of(2))?;
            file.write_all(&header)?;
        }
        file.as_file().sync_all()?;
        let named = if overwrite { file.persist(path) } else { file.persist_noclobber(path) };
        named.map(drop).map_err(|failure| failure.error.into())
    }
}

fn flac(file: File, format: Format) -> Result<Encoder> {
    let (bits, channels) = (format.encoding.bytes() as u32 * 8, format.channels as u8);
    let writer =
        FlacByteWriter::new(BufWriter::new(file), Options::default(), format.sample_rate, bits, channels, None);
    let refusal = |cause| Error::usage(format_args!("FLAC cannot hold {format} ({cause})")).hint("use .wav");
    Ok(Encoder::Flac(Box::new(writer.map_err(refusal)?)))
}
