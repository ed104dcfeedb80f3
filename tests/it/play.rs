//! `ktape play`.
