//! The choice of timestamps for the records that a sink writes.

/// Which time a record is stamped with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Timestamps {
    /// The time of sending.
    Now,
    /// The one that it came with.
    Original,
}
