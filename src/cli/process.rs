//! How the process ends early: by a signal or a panic.

use std::time::Duration;

use ktape::pipeline::Job;
use ktape::{Error, Result};
use tokio::signal::unix::{SignalKind, signal};

use super::play::terminal;
use super::report::{self, Status};

/// How long a stop may take before the user is told how to force it.
const SLOW_STOP: Duration = Duration::from_secs(2);

/// A task that panics could otherwise pass for one that has finished. Every verb is safe to kill at any moment.
pub fn exit_on_panic(job: Job, json: bool) {
    std::panic::set_hook(Box::new(move |panic| {
        terminal::release();
        let error =
            Error::failed(panic.to_string().replace('\n', " ")).at("internal error").hint("please report this bug");
        std::process::exit(report::failure(&job, json, &error) as i32);
    }));
}

pub fn stop_on_signals(job: &Job) -> Result<()> {
    let (mut interrupts, mut terminations) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let stop = job.stop.clone();
    tokio::spawn(async move {
        let mut next_signal = async || tokio::select! { _ = interrupts.recv() => {}, _ = terminations.recv() => {} };
        next_signal().await;
        stop.cancel();
        // `timeout` and terminals may deliver one signal twice, so only a later one means to quit.
        let _ = tokio::time::timeout(SLOW_STOP, async {
            loop {
                next_signal().await
            }
        })
        .await;
        report::say("finishing what is under way; press Ctrl-C again to quit at once");
        next_signal().await;
        terminal::release();
        std::process::exit(Status::Interrupted as i32);
    });
    Ok(())
}
