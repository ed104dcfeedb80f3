//! Results to stdout, everything else to stderr, and the exit status.

use std::fmt::Display;
use std::io::{self, Write};

use ktape::pipeline::{Ending, Outcome};
use ktape::{Error, ErrorKind, Result};
use serde_json::{Value, json};

use super::{Context, flags, progress, show};

/// More would bury the summary; `--json` lists them all.
const LOSSES_SHOWN: usize = 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Done = 0,
    Failed = 1,
    Usage = 2,
    Lost = 3,
    Lagged = 4,
    Interrupted = 130,
}

/// Prints a result on stdout.
pub fn result(text: impl Display) -> Result<()> {
    Ok(progress::aside(|| writeln!(io::stdout(), "{text}"))?)
}

/// Prints a line on stderr, with any control characters escaped. Having nobody to tell is no reason to fail.
pub fn say(text: impl Display) {
    let _ = progress::aside(|| writeln!(io::stderr(), "{}", show::printable(text.to_string().as_bytes())));
}

pub fn failure(error: &Error) -> Status {
    let status = match error.kind() {
        ErrorKind::ClosedPipe => return Status::Done,
        ErrorKind::Interrupted => return Status::Interrupted,
        ErrorKind::Usage => Status::Usage,
        ErrorKind::Lagged => Status::Lagged,
        _ => Status::Failed,
    };
    say(format_args!("ktape: {}", flags::message(error)));
    status
}

/// Sums up a job: in words on stderr, and with `--json` as one object on stdout that also has the verb's own `fields`.
pub fn summary(context: &Context, done: &str, outcome: &Outcome, fields: Value) -> Result<Status> {
    let seconds = outcome.elapsed.as_secs_f64();
    let per_second = if seconds > 0.0 { outcome.records as f64 / seconds } else { 0.0 };
    let (records, size) = (show::counted(outcome.records, "record"), show::size(outcome.bytes));
    let (time, rate) = (show::duration(outcome.elapsed), show::number(per_second.round() as u64));
    say(format_args!("{done} {records} ({size}) in {time}, {rate} a second"));
    let status = remarks(outcome);
    if context.json {
        let losses = outcome.losses.iter().map(|(partition, loss)| {
            let mut object = json!(loss);
            (object["topic"], object["partition"]) = (json!(*partition.topic), json!(partition.index));
            object
        });
        let mut object = json!({
            "records": outcome.records,
            "bytes": outcome.bytes,
            "seconds": seconds,
            "records_per_second": per_second,
            "interrupted": outcome.ending == Ending::Interrupted,
            "losses": losses.collect::<Vec<_>>(),
            "failures": outcome.failures.iter().map(flags::message).collect::<Vec<_>>(),
            "notes": outcome.notes,
        });
        for (name, value) in fields.as_object().into_iter().flatten() {
            object[name] = value.clone();
        }
        result(object)?;
    }
    Ok(status)
}

/// Prints an outcome's notes and losses, and gives its status.
pub fn remarks(outcome: &Outcome) -> Status {
    outcome.notes.iter().for_each(|note| say(format_args!("note: {note}")));
    for (partition, loss) in outcome.losses.iter().take(LOSSES_SHOWN) {
        say(format_args!("lost: {partition}, {loss}"));
    }
    if outcome.losses.len() > LOSSES_SHOWN {
        say(format_args!("lost: {} more ranges, which --json lists", outcome.losses.len() - LOSSES_SHOWN));
    }
    outcome.failures.iter().for_each(|error| say(format_args!("ktape: {}", flags::message(error))));
    match outcome.ending {
        Ending::Interrupted => {
            say("interrupted before the end");
            Status::Interrupted
        }
        Ending::Complete if !outcome.failures.is_empty() => Status::Failed,
        Ending::Complete if outcome.losses.is_empty() => Status::Done,
        Ending::Complete => Status::Lost,
    }
}

/// Sends the library's warnings to stderr.
pub fn start_logging() {
    use tracing_subscriber::prelude::*;

    struct Line;
    impl Write for Line {
        fn write(&mut self, line: &[u8]) -> io::Result<usize> {
            say(format_args!("ktape: {}", String::from_utf8_lossy(line).trim()));
            Ok(line.len())
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }
    let lines =
        tracing_subscriber::fmt::layer().without_time().with_target(false).with_level(false).with_writer(|| Line);
    let ours = tracing_subscriber::filter::Targets::new().with_target("ktape", tracing::Level::INFO);
    let _ = tracing::subscriber::set_global_default(tracing_subscriber::registry().with(lines).with(ours));
}
