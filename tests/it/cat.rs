//! `ktape cat`.
