//! The deck's buttons: keys in, [`Control`]s out.

use std::io;
use std::time::Duration;

use ktape::pipeline::{Control, Job, Pace};
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};

use super::terminal::Terminal;
use crate::cli::report;

const KEYS: &str = "keys: space pause, + faster, - slower, s step, f skip 10 s, q quit";
const UNPACED_KEYS: &str = "keys: space pause, q quit";
const SKIP: Duration = Duration::from_secs(10);
/// How many times the speed may be doubled or halved.
const MAX_DOUBLINGS: i32 = 10;
const LOOK_EVERY: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Button {
    Pause,
    Faster,
    Slower,
    Step,
    Skip,
    Quit,
    Suspend,
    Help,
}

struct Panel {
    terminal: Terminal,
    controls: UnboundedSender<Control>,
    job: Job,
    pace: Pace,
    doublings: i32,
    paused: bool,
}

/// Runs `play`, and passes it the keys that are pressed meanwhile, if standard input is a terminal.
pub async fn with_keys<T>(pace: Pace, job: &Job, play: impl AsyncFnOnce(UnboundedReceiver<Control>) -> T) -> T {
    let (controls, presses) = mpsc::unbounded_channel();
    let listening = async {
        if let Some(terminal) = Terminal::on_stdin() {
            // A terminal that has gone is no reason to stop playing.
            let _ = Panel { terminal, controls, job: job.clone(), pace, doublings: 0, paused: false }.listen().await;
        }
        std::future::pending().await
    };
    tokio::select! {
        biased;
        never = listening => never,
        played = play(presses) => played,
    }
}

impl Panel {
    async fn listen(mut self) -> io::Result<()> {
        let mut is_introduced = false;
        loop {
            if let Some(typed) = self.terminal.typed()? {
                if !std::mem::replace(&mut is_introduced, true) {
                    self.press(Button::Help).await?;
                }
                for button in buttons(&typed) {
                    self.press(button).await?;
                }
            }
            tokio::time::sleep(LOOK_EVERY).await;
        }
    }

    async fn press(&mut self, button: Button) -> io::Result<()> {
        match button {
            Button::Quit => self.job.stop.cancel(),
            Button::Suspend => self.suspend().await?,
            Button::Pause => {
                self.paused = !self.paused;
                self.send(Control::TogglePause);
                report::say(if self.paused { "paused" } else { "resumed" });
            }
            _ if self.pace == Pace::Unpaced => report::say(UNPACED_KEYS),
            Button::Help => report::say(KEYS),
            Button::Faster => self.double_speed(1),
            Button::Slower => self.double_speed(-1),
            Button::Step => {
                self.paused = true;
                self.send(Control::Step);
                report::say("stepped one record; paused");
            }
            Button::Skip => {
                self.send(Control::Skip(SKIP));
                report::say(format_args!("skipped {} s", SKIP.as_secs()));
            }
        }
        Ok(())
    }

    fn double_speed(&mut self, times: i32) {
        if (self.doublings + times).abs() <= MAX_DOUBLINGS {
            self.doublings += times;
            self.send(Control::ScaleSpeed(2_f64.powi(times)));
        }
        let factor = 2_f64.powi(self.doublings);
        match self.pace {
            Pace::Rate(rate) => report::say(format_args!("speed {}x", rate * factor)),
            Pace::PerSecond(records) => report::say(format_args!("speed {} records a second", records * factor)),
            Pace::Unpaced => {}
        }
    }

    /// The tape stands still meanwhile, or all that fell due would go out in one burst.
    async fn suspend(&mut self) -> io::Result<()> {
        let toggle_unless_paused = || (!self.paused).then(|| self.send(Control::TogglePause));
        toggle_unless_paused();
        tokio::time::sleep(LOOK_EVERY).await;
        let suspended = self.terminal.suspend();
        tokio::time::sleep(LOOK_EVERY).await;
        toggle_unless_paused();
        suspended
    }

    fn send(&self, control: Control) {
        // Playback may just have ended.
        let _ = self.controls.send(control);
    }
}

fn buttons(mut typed: &[u8]) -> Vec<Button> {
    let mut buttons = Vec::new();
    while let Some(key) = typed.split_off_first() {
        buttons.extend(match key.to_ascii_lowercase() {
            b' ' | b'p' => Some(Button::Pause),
            b'+' | b'=' => Some(Button::Faster),
            b'-' => Some(Button::Slower),
            b's' | b'.' => Some(Button::Step),
            b'f' => Some(Button::Skip),
            b'q' => Some(Button::Quit),
            b'?' | b'h' => Some(Button::Help),
            0x1a => Some(Button::Suspend),
            0x1b => arrow(&mut typed),
            _ => None,
        });
    }
    buttons
}

/// Takes the rest of an escape sequence, so that no other special key is read as letters.
fn arrow(typed: &mut &[u8]) -> Option<Button> {
    let sequence = typed.strip_prefix(b"[").or(typed.strip_prefix(b"O"))?;
    let end = sequence.iter().position(|byte| (b'@'..=b'~').contains(byte))?;
    *typed = &sequence[end + 1..];
    match sequence[end] {
        b'A' => Some(Button::Faster),
        b'B' => Some(Button::Slower),
        b'C' => Some(Button::Skip),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arrows_are_buttons_and_other_special_keys_are_not() {
        let (end, f2) = ("\x1b[F", "\x1bOQ");
        let typed = format!("\x1b[A{end}\x1bOB{f2}\x1b[1;5Cx\x1bQ");
        assert_eq!(buttons(typed.as_bytes()), [Button::Faster, Button::Slower, Button::Skip, Button::Quit]);
    }
}
