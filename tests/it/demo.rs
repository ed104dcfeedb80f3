//! `ktape demo`.
