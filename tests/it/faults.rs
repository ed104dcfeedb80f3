//! Recording and playing while things break.
