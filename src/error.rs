//! The one error type: what failed, where, and what to try.

use std::fmt::Display;
use std::io;

/// The result of everything in ktape that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What a caller may do about an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The request makes no sense as it was put.
    Usage,
    /// The work failed, and trying again would not help.
    Failed,
    /// A broker could not be reached or stopped answering.
    Network,
    /// A broker answered with this Kafka error code.
    Broker(i16),
    /// Playback fell further behind than allowed.
    Lagged,
    /// The work was stopped before it had begun.
    Interrupted,
    /// Whoever read our output has gone.
    ClosedPipe,
}

/// A failure, worded for the person who must deal with it. It never holds a secret.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

impl Error {
    /// An error of the given kind.
    pub fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self { kind, message: message.to_string() }
    }

    /// An error of the kind [`ErrorKind::Failed`].
    pub fn failed(message: impl Display) -> Self {
        Self::new(ErrorKind::Failed, message)
    }

    /// An error of the kind [`ErrorKind::Usage`].
    pub fn usage(message: impl Display) -> Self {
        Self::new(ErrorKind::Usage, message)
    }

    /// What a caller may do about it.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Puts the place of the failure in front.
    pub fn at(self, place: impl Display) -> Self {
        Self::new(self.kind, format_args!("{place}: {self}"))
    }

    /// Adds the way out.
    pub fn hint(self, advice: impl Display) -> Self {
        Self::new(self.kind, format_args!("{self}; {advice}"))
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        let closed = error.kind() == io::ErrorKind::BrokenPipe;
        Self::new(if closed { ErrorKind::ClosedPipe } else { ErrorKind::Failed }, error)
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
