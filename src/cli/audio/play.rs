//! `ktape audio play`.

use std::time::Duration;

use ktape::Result;
use ktape::audio::{Playback, PlaybackOptions, Playout};
use ktape::pipeline::{Position, parse_duration};

use super::args::{SelectionArgs, short_duration};
use super::summary;
use crate::cli::{Context, Status};

const EXAMPLES: &str = "\
Examples:
  ktape audio play --topic voice
  ktape audio play --topic voice --live --delay 100ms
  ktape audio play --cassette calls --key 42";

/// Play the sound in a topic or a cassette through speakers
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The speakers: their name, or a part of it; `ktape audio devices` lists them
    #[arg(long, value_name = "NAME")]
    device: Option<String>,
    /// Stop after this long
    #[arg(long, value_parser = parse_duration)]
    duration: Option<Duration>,
    /// Wait for more sound at the end, until Ctrl-C; none is ever dropped
    #[arg(short, long)]
    follow: bool,
    /// Start at the end and stay there, dropping sound if need be
    #[arg(long, conflicts_with_all = ["follow", "from", "from_beginning"])]
    live: bool,
    /// With --live, how late a record may be without a gap in the sound
    #[arg(long, value_name = "DURATION", value_parser = short_duration, default_value = "20ms", requires = "live")]
    delay: Duration,
    #[command(flatten)]
    selection: SelectionArgs,
}

pub async fn run(args: Args, context: &Context) -> Result<Status> {
    let Args { device, duration, follow, live, delay, selection } = args;
    let mut selection = selection.selection(context).await?;
    selection.window.from = selection.window.from.or(live.then_some(Position::End));
    let playout = if live { Playout::Live(delay) } else { Playout::Exact };
    let options = PlaybackOptions { device, playout, follow: follow || live, duration };
    let playback = context.job.unless_stopped(Playback::open(&selection, options, &context.job)).await?;
    let meter = summary::announce("playing", "through", playback.device(), playback.meter());
    let report = playback.run().await?;
    drop(meter);
    summary::print(context, "played", &report)
}
