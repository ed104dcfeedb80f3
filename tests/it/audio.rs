//! `ktape audio`.
