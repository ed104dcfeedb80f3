//! `ktape audio export`.

use std::io::{self, IsTerminal};
use std::path::PathBuf;

use ktape::audio::{AudioOutput, export};
use ktape::{Error, Result};

use super::args::SelectionArgs;
use super::summary;
use crate::cli::{Context, Status};

const EXAMPLES: &str = "\
Examples:
  ktape audio export call.wav --cassette calls --key 42
  ktape audio export recent.flac --topic voice --from -10m";

/// Write the sound in a topic or a cassette to an audio file
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The file: *.wav, *.flac or *.raw; - is WAV on standard output
    file: PathBuf,
    /// Replace the file if it exists
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    selection: SelectionArgs,
}

pub async fn run(args: Args, context: &Context) -> Result<Status> {
    let output = match args.file == *"-" {
        true if context.json || io::stdout().is_terminal() => {
            return Err(Error::usage("a WAV file cannot go to a terminal, or together with --json").hint("name a file"));
        }
        true => AudioOutput::pipe(io::stdout()),
        false => AudioOutput::file(&args.file, args.force)?,
    };
    let selection = args.selection.selection(context).await?;
    let report = context.with_progress("exporting", export(&selection, output, &context.job)).await?;
    summary::print(context, "exported", &report)
}
