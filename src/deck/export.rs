//! Writes a cassette in another format.
