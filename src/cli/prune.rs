//! `ktape prune`.

use ktape::{Error, Result};

use super::{Context, Status};

/// Not built yet
#[derive(clap::Args)]
#[command(hide = true, after_help = "ktape prune")]
pub struct Args {}

pub async fn run(_: Args, _: &Context) -> Result<Status> {
    Err(Error::usage("prune is not built yet"))
}
