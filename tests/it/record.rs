//! `ktape record`.
