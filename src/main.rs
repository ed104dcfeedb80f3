//! The `ktape` command.

fn main() {}
