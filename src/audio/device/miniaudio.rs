//! All that touches miniaudio. It loads the system's sound library when asked, so ktape starts without one.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use maudio::MaudioError;
use maudio::audio::sample_rate::SampleRate;
use maudio::backend::Backend;
use maudio::context::{Context, ContextBuilder, ContextOps, EnumerateControl};
use maudio::device::Device;
use maudio::device::device_builder::{DeviceBuilder, DeviceBuilderOps};
use maudio::device::device_id::DeviceId;
use maudio::device::device_type::DeviceType;

use super::{Callback, DeviceInfo, Direction, choose};
use crate::audio::Format;
use crate::{Error, Result};

/// The default list ends with a backend that "records" zeros on a machine with no sound.
const BACKENDS: [Backend; 4] = [Backend::Wasapi, Backend::CoreAudio, Backend::PulseAudio, Backend::Alsa];
/// How ALSA describes its `null` device, which does the same.
const ALSA_NULL: &str = "Discard all samples";

pub(super) fn list() -> Result<Vec<DeviceInfo>> {
    Ok(enumerate(&context()?)?.0)
}

fn context() -> Result<Context> {
    let context = ContextBuilder::new().preferred_backends(BACKENDS).build();
    context
        .map_err(|error| Error::failed(format_args!("there is no sound device: no sound system was found ({error})")))
}

fn enumerate(context: &Context) -> Result<(Vec<DeviceInfo>, Vec<DeviceId>)> {
    let (mut devices, mut ids) = (Vec::new(), Vec::new());
    let listed = context.enumerate_devices(|kind, device| {
        if !device.name().starts_with(ALSA_NULL) {
            let direction = if kind == DeviceType::Capture { Direction::Input } else { Direction::Output };
            devices.push(DeviceInfo { name: device.name().into(), direction, default: device.is_default() });
            ids.push(device.id());
        }
        EnumerateControl::Continue
    });
    listed.map_err(|error| Error::failed(format_args!("cannot list the sound devices ({error})")))?;
    Ok((devices, ids))
}

pub(super) struct RunningDevice {
    device: Device<i32>,
    direction: Direction,
    active: Arc<AtomicBool>,
}

impl RunningDevice {
    /// Starts a device, and says what it is called.
    pub(super) fn open(
        name: Option<&str>,
        format: Format,
        period: Duration,
        callback: Callback,
    ) -> Result<(Self, String)> {
        let direction = if matches!(callback, Callback::Input(_)) { Direction::Input } else { Direction::Output };
        let context = context()?;
        let (devices, ids) = enumerate(&context)?;
        let (index, chosen) = choose(&devices, direction, name)?;
        // The system moves an unnamed stream when its device is unplugged. That suits speakers, but it would turn a
        // microphone into a recording of them.
        let id = ids.get(index).filter(|_| name.is_some() || direction == Direction::Input);
        let active = Arc::default();
        let device = start(&context, id, format, period, callback, Arc::clone(&active)).map_err(|error| {
            Error::failed(format_args!("cannot open the sound device {:?} for {format} ({error})", chosen.name))
        })?;
        Ok((Self { device, direction, active }, chosen.name.clone()))
    }

    /// Whether any sound has passed since the last call.
    pub(super) fn take_activity(&self) -> bool {
        self.active.swap(false, Relaxed)
    }

    pub(super) fn fault(&self) -> Option<&'static str> {
        let state = self.device.get_state_notifier()?;
        if state.stopped() || self.device.data_callback_panicked() {
            return Some("it stopped");
        }
        (state.rerouted() && self.direction == Direction::Input).then_some("the system put another in its place")
    }
}

fn start(
    context: &Context,
    id: Option<&DeviceId>,
    format: Format,
    period: Duration,
    callback: Callback,
    active: Arc<AtomicBool>,
) -> Result<Device<i32>, MaudioError> {
    // The callbacks' first argument is unsound to use.
    let mut device = match callback {
        Callback::Input(mut captured) => {
            let mut builder = DeviceBuilder::capture().i32();
            if let Some(id) = id {
                builder.capture_device_id(id);
            }
            configure(builder.capture_channels(format.channels.into()), context, format, period)?;
            builder.with_callback(move |_, samples| {
                active.store(true, Relaxed);
                captured(samples);
            })?
        }
        Callback::Output(mut wanted) => {
            let mut builder = DeviceBuilder::playback().i32();
            if let Some(id) = id {
                builder.playback_device_id(id);
            }
            configure(builder.playback_channels(format.channels.into()), context, format, period)?;
            builder.with_callback(move |_, samples| {
                active.store(true, Relaxed);
                wanted(samples);
            })?
        }
    };
    device.device_start()?;
    Ok(device)
}

fn configure(
    builder: &mut impl DeviceBuilderOps,
    context: &Context,
    format: Format,
    period: Duration,
) -> Result<(), MaudioError> {
    builder.context(context).sample_rate(SampleRate::try_from(format.sample_rate)?).state_notifier();
    // Despite its name, this turns fixed sizes off, which saves a period of delay.
    builder.fixed_callback_size(true).period_size_millis(period.as_millis() as u32);
    Ok(())
}
