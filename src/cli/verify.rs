//! `ktape verify`.

use ktape::Result;
use ktape::deck::verify::verify;
use ktape::flow::{Renaming, TopicMap, Window};
use serde_json::json;

use super::args::TapeArgs;
use super::connection::Role;
use super::{Context, Status, report};

const EXAMPLES: &str = "\
Examples:
  ktape verify s3://backups/prod
  ktape -b new-cluster:9092 verify s3://backups/prod --against-cluster";

/// Read every byte of a cassette, and check that it is whole
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    tape: TapeArgs,
    /// Also compare it, record by record, with a copy that was restored
    #[arg(long)]
    against_cluster: bool,
    /// The renamings that the restore was given
    #[arg(long, value_name = "OLD=NEW", requires = "against_cluster")]
    topic_map: Vec<Renaming>,
}

pub async fn run(args: Args, context: &Context) -> Result<Status> {
    let cassette = context.job.unless_stopped(args.tape.tape()?.open(&Window::default())).await?;
    let cluster = if args.against_cluster { Some(context.cluster(Role::Consumer).await?) } else { None };
    let map = TopicMap(args.topic_map);
    let copy = cluster.as_ref().map(|cluster| (cluster, &map));
    let outcome = context.with_progress("verifying", verify(&cassette, copy, &context.job)).await?;
    let fields = json!({
        "cassette": cassette.store.to_string(),
        "topics": cassette.topics.len(),
        "partitions": cassette.tracks().count(),
        "closed": cassette.closed,
    });
    report::summary(context, if args.against_cluster { "verified and compared" } else { "verified" }, &outcome, fields)
}
