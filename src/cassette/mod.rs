//! The cassette format and its stores.
