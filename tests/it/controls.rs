//! The keys that control `ktape play`.
