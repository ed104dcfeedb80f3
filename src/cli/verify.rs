//! `ktape verify`.

use ktape::Result;
use ktape::jobs::verify::verify;
use ktape::pipeline::{Renaming, TopicMap, Window};
use serde_json::json;

use super::args::CassetteArgs;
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
    cassette: CassetteArgs,
    /// Also compare it, record by record, with a copy that was restored
    #[arg(long)]
    against_cluster: bool,
    /// The renamings that the restore was given
    #[arg(long, value_name = "OLD=NEW", requires = "against_cluster")]
    topic_map: Vec<Renaming>,
}

pub async fn run(args: Args, context: &Context) -> Result<Status> {
    let cassette = context.job.unless_stopped(args.cassette.selection()?.open(&Window::default())).await?;
    let cluster = if args.against_cluster { Some(context.cluster(Role::Consumer).await?) } else { None };
    let map = TopicMap(args.topic_map);
    let copy = cluster.as_ref().map(|cluster| (cluster, &map));
    let outcome = context.with_progress("verifying", verify(&cassette, copy, &context.job)).await?;
    let fields = json!({
        "cassette": cassette.store.to_string(),
        "topics": cassette.topics.len(),
        "partitions": cassette.partitions().count(),
        "closed": cassette.closed,
    });
    report::summary(context, if args.against_cluster { "verified and compared" } else { "verified" }, &outcome, fields)
}
