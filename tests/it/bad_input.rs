//! Bad input gets one clear message and the right exit status.
