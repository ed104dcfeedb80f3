//! Rebuilds a damaged cassette's index.

use crate::Result;
use crate::cassette::{Identities, Store, maintenance};
use crate::pipeline::{Job, Outcome};

/// Afterwards the cassette verifies, and each range that could not be saved is a loss.
pub async fn repair(store: &Store, identities: &Identities, job: &Job) -> Result<Outcome> {
    for (partition, loss) in job.unless_stopped(maintenance::repair(store, identities)).await? {
        job.report_loss(&partition, loss);
    }
    Ok(job.outcome(true))
}
