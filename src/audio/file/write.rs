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
use crate::audio::encoding::SampleKind;
use crate::audio::{Encoding, Format};
use crate::{At, Error, Parameter, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum OutputKind {
    Wav,
    Flac,
    Raw,
}

enum OutputPlace {
    File(PendingFile),
    Pipe(Box<dyn Write + Send>),
}

/// A temporary file, beside the one that it will become.
struct PendingFile {
    file: NamedTempFile,
    path: PathBuf,
    overwrite: bool,
}

/// Where an audio file goes.
pub struct AudioOutput {
    container: OutputKind,
    place: OutputPlace,
}

impl AudioOutput {
    /// A file of the kind that its extension names.
    pub fn file(path: &Path, overwrite: bool) -> Result<Self> {
        let container = match extension(path).as_str() {
            "wav" => OutputKind::Wav,
            "flac" => OutputKind::Flac,
            "raw" | "pcm" => OutputKind::Raw,
            _ => return Err(Error::usage("the name must end in .wav, .flac or .raw").at(path.display())),
        };
        if !overwrite && path.symlink_metadata().is_ok() {
            return Err(Error::failed("the file exists").hint_with("replace it", Parameter::Force).at(path.display()));
        }
        let file = NamedTempFile::with_prefix_in(".ktape-", path.parent().unwrap_or(path)).at(path.display())?;
        Ok(Self { container, place: OutputPlace::File(PendingFile { file, path: path.into(), overwrite }) })
    }

    /// WAV with its length left open, as other programs write it to a pipe.
    pub fn pipe(pipe: impl Write + Send + 'static) -> Self {
        Self { container: OutputKind::Wav, place: OutputPlace::Pipe(Box::new(pipe)) }
    }

    /// The format in which it can hold these samples unchanged.
    fn stored(&self, format: Format) -> Result<Format> {
        let encoding = match (self.container, format.encoding.kind()) {
            (OutputKind::Raw, _) => format.encoding,
            (OutputKind::Wav, _) => format.encoding.in_wav(),
            (OutputKind::Flac, SampleKind::Signed | SampleKind::Unsigned) => {
                Encoding::signed(format.encoding.bytes() as u32 * 8)
            }
            (OutputKind::Flac, SampleKind::MuLaw | SampleKind::ALaw) => Encoding::S16LE,
            (OutputKind::Flac, SampleKind::Float) => {
                return Err(Error::usage(format_args!("FLAC cannot hold {} samples", format.encoding)).hint("use .wav"));
            }
        };
        Ok(Format { encoding, ..format })
    }
}

impl fmt::Display for AudioOutput {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.place {
            OutputPlace::File(pending) => pending.path.display().fmt(f),
            OutputPlace::Pipe(_) => f.write_str("standard output"),
        }
    }
}

enum SampleEncoder {
    Plain(BufWriter<Box<dyn Write + Send>>),
    Flac(Box<FlacByteWriter<BufWriter<File>, LittleEndian>>),
}

/// An audio file that is being written. If it is dropped, no file is left.
pub(in crate::audio) struct FileWriter {
    encoder: SampleEncoder,
    converter: Converter,
    data_bytes: u64,
    container: OutputKind,
    pending: Option<PendingFile>,
}

impl FileWriter {
    pub fn new(output: AudioOutput, format: Format) -> Result<Self> {
        let (stored, container) = (output.stored(format)?, output.container);
        let plain = |place: Box<dyn Write + Send>| -> Result<SampleEncoder> {
            let mut plain = BufWriter::new(place);
            if container == OutputKind::Wav {
                plain.write_all(&wav_header::header(stored, None))?;
            }
            Ok(SampleEncoder::Plain(plain))
        };
        let (encoder, pending) = match output.place {
            OutputPlace::File(pending) if container == OutputKind::Flac => {
                (flac(pending.file.reopen()?, stored)?, Some(pending))
            }
            OutputPlace::File(pending) => (plain(Box::new(pending.file.reopen()?))?, Some(pending)),
            OutputPlace::Pipe(pipe) => (plain(pipe)?, None),
        };
        Ok(Self { encoder, converter: Converter::new(format, stored)?, data_bytes: 0, container, pending })
    }

    /// Appends whole frames.
    pub fn write(&mut self, pcm: &[u8]) -> Result<()> {
        let pcm = self.converter.convert(pcm)?;
        self.data_bytes += pcm.len() as u64;
        match &mut self.encoder {
            SampleEncoder::Plain(plain) => Ok(plain.write_all(&pcm)?),
            SampleEncoder::Flac(flac) => Ok(flac.write_all(&pcm)?),
        }
    }

    /// Completes the file, and gives it its name.
    pub fn finish(self) -> Result<()> {
        match self.encoder {
            SampleEncoder::Plain(mut plain) => plain.flush()?,
            SampleEncoder::Flac(flac) => flac.finalize().map_err(Error::failed)?,
        }
        let Some(PendingFile { mut file, path, overwrite }) = self.pending else { return Ok(()) };
        if self.container == OutputKind::Wav {
            let header = wav_header::header(self.converter.output(), Some(self.data_bytes));
            file.as_file().set_len(header.len() as u64 + self.data_bytes.next_multiple_of(2))?;
            file.write_all(&header)?;
        }
        file.as_file().sync_all()?;
        let named = if overwrite { file.persist(path) } else { file.persist_noclobber(path) };
        named.map(drop).map_err(|failure| failure.error.into())
    }
}

fn flac(file: File, format: Format) -> Result<SampleEncoder> {
    let (bits, channels) = (format.encoding.bytes() as u32 * 8, format.channels as u8);
    let writer =
        FlacByteWriter::new(BufWriter::new(file), Options::default(), format.sample_rate, bits, channels, None);
    let refusal = |cause| Error::usage(format_args!("FLAC cannot hold {format} ({cause})")).hint("use .wav");
    Ok(SampleEncoder::Flac(Box::new(writer.map_err(refusal)?)))
}
