//! The backend of a build without the `devices` feature.

use std::time::Duration;

use super::{Callback, DeviceInfo};
use crate::audio::Format;
use crate::{Error, Result};

fn left_out() -> Error {
    Error::failed("this ktape was built without sound devices").hint("build it with the `devices` feature")
}

pub(super) fn list() -> Result<Vec<DeviceInfo>> {
    Err(left_out())
}

pub(super) enum RunningDevice {}

impl RunningDevice {
    pub(super) fn open(_: Option<&str>, _: Format, _: Duration, _: Callback) -> Result<(Self, String)> {
        Err(left_out())
    }

    pub(super) fn take_activity(&self) -> bool {
        match *self {}
    }

    pub(super) fn fault(&self) -> Option<&'static str> {
        match *self {}
    }
}
