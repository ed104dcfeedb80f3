//! What every verb is given: the way to its cluster, its job, and the global flags.

use std::sync::Arc;

use ktape::Result;
use ktape::cassette::{Identities, Store};
use ktape::kafka::Cluster;
use ktape::pipeline::{Job, Selection};

use super::connection::{ConnectionArgs, Role};
use super::progress::ProgressDisplay;

pub struct Context {
    pub connection: ConnectionArgs,
    pub json: bool,
    /// What `--identity` gave.
    pub identity: Vec<String>,
    /// The first Ctrl-C or SIGTERM stops it.
    pub job: Job,
}

impl Context {
    pub fn identities(&self) -> Result<Identities> {
        // Scripts pass variables that are not set.
        Identities::parse(&Vec::from_iter(self.identity.iter().filter(|text| !text.is_empty())))
    }

    /// All of a cassette, with the user's keys.
    pub fn selection(&self, store: Store) -> Result<Selection> {
        Ok(Selection { identities: self.identities()?, ..Selection::whole(store) })
    }

    pub async fn cluster(&self, role: Role) -> Result<Cluster> {
        self.job.unless_stopped(Cluster::connect(self.connection.settings(role)?)).await
    }

    /// Runs the job's work under a progress bar.
    pub async fn with_progress<T>(&self, doing: &'static str, work: impl Future<Output = T>) -> T {
        let _progress = ProgressDisplay::show(doing, Arc::clone(&self.job.counters));
        work.await
    }
}
