//! `ktape audio`.

mod args;
pub mod demo;
mod export;
mod import;
pub mod info;
mod play;
mod record;
pub mod summary;

use ktape::Result;
use ktape::audio::devices;
use serde_json::json;

use super::{Context, Status, report, show};

const EXAMPLES: &str = "\
Examples:
  ktape audio record --topic voice --create-topic
  ktape audio play --topic voice
  ktape audio import song.flac --topic music --create-topic
  ktape audio export call.wav --cassette calls --key 42";

/// Carry sound: microphones, speakers and audio files, to and from topics and cassettes
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(subcommand)]
    verb: Verb,
}

#[derive(clap::Subcommand)]
enum Verb {
    Record(record::Args),
    Play(play::Args),
    Import(import::Args),
    Export(export::Args),
    /// List the microphones and speakers
    #[command(after_help = "Example:\n  ktape audio devices")]
    Devices,
}

impl Args {
    pub fn uses_a_device(&self) -> bool {
        matches!(self.verb, Verb::Record(_) | Verb::Play(_))
    }
}

pub async fn run(args: Args, context: &Context) -> Result<Status> {
    match args.verb {
        Verb::Record(args) => record::run(args, context).await,
        Verb::Play(args) => play::run(args, context).await,
        Verb::Import(args) => import::run(args, context).await,
        Verb::Export(args) => export::run(args, context).await,
        Verb::Devices => list_devices(context).await.map(|()| Status::Done),
    }
}

async fn list_devices(context: &Context) -> Result<()> {
    let devices = context.job.unless_stopped(devices()).await?;
    if context.json {
        return report::json(json!({"devices": devices}));
    }
    devices.iter().try_for_each(|device| {
        let (name, default) = (show::printable(device.name.as_bytes()), if device.default { " (default)" } else { "" });
        report::result(format_args!("{:<8}{name}{default}", device.direction))
    })
}
