//! The one way to bound memory: a budget of bytes, shared by whatever holds data in a queue or in flight.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// Clones share the same bytes.
#[derive(Clone, Debug)]
pub(crate) struct Budget {
    free: Arc<Semaphore>,
    total_bytes: u32,
}

/// Bytes taken from a [`Budget`]. Dropping it gives them back.
#[derive(Debug)]
pub(crate) struct Reservation {
    _permit: Option<OwnedSemaphorePermit>,
}

impl Budget {
    pub fn new(total_bytes: u32) -> Self {
        Self { free: Arc::new(Semaphore::new(total_bytes as usize)), total_bytes }
    }

    /// Waits, in order of arrival, until there is room. More than the whole budget waits until it is alone.
    pub async fn reserve(&self, bytes: usize) -> Reservation {
        let bytes = bytes.min(self.total_bytes as usize) as u32;
        Reservation { _permit: Arc::clone(&self.free).acquire_many_owned(bytes).await.ok() }
    }

    /// Takes the bytes only if they are free now.
    pub fn try_reserve(&self, bytes: usize) -> Option<Reservation> {
        let permit = Arc::clone(&self.free).try_acquire_many_owned(bytes.try_into().ok()?).ok()?;
        Some(Reservation { _permit: Some(permit) })
    }
}
