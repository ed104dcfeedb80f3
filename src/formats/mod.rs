//! Other programs' formats: text, JSON Lines and Avro.

pub(crate) mod avro;
mod input;
pub mod jsonl;
pub(crate) mod kcr;
mod record;
pub(crate) mod segments;

pub use input::{Input, InputRecords};
pub use record::InputRecord;
