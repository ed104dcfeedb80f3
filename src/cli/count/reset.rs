//! `ktape count reset`.

use std::io::{self, IsTerminal};

use ktape::count::{Application, Reset};
use ktape::{Error, Result};
use serde_json::json;

use crate::cli::connection::Role;
use crate::cli::{Context, Status, report, show};

/// Delete the counts and positions, so that the next run counts from the beginning
#[derive(clap::Args)]
#[group(skip)]
#[command(after_help = "Example:\n  ktape count reset --application-id word-count-app")]
pub struct Args {
    /// Do not ask first
    #[arg(short, long)]
    yes: bool,
}

pub async fn run(args: Args, application: &Application, context: &Context) -> Result<Status> {
    let cluster = context.cluster(Role::Both).await?;
    let reset = context.job.unless_stopped(Reset::prepare(&cluster, application)).await?;
    if reset.is_empty() {
        report::say(format_args!("{application} has nothing to delete"));
    } else {
        report::say("This deletes:");
        reset.topics.iter().for_each(|topic| report::say(format_args!("  the topic {topic}")));
        let offsets = show::counted(reset.offsets as u64, "offset");
        report::say(format_args!("  the consumer group {application}, with its {offsets}"));
        report::say("The input and the output stay, and the next run writes its counts from 1 again.");
        if !args.yes {
            context.job.unless_stopped(confirm()).await?;
        }
        context.job.unless_stopped(reset.run()).await?;
        report::say(format_args!("reset {application}"));
    }
    if context.json {
        let topics: Vec<&str> = reset.topics.iter().map(|topic| &**topic).collect();
        report::json(json!({"topics": topics, "offsets": reset.offsets}))?;
    }
    Ok(Status::Done)
}

async fn confirm() -> Result<()> {
    if !io::stdin().is_terminal() {
        return Err(Error::usage("nothing was deleted, as there is no terminal to ask on").hint("add --yes"));
    }
    report::say("Continue? [y/N]");
    let answer = tokio::task::spawn_blocking(|| io::stdin().lines().next().transpose()).await??.unwrap_or_default();
    let agreed = ["y", "yes"].iter().any(|yes| answer.trim().eq_ignore_ascii_case(yes));
    if agreed { Ok(()) } else { Err(Error::failed("nothing was deleted")) }
}
