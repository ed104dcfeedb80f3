//! `ktape audio import`.

use std::path::PathBuf;
use std::time::Duration;

use ktape::Result;
use ktape::audio::{AudioInput, ImportOptions, import};

use super::args::{StreamArgs, short_duration};
use super::summary;
use crate::cli::args::CreateArgs;
use crate::cli::{Context, Status};

const EXAMPLES: &str = "\
Examples:
  ktape audio import song.flac --topic music --create-topic
  ktape audio import call.mp3 --topic speech --sample-rate 16000 --channels 1 --real-time
  ktape audio import - --topic calls --key 42 --encoding mulaw --sample-rate 8000 < call.ulaw";

/// Send an audio file to a topic or a cassette
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// WAV, FLAC, ALAC, Ogg Vorbis, MP3, AAC, MP4, or raw PCM (*.raw, or give --encoding); - is standard input
    file: PathBuf,
    #[command(flatten)]
    stream: StreamArgs,
    /// Send at the speed of the sound, like a live caller
    #[arg(long)]
    real_time: bool,
    /// The sound in one record
    #[arg(long, value_name = "DURATION", value_parser = short_duration, default_value = "20ms")]
    chunk: Duration,
    #[command(flatten)]
    create: CreateArgs,
}

pub async fn run(args: Args, context: &Context) -> Result<Status> {
    let Args { file, stream, real_time, chunk, create } = args;
    let input = if file == *"-" { AudioInput::Stdin } else { AudioInput::Path(file) };
    let options = ImportOptions { key: stream.key(), format: stream.format()?, chunk, real_time };
    let destination = stream.destination(&create, context).await?;
    let report = context.with_progress("importing", import(&input, &destination, &options, &context.job)).await?;
    summary::print(context, "imported", &report)
}
