//! Playback from the keyboard: keys in, [`Control`]s out.

use std::io;
use std::time::Duration;

use ktape::pipeline::{Control, Job, Pace};
use terminput::{Event, KeyCode, KeyEvent, KeyModifiers};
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
enum KeyCommand {
    Pause,
    Faster,
    Slower,
    Step,
    Skip,
    Quit,
    Suspend,
    Help,
}

struct Keyboard {
    terminal: Terminal,
    controls: UnboundedSender<Control>,
    job: Job,
    pace: Pace,
    doublings: i32,
    paused: bool,
}

/// Runs `play`, and passes it the keys that are pressed meanwhile, if standard input is a terminal.
pub async fn with_keys<T>(pace: Pace, job: &Job, play: impl AsyncFnOnce(UnboundedReceiver<Control>) -> T) -> T {
    let (controls, received) = mpsc::unbounded_channel();
    let listening = async {
        if let Some(terminal) = Terminal::on_stdin() {
            // A terminal that has gone is no reason to stop playing.
            let _ = Keyboard { terminal, controls, job: job.clone(), pace, doublings: 0, paused: false }.listen().await;
        }
        std::future::pending().await
    };
    tokio::select! {
        biased;
        never = listening => never,
        played = play(received) => played,
    }
}

impl Keyboard {
    async fn listen(mut self) -> io::Result<()> {
        let mut is_introduced = false;
        loop {
            if let Some(typed) = self.terminal.typed()? {
                if !std::mem::replace(&mut is_introduced, true) {
                    self.press(KeyCommand::Help).await?;
                }
                for command in commands(&typed) {
                    self.press(command).await?;
                }
            }
            tokio::time::sleep(LOOK_EVERY).await;
        }
    }

    async fn press(&mut self, command: KeyCommand) -> io::Result<()> {
        match command {
            KeyCommand::Quit => self.job.stop.cancel(),
            KeyCommand::Suspend => self.suspend().await?,
            KeyCommand::Pause => {
                self.paused = !self.paused;
                self.send(Control::TogglePause);
                report::say(if self.paused { "paused" } else { "resumed" });
            }
            _ if self.pace == Pace::Unpaced => report::say(UNPACED_KEYS),
            KeyCommand::Help => report::say(KEYS),
            KeyCommand::Faster => self.double_speed(1),
            KeyCommand::Slower => self.double_speed(-1),
            KeyCommand::Step => {
                self.paused = true;
                self.send(Control::Step);
                report::say("stepped one record; paused");
            }
            KeyCommand::Skip => {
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

    /// Playback is paused meanwhile, or all that fell due would go out in one burst.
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

fn commands(typed: &[u8]) -> Vec<KeyCommand> {
    let (mut commands, mut start) = (Vec::new(), 0);
    for end in 1..=typed.len() {
        match Event::parse_from(&typed[start..end]) {
            // The key's sequence goes on.
            Ok(None) => continue,
            Ok(Some(Event::Key(key))) if key.code == KeyCode::Esc => continue,
            Ok(Some(Event::Key(key))) => commands.extend(command(key)),
            _ => {}
        }
        start = end;
    }
    commands
}

fn command(key: KeyEvent) -> Option<KeyCommand> {
    use KeyCode::{Char, Down, Right, Up};
    match key.code {
        Char(letter) if key.modifiers.contains(KeyModifiers::CTRL) => (letter == 'z').then_some(KeyCommand::Suspend),
        Char(' ' | 'p' | 'P') => Some(KeyCommand::Pause),
        Char('+' | '=') | Up => Some(KeyCommand::Faster),
        Char('-') | Down => Some(KeyCommand::Slower),
        Char('s' | 'S' | '.') => Some(KeyCommand::Step),
        Char('f' | 'F') | Right => Some(KeyCommand::Skip),
        Char('q' | 'Q') => Some(KeyCommand::Quit),
        Char('?' | 'h' | 'H') => Some(KeyCommand::Help),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arrows_are_commands_and_other_special_keys_are_not() {
        let (end, f2) = ("\x1b[F", "\x1bOQ");
        let typed = format!("\x1b[A{end}\x1bOB{f2}\x1b[1;5Cx\x1bQ");
        assert_eq!(
            commands(typed.as_bytes()),
            [KeyCommand::Faster, KeyCommand::Slower, KeyCommand::Skip, KeyCommand::Quit]
        );
    }
}
