//! Sound through Kafka.
