//! `ktape info`.
