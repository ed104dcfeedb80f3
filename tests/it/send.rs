//! `ktape send`.
