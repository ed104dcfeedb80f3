//! `ktape repair`.

use std::path::PathBuf;

use ktape::Result;
use ktape::cassette::Store;
use ktape::jobs::repair::repair;
use serde_json::json;

use super::{Context, Status, report};

const EXAMPLES: &str = "\
Example:
  ktape repair s3://backups/prod

It gives up on what is damaged, so first bring back any files that you have a copy of. It deletes nothing.";

/// Rebuild a damaged cassette's index from its packs, and name what is lost
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The cassette: a folder, or an s3://, gs:// or az:// URL
    cassette: PathBuf,
}

pub async fn run(args: Args, context: &Context) -> Result<Status> {
    let store = Store::at(args.cassette)?;
    let outcome = repair(&store, &context.identities()?, &context.job).await?;
    report::say(format_args!("rebuilt the index of {store}"));
    if context.json {
        report::json(json!({"cassette": store.to_string(), "losses": report::losses_as_json(&outcome.losses)}))?;
    }
    Ok(report::status(context, &outcome))
}
