//! TLS, SASL and settings files.
