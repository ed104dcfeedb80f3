//! `ktape audio`.

use ktape::{Error, Result};

use super::{Context, Status};

/// Not built yet
#[derive(clap::Args)]
#[command(hide = true, after_help = "ktape audio")]
pub struct Args {}

pub async fn run(_: Args, _: &Context) -> Result<Status> {
    Err(Error::usage("audio is not built yet"))
}
