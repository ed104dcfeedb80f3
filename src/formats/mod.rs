//! Other programs' formats: text, JSON Lines and Avro.

pub(crate) mod avro;
mod input;
pub mod jsonl;
mod record;

pub use input::{Input, InputRecords};
pub use record::InputRecord;
