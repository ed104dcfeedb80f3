//! Sound as records: one key on one partition.

mod assembler;
mod listener;
mod selection;
mod sender;
mod subscription;
mod wire;

pub(super) use listener::Listener;
pub use selection::{Selection, StreamId};
pub(super) use sender::{Address, Sender};
pub(super) use wire::{FORMAT_HEADER, Label, Wrapping};
