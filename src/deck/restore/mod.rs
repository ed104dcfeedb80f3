//! Restores a cassette to a cluster.
