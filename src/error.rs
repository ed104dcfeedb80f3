//! The one error type: a kind that code can act on, a place, a cause and hints.

use std::fmt::{self, Display};
use std::io;

use crate::Parameter;

/// The result of everything in ktape that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What a caller may do about an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum ErrorKind {
    /// The request makes no sense as it was given.
    Usage,
    /// The work failed, and a retry would not help.
    Failed,
    /// A file of a cassette is missing or altered.
    Damaged,
    /// The login, or the key, lacks a permission.
    Denied,
    /// Another writer got there first.
    Conflict,
    /// A write may or may not have happened. Read the state again before going on.
    InDoubt,
    /// A server answered that it cannot do this yet. A retry may succeed.
    NotYet,
    /// A server could not be reached or stopped answering. A retry may succeed.
    Network,
    /// Playback fell further behind than allowed.
    Lagged,
    /// The work was stopped before it had begun.
    Interrupted,
    /// Whoever read our output has gone.
    ClosedPipe,
}

/// What to try after an error.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hint {
    /// The advice. With a parameter, it reads well both alone and followed by "with" and the parameter's name.
    pub text: String,
    /// The option that carries the advice out.
    pub parameter: Option<Parameter>,
}

/// A failure, worded for the person who must deal with it. It never holds a secret.
#[derive(Clone, Debug)]
pub struct Error(Box<Details>);

#[derive(Clone, Debug)]
struct Details {
    kind: ErrorKind,
    broker_code: Option<i16>,
    place: Option<String>,
    cause: String,
    hints: Vec<Hint>,
}

impl Error {
    /// An error of the given kind.
    pub fn new(kind: ErrorKind, cause: impl Display) -> Self {
        Self(Box::new(Details { kind, broker_code: None, place: None, cause: cause.to_string(), hints: Vec::new() }))
    }

    /// An error of the kind [`ErrorKind::Failed`].
    pub fn failed(cause: impl Display) -> Self {
        Self::new(ErrorKind::Failed, cause)
    }

    /// An error of the kind [`ErrorKind::Usage`].
    pub fn usage(cause: impl Display) -> Self {
        Self::new(ErrorKind::Usage, cause)
    }

    /// An error of the kind [`ErrorKind::Damaged`].
    pub fn damaged(cause: impl Display) -> Self {
        Self::new(ErrorKind::Damaged, cause)
    }

    /// What a caller may do about it.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Kafka's error code, if a broker answered with one.
    pub fn broker_code(&self) -> Option<i16> {
        self.0.broker_code
    }

    /// Where it happened, from the outside in.
    pub fn place(&self) -> Option<&str> {
        self.0.place.as_deref()
    }

    /// What went wrong.
    pub fn cause(&self) -> &str {
        &self.0.cause
    }

    /// What to try.
    pub fn hints(&self) -> &[Hint] {
        &self.0.hints
    }

    /// Puts a place in front of those that it has.
    pub fn at(mut self, place: impl Display) -> Self {
        self.0.place = Some(self.place().map_or_else(|| place.to_string(), |inner| format!("{place}: {inner}")));
        self
    }

    /// Adds advice.
    pub fn hint(mut self, text: impl Display) -> Self {
        self.0.hints.push(Hint { text: text.to_string(), parameter: None });
        self
    }

    /// Adds advice that an option carries out.
    pub fn hint_with(mut self, text: impl Display, parameter: Parameter) -> Self {
        self.0.hints.push(Hint { text: text.to_string(), parameter: Some(parameter) });
        self
    }

    /// The same failure, as a caller that knows more sees it.
    pub(crate) fn with_kind(mut self, kind: ErrorKind) -> Self {
        self.0.kind = kind;
        self
    }

    pub(crate) fn with_broker_code(mut self, code: i16) -> Self {
        self.0.broker_code = Some(code);
        self
    }
}

impl Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.place().iter().try_for_each(|place| write!(out, "{place}: "))?;
        out.write_str(self.cause())?;
        self.hints().iter().try_for_each(|hint| write!(out, "; {}", hint.text))
    }
}

impl std::error::Error for Error {}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        let kind = match error.kind() {
            io::ErrorKind::BrokenPipe => ErrorKind::ClosedPipe,
            io::ErrorKind::PermissionDenied => ErrorKind::Denied,
            _ => ErrorKind::Failed,
        };
        Self::new(kind, error)
    }
}

impl From<tokio::task::JoinError> for Error {
    fn from(error: tokio::task::JoinError) -> Self {
        Self::failed(error)
    }
}

/// Locates the failure of a `Result`.
pub trait At<T> {
    /// See [`Error::at`].
    fn at(self, place: impl Display) -> Result<T>;
}

impl<T, E: Into<Error>> At<T> for Result<T, E> {
    fn at(self, place: impl Display) -> Result<T> {
        self.map_err(|error| error.into().at(place))
    }
}
