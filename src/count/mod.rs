//! The exactly-once word count.
