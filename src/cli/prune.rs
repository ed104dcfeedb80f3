//! `ktape prune`.

use ktape::Result;
use ktape::cassette::Dropped;
use ktape::jobs::prune::{PruneAction, PruneOptions, Pruned, prune};
use ktape::pipeline::Position;
use serde_json::{Value, json};

use super::args::CassetteArgs;
use super::{Context, Status, report, show};

const EXAMPLES: &str = "\
Examples:
  ktape prune s3://backups/prod --before -30d --dry-run
  ktape prune s3://backups/prod --include 'clicks.*' --before -7d
  ktape prune s3://backups/prod --before -30d --compact
  ktape prune s3://backups/prod --include old-orders --forget";

/// Drop a cassette's old records, or whole topics, and free their space
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    cassette: CassetteArgs,
    /// Drop the blocks whose records all lie before this: a time (2026-03-01T09:00Z), -30d from the cassette's end, or offset:123
    #[arg(long, value_name = "POSITION", allow_hyphen_values = true, required_unless_present = "forget")]
    before: Option<Position>,
    /// From compacted topics, which are otherwise kept whole, drop the records that a later one had replaced by then
    #[arg(long, requires = "before")]
    compact: bool,
    /// Remove the topics of --include altogether
    #[arg(long, requires = "include", conflicts_with_all = ["before", "partition"])]
    forget: bool,
    /// Only this partition; may be repeated
    #[arg(short, long, value_name = "N", value_delimiter = ',')]
    partition: Vec<i32>,
    /// Say what would be dropped, but change nothing
    #[arg(long)]
    dry_run: bool,
}

pub async fn run(args: Args, context: &Context) -> Result<Status> {
    let action = match args.before {
        Some(limit) if args.compact => PruneAction::Compact(limit),
        Some(limit) => PruneAction::Before(limit),
        None => PruneAction::Forget,
    };
    let options = PruneOptions { action, partitions: args.partition, dry_run: args.dry_run };
    let topics = context.job.unless_stopped(prune(&args.cassette.selection(context)?, &options)).await?;
    let mut total = Dropped::default();
    for Pruned { topic, dropped, kept_whole } in &topics {
        total += *dropped;
        match kept_whole {
            Some(reason) => tracing::warn!("{topic} is kept whole, as {reason}"),
            None if (dropped.blocks > 0 || args.forget) && !context.json => {
                report::result(format!("{topic}: {}", in_words(dropped)))?
            }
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
    let (records, blocks) = (show::counted(dropped.records, "record"), show::counted(dropped.blocks, "block"));
    format!("{records} in {blocks} ({})", show::size(dropped.stored_bytes))
}

fn with_counts(dropped: &Dropped, mut object: Value) -> Value {
    object["records"] = dropped.records.into();
    object["segments"] = dropped.blocks.into();
    object["stored_bytes"] = dropped.stored_bytes.into();
    object
}
