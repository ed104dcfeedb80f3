//! `ktape export`.
