//! `ktape audio record`.

use std::time::Duration;

use ktape::Result;
use ktape::audio::{Capture, CaptureOptions};
use ktape::pipeline::parse_duration;

use super::args::{StreamArgs, short_duration};
use super::summary;
use crate::cli::args::CreateArgs;
use crate::cli::{Context, Status};

const EXAMPLES: &str = "\
Examples:
  ktape audio record --topic voice --create-topic
  ktape audio record --cassette memo --duration 30s --sample-rate 48000 --channels 2 --encoding s24le";

/// Record a microphone to a topic or a cassette, until Ctrl-C
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    stream: StreamArgs,
    /// The microphone: its name, or a part of it; `ktape audio devices` lists them
    #[arg(long, value_name = "NAME")]
    device: Option<String>,
    /// Stop after this long
    #[arg(long, value_parser = parse_duration)]
    duration: Option<Duration>,
    /// The sound in one record
    #[arg(long, value_name = "DURATION", value_parser = short_duration, default_value = "10ms")]
    chunk: Duration,
    #[command(flatten)]
    create: CreateArgs,
}

pub async fn run(args: Args, context: &Context) -> Result<Status> {
    let Args { stream, device, duration, chunk, create } = args;
    let options = CaptureOptions { device, format: stream.format()?.or_default()?, chunk, duration };
    let destination = stream.destination(&create, context).await?;
    let capture = context.job.unless_stopped(Capture::open(&destination, stream.key(), options, &context.job)).await?;
    let meter = summary::announce("recording", "from", capture.device(), capture.meter());
    let report = capture.run().await?;
    drop(meter);
    summary::print(context, "recorded", &report)
}
