//! `ktape count`.
