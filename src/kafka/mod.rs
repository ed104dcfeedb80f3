//! A Kafka client that moves whole batches.

pub mod settings;

pub use settings::Settings;
