//! Microphones and speakers.
//!
//! A sound library can hang in any call once its server has gone. So each device lives on a thread of its own, which
//! nobody waits for without a time limit.

#[cfg_attr(feature = "devices", path = "miniaudio.rs")]
#[cfg_attr(not(feature = "devices"), path = "absent.rs")]
mod backend;
mod drops;
mod microphone;
mod speakers;

use std::fmt;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use serde::Serialize;
use tokio::sync::oneshot;
use tokio::time::timeout;

pub(super) use microphone::{Captured, Microphone};
pub use speakers::Playout;
pub(super) use speakers::Speakers;

use super::Format;
use crate::{Error, Parameter, Result};

const OPEN_LIMIT: Duration = Duration::from_secs(4);
const CLOSE_LIMIT: Duration = Duration::from_secs(1);
const CHECK_INTERVAL: Duration = Duration::from_millis(100);
/// Counted in checks, not in time, so that a suspended process does not wake up to a false alarm.
const IDLE_CHECKS_LIMIT: u32 = 25;

/// A device's buffer. A shorter one means less delay, and more risk of a glitch on a busy machine.
const SHORTEST_PERIOD: Duration = Duration::from_millis(20);
const LONGEST_PERIOD: Duration = Duration::from_millis(100);

/// Devices take and give 32-bit samples, which hold every narrower integer exactly.
const FULL_SCALE: f64 = 2_147_483_648.0;

/// Which way sound passes through a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Direction {
    /// A microphone.
    Input,
    /// Speakers.
    Output,
}

impl fmt::Display for Direction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(if *self == Self::Input { "input" } else { "output" })
    }
}

/// A device that the system offers.
#[derive(Clone, Debug, Serialize)]
pub struct DeviceInfo {
    /// What it is chosen by.
    pub name: String,
    /// Whether it records or plays.
    pub direction: Direction,
    /// Whether it is the system's choice.
    pub default: bool,
}

/// The system's sound devices.
pub async fn devices() -> Result<Vec<DeviceInfo>> {
    let (sender, listed) = oneshot::channel();
    thread::Builder::new().spawn(move || sender.send(backend::list()))?;
    let devices = answer(listed).await?;
    if devices.is_empty() { Err(Error::failed("there is no sound device")) } else { Ok(devices) }
}

async fn answer<T>(receiver: oneshot::Receiver<Result<T>>) -> Result<T> {
    let answer = timeout(OPEN_LIMIT, receiver).await.ok().and_then(Result::ok);
    answer.unwrap_or_else(|| Err(Error::failed("the sound system does not answer, so no device can be opened")))
}

/// Finds the device that `name` means: by all of its name, or by a part that only one has. Without a name, the default.
#[cfg_attr(not(feature = "devices"), allow(dead_code))]
fn choose<'a>(devices: &'a [DeviceInfo], direction: Direction, name: Option<&str>) -> Result<(usize, &'a DeviceInfo)> {
    let offered = || devices.iter().enumerate().filter(|(_, device)| device.direction == direction);
    let none = || Error::failed(format_args!("there is no sound {direction} device"));
    let names = || offered().map(|(_, device)| format!("{:?}", device.name)).collect::<Vec<_>>().join(", ");
    let first = offered().next().ok_or_else(none)?;
    let Some(name) = name else {
        let chosen = offered().find(|(_, device)| device.default).unwrap_or(first);
        // PulseAudio's placeholders for a missing device: the sound of the speakers, and a sink that plays nothing.
        if chosen.1.name.starts_with("Monitor of ") || chosen.1.name == "Dummy Output" {
            let placeholder = format_args!("the default is {:?}; to use one of {}, name it", chosen.1.name, names());
            return Err(none().hint_with(placeholder, Parameter::Device));
        }
        return Ok(chosen);
    };
    let alike: Vec<_> =
        offered().filter(|(_, device)| device.name.to_lowercase().contains(&name.to_lowercase())).collect();
    let only = alike.first().filter(|_| alike.len() == 1);
    alike.iter().find(|(_, device)| device.name.eq_ignore_ascii_case(name)).or(only).copied().ok_or_else(|| {
        let how_many = if alike.is_empty() { "no" } else { "more than one" };
        Error::failed(format_args!("{how_many} {direction} device is called {name:?}"))
            .hint(format_args!("choose from {}", names()))
    })
}

type OnCaptured = Box<dyn FnMut(&[i32]) + Send>;
type OnWanted = Box<dyn FnMut(&mut [i32]) + Send>;

/// Runs on the sound library's thread, whenever it has or wants samples.
#[cfg_attr(not(feature = "devices"), allow(dead_code))]
enum Callback {
    Input(OnCaptured),
    Output(OnWanted),
}

/// A running device. The library converts whatever format the hardware lacks.
struct Device {
    name: String,
    /// Dropped to stop the device.
    stop: Option<mpsc::Sender<()>>,
    /// Says why the device was lost, and closes when it has been released.
    faults: tokio::sync::mpsc::Receiver<&'static str>,
}

impl Device {
    async fn open(name: Option<&str>, format: Format, period: Duration, callback: Callback) -> Result<Self> {
        let name = name.map(str::to_owned);
        let ((opened, opening), (stop, stopped)) = (oneshot::channel(), mpsc::channel());
        let (fault, faults) = tokio::sync::mpsc::channel(1);
        thread::Builder::new().name("sound device".into()).spawn(move || {
            match backend::RunningDevice::open(name.as_deref(), format, period, callback) {
                Ok((running, name)) => {
                    let _ = opened.send(Ok(name));
                    let _ = watch(&running, &stopped).map(|cause| fault.try_send(cause));
                }
                Err(error) => drop(opened.send(Err(error))),
            }
        })?;
        Ok(Self { name: answer(opening).await?, stop: Some(stop), faults })
    }

    /// Waits until the device is lost.
    async fn lost(&mut self) -> Error {
        let cause = self.faults.recv().await.unwrap_or("it was closed");
        self.faults.close();
        Error::failed(format_args!("the sound device {:?} was lost: {cause}", self.name))
    }

    async fn close(&mut self) {
        self.stop = None;
        let _ = timeout(CLOSE_LIMIT, self.faults.recv()).await;
    }
}

/// Watches a device until it is told to stop, or the device fails. One that vanishes often just goes quiet.
fn watch(running: &backend::RunningDevice, stopped: &mpsc::Receiver<()>) -> Option<&'static str> {
    let mut idle_checks = 0;
    while stopped.recv_timeout(CHECK_INTERVAL) == Err(RecvTimeoutError::Timeout) {
        idle_checks = if running.take_activity() { 0 } else { idle_checks + 1 };
        let fault = running.fault().or((idle_checks >= IDLE_CHECKS_LIMIT).then_some("it stopped answering"));
        if fault.is_some() {
            return fault;
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(default: &str, name: Option<&str>) -> Result<String> {
        let inputs = ["Monitor of USB Audio", "USB Audio", "Webcam"];
        let devices =
            inputs.map(|name| DeviceInfo { name: name.into(), direction: Direction::Input, default: name == default });
        choose(&devices, Direction::Input, name).map(|(_, device)| device.name.clone())
    }

    #[test]
    fn a_device_is_found_by_its_name_or_an_unambiguous_part() {
        assert_eq!(chosen("Webcam", None).unwrap(), "Webcam");
        assert_eq!(chosen("Webcam", Some("usb audio")).unwrap(), "USB Audio");
        assert_eq!(chosen("Webcam", Some("monitor")).unwrap(), "Monitor of USB Audio");
        assert!(chosen("Webcam", Some("usb")).unwrap_err().to_string().starts_with("more than one input device"));
    }

    #[test]
    fn the_speakers_are_never_the_default_microphone() {
        let error = chosen("Monitor of USB Audio", None).unwrap_err().to_string();
        assert!(error.starts_with("there is no sound input device"), "{error}");
    }
}
