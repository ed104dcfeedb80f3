//! kcr's cassettes.
