//! Single keys from the terminal, whose settings are put back on every exit that we can catch.

use std::io;
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use rustix::process::{self, Signal};
use rustix::stdio::stdin;
use rustix::termios::{self, LocalModes, OptionalActions, SpecialCodeIndex, Termios};
use tokio::signal::unix::{SignalKind, signal};

/// Besides those that stop the job, the signals that are sent to end a program.
const FATAL_SIGNALS: [Signal; 5] = [Signal::HUP, Signal::QUIT, Signal::USR1, Signal::USR2, Signal::ALARM];
const DISABLED_KEY: u8 = if cfg!(target_os = "linux") { 0 } else { 0xff };

/// Global, because a forced quit may come from any thread.
static STATE: Mutex<TerminalState> = Mutex::new(TerminalState { original: None, is_released: false });

struct TerminalState {
    /// The settings to put back, while ours are in force.
    original: Option<Termios>,
    is_released: bool,
}

/// The terminal on standard input, until this is dropped.
pub struct Terminal(());

impl Terminal {
    /// Nothing if standard input is not a terminal.
    pub fn on_stdin() -> Option<Self> {
        termios::isatty(stdin()).then_some(Self(()))
    }

    /// What was typed since the last call, or nothing while we are in the background. It never waits.
    ///
    /// Each call sets the terminal up if need be, since a shell puts its own settings back whenever it stops a job.
    pub fn typed(&self) -> io::Result<Option<Vec<u8>>> {
        let mut state = state();
        if state.is_released || !is_in_foreground() {
            return Ok(None);
        }
        let present = termios::tcgetattr(stdin())?;
        if state.original.is_none() || present.local_modes.contains(LocalModes::ICANON) {
            release_on_fatal_signals();
            let ours = for_single_keys(state.original.insert(present));
            termios::tcsetattr(stdin(), OptionalActions::Now, &ours)?;
        }
        let mut typed = vec![0; rustix::io::ioctl_fionread(stdin())?.min(256) as usize];
        if !typed.is_empty() {
            let length = rustix::io::read(stdin(), &mut typed[..])?;
            typed.truncate(length);
        }
        Ok(Some(typed))
    }

    /// Does what Ctrl-Z would have done, with the terminal put back first.
    pub fn suspend(&self) -> io::Result<()> {
        let mut state = state();
        state.put_back();
        Ok(process::kill_current_process_group(Signal::TSTP)?)
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        release();
    }
}

/// Puts the terminal back for good.
pub fn release() {
    let mut state = state();
    state.is_released = true;
    state.put_back();
}

impl TerminalState {
    fn put_back(&mut self) {
        // In the background, the terminal and its settings are the shell's.
        if let Some(original) = self.original.take().filter(|_| is_in_foreground()) {
            let _ = termios::tcsetattr(stdin(), OptionalActions::Now, &original);
        }
    }
}

fn state() -> MutexGuard<'static, TerminalState> {
    STATE.lock().unwrap_or_else(PoisonError::into_inner)
}

fn is_in_foreground() -> bool {
    termios::tcgetpgrp(stdin()) == Ok(process::getpgrp())
}

/// Output and Ctrl-C stay as they are. Ctrl-Z becomes a key, so that we can act before we are stopped.
fn for_single_keys(original: &Termios) -> Termios {
    let mut ours = original.clone();
    ours.local_modes.remove(LocalModes::ICANON | LocalModes::ECHO);
    ours.special_codes[SpecialCodeIndex::VMIN] = 1;
    ours.special_codes[SpecialCodeIndex::VTIME] = 0;
    ours.special_codes[SpecialCodeIndex::VSUSP] = DISABLED_KEY;
    ours
}

/// A handler cannot be taken away again, so these stay until the program ends.
fn release_on_fatal_signals() {
    static LISTENING: Once = Once::new();
    LISTENING.call_once(|| {
        for number in FATAL_SIGNALS.map(Signal::as_raw) {
            let Ok(mut signals) = signal(SignalKind::from_raw(number)) else { continue };
            tokio::spawn(async move {
                if signals.recv().await.is_some() {
                    release();
                    std::process::exit(128 + number);
                }
            });
        }
    });
}
