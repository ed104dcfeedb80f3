//! kcr's command line and cassettes.
