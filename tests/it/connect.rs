//! `ktape connect`.
