//! `ktape prune`.

use ktape::Result;
use ktape::cassette::Dropped;
use ktape::jobs::prune::{PruneOptions, Pruned, prune};
use ktape::pipeline::Position;
use serde_json::{Value, json};

use super::args::CassetteArgs;
use super::{Context, Status, report, show};

/// Drop a cassette's old segments; compacted topics are kept whole
#[derive(clap::Args)]
#[command(after_help = "Example:\n  ktape prune s3://backups/prod --before -30d --dry-run")]
pub struct Args {
    #[command(flatten)]
    cassette: CassetteArgs,
    /// Drop the segments that end before this: a time (2026-03-01T09:00Z), -30d from the cassette's end, or offset:123
    #[arg(long, value_name = "POSITION", allow_hyphen_values = true)]
    before: Position,
    /// Only this partition; may be repeated
    #[arg(short, long, value_name = "N", value_delimiter = ',')]
    partition: Vec<i32>,
    /// Say what would be dropped, but change nothing
    #[arg(long)]
    dry_run: bool,
}

pub async fn run(args: Args, context: &Context) -> Result<Status> {
    let options = PruneOptions { before: args.before, partitions: args.partition, dry_run: args.dry_run };
    let topics = context.job.unless_stopped(prune(&args.cassette.selection()?, &options)).await?;
    let mut total = Dropped::default();
    for Pruned { topic, dropped, kept_whole } in &topics {
        total += *dropped;
        match kept_whole {
            Some(reason) => tracing::warn!("{topic} is kept whole, as {reason}"),
            None if dropped.segments > 0 && !context.json => report::result(format!("{topic}: {}", in_words(dropped)))?,
            None => {}
        }
    }
    report::say(format_args!("{} {}", if args.dry_run { "it would drop" } else { "dropped" }, in_words(&total)));
    if context.json {
        let topic_as_json = |pruned: &Pruned| {
            with_counts(&pruned.dropped, json!({"name": pruned.topic, "kept_whole": pruned.kept_whole.is_some()}))
        };
        let topics: Vec<_> = topics.iter().map(topic_as_json).collect();
        report::json(with_counts(&total, json!({"dry_run": args.dry_run, "topics": topics})))?;
    }
    Ok(Status::Done)
}

fn in_words(dropped: &Dropped) -> String {
    let (records, segments) = (show::counted(dropped.records, "record"), show::counted(dropped.segments, "segment"));
    format!("{records} in {segments} ({})", show::size(dropped.stored_bytes))
}

fn with_counts(dropped: &Dropped, mut object: Value) -> Value {
    object["records"] = dropped.records.into();
    object["segments"] = dropped.segments.into();
    object["stored_bytes"] = dropped.stored_bytes.into();
    object
}
