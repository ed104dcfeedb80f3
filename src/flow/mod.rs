//! Sources and sinks over topics and cassettes.
