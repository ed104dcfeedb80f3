//! Rebuilds a damaged cassette's index.

use crate::Result;
use crate::cassette::{Identities, Store, maintenance};
use crate::pipeline::{Job, Outcome};

/// Afterwards the cassette verifies, and each range that could not be saved is a loss.
pub async fn repair(store: &Store, identities: &Identities, job: &Job) -> Result<Outcome> {
    let repaired = job.unless_stopped(maintenance::repair(store, identities)).await?;
    repaired.losses.into_iter().for_each(|(partition, loss)| job.report_loss(&partition, loss));
    repaired.failures.into_iter().for_each(|error| job.report_failure(error));
    Ok(job.outcome(true))
}
