//! A SASL login, and the client's side of its exchange. No I/O.

use std::fmt::{self, Display};
use std::ops::RangeInclusive;

use rsasl::prelude::{Mechname, SASLClient, SASLConfig, Session};

use super::jaas;
use super::keys::Keys;
use crate::{Error, Parameter, Result};

const MECHANISMS: [&str; 3] = ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"];
const JAAS: &str = "sasl.jaas.config";
/// Fewer rounds would make the password cheap to guess from our proof; more would stall us. Kafka stays within these.
const SCRAM_ITERATIONS: RangeInclusive<u32> = 4096..=1 << 20;

/// Who we are to the brokers, and how we prove it.
#[derive(Clone)]
pub struct Login {
    pub(in crate::kafka) mechanism: &'static str,
    pub(in crate::kafka) username: String,
    pub(super) password: String,
}

impl Login {
    pub(super) fn take(keys: &mut Keys) -> Result<Self> {
        let Some(mechanism) = keys.take(&["sasl.mechanism", "sasl.mechanisms"]) else {
            let names = MECHANISMS.join(", ");
            return Err(Error::usage(format_args!("a login needs sasl.mechanism: one of {names}"))
                .hint_with("choose one", Parameter::Sasl("mechanism")));
        };
        let mechanism = mechanism.choose(&MECHANISMS.map(|name| (name, name)))?;
        let (username, password) = (credential(keys, "username")?, credential(keys, "password")?);
        keys.take(&["sasl.username", "sasl.password", JAAS]);
        Ok(Self { mechanism, username, password })
    }

    /// Begins an exchange with one broker.
    pub(in crate::kafka) fn start(&self) -> Result<SaslSession> {
        let config =
            SASLConfig::with_credentials(None, self.username.clone(), self.password.clone()).map_err(failed)?;
        let mechanism = Mechname::parse(self.mechanism.as_bytes()).map_err(failed)?;
        SASLClient::new(config).start_suggested(&[mechanism]).map(SaslSession).map_err(failed)
    }
}

impl fmt::Debug for Login {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Login").field("mechanism", &self.mechanism).finish_non_exhaustive()
    }
}

/// The `username` or the `password`, from its own key or from the JAAS line, whichever is stronger.
fn credential(keys: &Keys, name: &'static str) -> Result<String> {
    match keys.peek(&[&format!("sasl.{name}"), JAAS]) {
        Some(entry) if entry.key == JAAS => jaas::option(entry, name),
        Some(entry) => Ok(entry.value.clone()),
        None => Err(Error::usage(format_args!("a login needs a {name}"))
            .hint_with("give one", Parameter::Sasl(name))
            .hint(format_args!("or set KAFKA_SASL_{}, or {JAAS} in a settings file", name.to_uppercase()))),
    }
}

/// A login in progress.
pub(in crate::kafka) struct SaslSession(Session);

/// What to send next, and whether the broker's answer to it must be checked in turn.
pub(in crate::kafka) struct Step {
    pub message: Vec<u8>,
    pub more: bool,
}

impl SaslSession {
    /// Takes the broker's last message, if any. An empty step means that the broker has proved itself too.
    pub fn step(&mut self, challenge: Option<&[u8]>) -> Result<Step> {
        if let Some(count) = challenge.and_then(scram_iterations)
            && !SCRAM_ITERATIONS.contains(&count)
        {
            return Err(failed(format_args!("the broker asks for {count} SCRAM iterations, not {SCRAM_ITERATIONS:?}")));
        }
        let mut message = Vec::new();
        let state = self.0.step(challenge, &mut message).map_err(failed)?;
        Ok(Step { message, more: state.is_running() })
    }
}

fn scram_iterations(challenge: &[u8]) -> Option<u32> {
    let count = challenge.split(|&byte| byte == b',').find_map(|field| field.strip_prefix(b"i="))?;
    str::from_utf8(count).ok()?.parse().ok()
}

fn failed(cause: impl Display) -> Error {
    Error::failed(format_args!("the SASL exchange failed: {cause}"))
}
