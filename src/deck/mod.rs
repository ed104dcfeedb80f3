//! The jobs of a tape deck.
