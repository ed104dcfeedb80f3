//! Runs a writer's jobs on every core, within a budget of bytes.

use std::sync::{Arc, OnceLock};

use tokio::sync::Semaphore;
use tokio::task::JoinHandle;

use crate::{Error, Result};

const BUDGET_BYTES: u32 = 48 << 20;
/// What a job costs apart from its data.
const JOB_BYTES: usize = 16 << 10;

pub(super) struct Pipeline {
    budget: Arc<Semaphore>,
    failure: Arc<OnceLock<Error>>,
}

impl Pipeline {
    pub fn new() -> Self {
        Self { budget: Arc::new(Semaphore::new(BUDGET_BYTES as usize)), failure: Arc::default() }
    }

    /// Starts a job that holds `bytes`, once there is room for them.
    pub async fn spawn<T: Send + 'static>(
        &self,
        bytes: usize,
        job: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<JoinHandle<Result<T>>> {
        let cost = (bytes + JOB_BYTES).min(BUDGET_BYTES as usize) as u32;
        let permit = Arc::clone(&self.budget).acquire_many_owned(cost).await.map_err(Error::failed)?;
        self.check()?;
        let failure = Arc::clone(&self.failure);
        Ok(tokio::spawn(async move {
            let outcome = job.await.inspect_err(|error| drop(failure.set(error.clone())));
            drop(permit);
            outcome
        }))
    }

    /// Waits for every job that was started.
    pub async fn drain(&self) -> Result<()> {
        drop(self.budget.acquire_many(BUDGET_BYTES).await.map_err(Error::failed)?);
        self.check()
    }

    /// Fails if any job has.
    pub fn check(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }
}
