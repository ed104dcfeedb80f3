//! Other programs' formats: text, JSON Lines and Avro.

pub(crate) mod avro;
mod input;
pub mod jsonl;

pub use input::{Drafts, Input, LineKey};
