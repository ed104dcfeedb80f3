//! The library's `tracing` events: printed at once, and warnings also kept for `--json`.

use std::fmt::Debug;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use super::progress::say;

const NOTES_KEPT: usize = 1000;
/// The same note is not printed again any sooner.
const REPEAT_AFTER: Duration = Duration::from_secs(60);

#[derive(Default)]
struct Notes {
    /// Each with the time when it was last printed.
    kept: Vec<(String, Instant)>,
    not_kept: u64,
}

struct NotePrinter;

impl<S: Subscriber> Layer<S> for NotePrinter {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut text = String::new();
        event.record(&mut |_: &Field, value: &dyn Debug| text += &format!("{value:?}"));
        if *event.metadata().level() > Level::WARN {
            say(format_args!("ktape: {text}"));
        } else if notes().add(&text, Instant::now()) {
            say(format_args!("note: {text}"));
        }
    }
}

impl Notes {
    /// Says whether to print it.
    fn add(&mut self, text: &str, now: Instant) -> bool {
        let has_room = self.kept.len() < NOTES_KEPT;
        match self.kept.iter_mut().find(|(kept, _)| kept == text) {
            Some((_, printed_at)) if now - *printed_at < REPEAT_AFTER => return false,
            Some((_, printed_at)) => *printed_at = now,
            None if has_room => self.kept.push((text.to_owned(), now)),
            None => self.not_kept += 1,
        }
        true
    }

    fn list(&self) -> Vec<String> {
        let rest = (self.not_kept > 0).then(|| format!("{} more notes went only to stderr", self.not_kept));
        self.kept.iter().map(|(text, _)| text.clone()).chain(rest).collect()
    }
}

pub fn start() {
    let ours = Targets::new().with_target("ktape", Level::INFO);
    let _ = tracing::subscriber::set_global_default(tracing_subscriber::registry().with(NotePrinter).with(ours));
}

/// The notes so far, in order and without repeats.
pub fn collected() -> Vec<String> {
    notes().list()
}

fn notes() -> MutexGuard<'static, Notes> {
    static NOTES: Mutex<Notes> = Mutex::new(Notes { kept: Vec::new(), not_kept: 0 });
    NOTES.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn notes_are_bounded_and_not_repeated() {
        let (mut notes, now) = (Notes::default(), Instant::now());
        let printed = [now, now + REPEAT_AFTER / 2, now + REPEAT_AFTER].map(|time| notes.add("same", time));
        assert_eq!((printed, notes.list()), ([true, false, true], vec!["same".to_owned()]));
        assert!((0..NOTES_KEPT + 1).all(|number| notes.add(&number.to_string(), now)));
        assert_eq!(notes.list()[NOTES_KEPT..], ["2 more notes went only to stderr"]);
    }
}
