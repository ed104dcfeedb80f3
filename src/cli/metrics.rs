//! Serves a job's counters to Prometheus.
