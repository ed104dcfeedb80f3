//! Which part of a topic or a cassette is meant.

use std::str::FromStr;
use std::time::Duration;

use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use jiff::{Timestamp, ZonedDateTime};

use crate::{Error, Parameter, Result};

/// A place in each partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Position {
    /// The first offset that there is.
    Beginning,
    /// The last stable offset, at the moment of asking.
    End,
    /// The first offset at or after a time, in milliseconds since 1970.
    Time(i64),
    /// This long before now; on a cassette, before its end.
    Before(Duration),
    /// That offset, of the one partition.
    Offset(i64),
}

/// From one position up to, and not including, another.
#[derive(Clone, Debug, Default)]
pub struct Window {
    /// Without one, the verb's default.
    pub from: Option<Position>,
    /// Without one, the end, or no end for a verb that follows.
    pub until: Option<Position>,
    /// Only these partitions; all if empty.
    pub partitions: Vec<i32>,
    /// At most this many records in all.
    pub max_records: Option<u64>,
}

impl Position {
    /// Turns "so long before" into a time.
    pub(crate) fn counted_from(self, end_ms: i64) -> Self {
        match self {
            Self::Before(duration) => {
                Self::Time(end_ms.saturating_sub(duration.as_millis().try_into().unwrap_or(i64::MAX)))
            }
            other => other,
        }
    }
}

impl FromStr for Position {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let lower = text.trim().to_ascii_lowercase();
        let position = match lower.as_str() {
            "beginning" | "earliest" | "oldest" | "start" => Some(Self::Beginning),
            "end" | "now" | "latest" | "newest" => Some(Self::End),
            _ if let Some(duration) = lower.strip_prefix('-') => Some(Self::Before(parse_duration(duration)?)),
            _ if let Some(digits) = lower.strip_prefix("offset:") => parse_digits(digits).map(Self::Offset),
            _ if let Some(("s" | "e", digits)) = lower.split_once('@') => parse_digits(digits).map(Self::Time),
            _ => parse_epoch_ms(&lower).or_else(|| parse_time(text.trim())).map(Self::Time),
        };
        position.ok_or_else(|| {
            Error::usage(
                "expected beginning, end, now, a time such as 2026-03-01T09:00Z or 1772355600000 (milliseconds), -10m or offset:123",
            )
        })
    }
}

fn parse_digits(digits: &str) -> Option<i64> {
    digits.parse().ok().filter(|number| *number >= 0)
}

/// Only 13 digits are surely milliseconds, and not seconds or an offset. After rpk's `@`, 10 digits are seconds.
fn parse_epoch_ms(text: &str) -> Option<i64> {
    let digits = text.strip_prefix('@').unwrap_or(text);
    match digits.len() {
        13 => parse_digits(digits),
        10 if digits != text => Some(parse_digits(digits)? * 1000),
        _ => None,
    }
}

fn parse_time(text: &str) -> Option<i64> {
    // ISO 8601 would also read a bare number, such as an offset that lacks its prefix, as a date.
    if !text.contains('-') {
        return None;
    }
    let zoned = || text.parse::<ZonedDateTime>().ok();
    let local =
        || text.parse::<DateTime>().ok().filter(|_| !text.contains('['))?.to_zoned_datetime(TimeZone::system()).ok();
    text.parse().ok().or_else(|| zoned().or_else(local).map(|zoned| zoned.timestamp())).map(Timestamp::as_millisecond)
}

/// Reads `90s`, `1h30m` or `0h1.5m0s`. The units are `d`, `h`, `m`, `s` and `ms`.
pub fn parse_duration(text: &str) -> Result<Duration> {
    const UNITS: [(&str, f64); 5] = [("d", 86_400.0), ("h", 3600.0), ("m", 60.0), ("s", 1.0), ("ms", 0.001)];
    const CENTURY: Duration = Duration::from_hours(100 * 366 * 24);
    let is_number = |c: char| c.is_ascii_digit() || c == '.';
    let parse = |mut rest: &str| {
        let mut total = Duration::ZERO;
        loop {
            let (number, tail) = rest.split_at(rest.find(|c| !is_number(c))?);
            let (unit, tail) = tail.split_at(tail.find(is_number).unwrap_or(tail.len()));
            let (_, seconds) = UNITS.iter().find(|(name, _)| name.eq_ignore_ascii_case(unit.trim()))?;
            total = total.saturating_add(Duration::try_from_secs_f64(number.parse::<f64>().ok()? * seconds).ok()?);
            if tail.is_empty() {
                // No clock can be asked about a time much further away.
                return Some(total.min(CENTURY));
            }
            rest = tail;
        }
    };
    let text = text.trim();
    parse(if text == "0" { "0s" } else { text })
        .ok_or_else(|| Error::usage("expected a duration such as 500ms, 90s or 1h30m"))
}

impl Window {
    pub(crate) fn has_partition(&self, index: i32) -> bool {
        self.partitions.is_empty() || self.partitions.contains(&index)
    }

    /// Refuses a window that makes no sense for the partitions that it has picked.
    pub(crate) fn check(&self, picked: &[i32]) -> Result<()> {
        if let Some(index) = self.partitions.iter().find(|index| !picked.contains(index)) {
            return Err(Error::usage(format_args!("there is no partition {index}")));
        }
        let by_offset = [self.from, self.until].iter().any(|position| matches!(position, Some(Position::Offset(_))));
        if by_offset && picked.len() > 1 {
            return Err(Error::usage("an offset belongs to one partition, and there are several")
                .hint_with("choose one", Parameter::Partition));
        }
        let backwards = match (self.from, self.until) {
            (Some(Position::Time(from)), Some(Position::Time(until))) => from > until,
            (Some(Position::Offset(from)), Some(Position::Offset(until))) => from > until,
            (Some(Position::Before(from)), Some(Position::Before(until))) => from < until,
            _ => false,
        };
        if backwards {
            Err(Error::usage("the window starts after its end")
                .hint_with("start earlier", Parameter::From)
                .hint_with("or end later", Parameter::Until))
        } else {
            Ok(())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_read_in_every_documented_form() {
        for (text, millis) in
            [("90s", 90_000), ("1h30m", 5_400_000), ("0h1.5m0s", 90_000), ("250ms", 250), ("2D", 172_800_000)]
        {
            assert_eq!(parse_duration(text).unwrap().as_millis(), millis, "{text}");
        }
        for text in ["", "10", "s", "-5s", "1.2.3s", "5 parsecs", "1h30", "NaNs"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn positions_read_in_every_documented_form() {
        for (text, position) in [
            ("Beginning", Position::Beginning),
            ("earliest", Position::Beginning),
            ("now", Position::End),
            ("LATEST", Position::End),
            ("1700000000001", Position::Time(1_700_000_000_001)),
            ("s@1700000000001", Position::Time(1_700_000_000_001)),
            ("e@5", Position::Time(5)),
            ("@1700000000", Position::Time(1_700_000_000_000)),
            ("-10m", Position::Before(Duration::from_secs(600))),
            ("offset:123", Position::Offset(123)),
            ("2026-03-01T09:00Z", Position::Time(1_772_355_600_000)),
            ("2026-03-01 10:00:00.5+01:00", Position::Time(1_772_355_600_500)),
        ] {
            assert_eq!(text.parse::<Position>().unwrap(), position, "{text}");
        }
        for text in [
            "yesterday",
            "offset:-1",
            "20260301",
            "1700000000",
            "1700000000000000",
            "s@",
            "2026-02-30",
            "-10",
            "2026-03-01T09:00[No/Where]",
        ] {
            assert!(text.parse::<Position>().is_err(), "{text}");
        }
    }
}
