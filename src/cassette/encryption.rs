//! Encrypts and decrypts blocks with age. No message here repeats a key, or text that may be one.

#![allow(deprecated, reason = "age-keygen writes X25519 keys by default")]

use std::fmt;
use std::io::{Read, Write};
use std::sync::Arc;

use age::{pq, x25519};
use bytes::Bytes;
use encoding_rs_io::DecodeReaderBytes;

use crate::{At, Error, ErrorKind, Parameter, Result};

const RECIPIENT_PREFIX: &str = "age1";
const IDENTITY_PREFIX: &str = "age-secret-key-";
const MAX_KEY_FILE_BYTES: u64 = 1 << 20;

/// The public keys that blocks are encrypted to. With none, they are not encrypted.
#[derive(Clone, Default)]
pub struct Recipients {
    keys: Vec<Arc<dyn age::Recipient + Send + Sync>>,
    /// The same keys as text, sorted.
    pub(super) names: Vec<String>,
}

/// The secret keys that blocks are decrypted with.
#[derive(Clone, Default)]
pub struct Identities {
    keys: Vec<Arc<dyn age::Identity + Send + Sync>>,
    public_names: Vec<String>,
}

impl Recipients {
    /// Each argument is a public key as `age-keygen` prints it, or the name of a file with one on each line.
    pub fn parse(arguments: &[impl AsRef<str>]) -> Result<Self> {
        let mut recipients = Self::default();
        for (place, key) in keys_in(arguments, "recipient")? {
            if key.starts_with(IDENTITY_PREFIX) {
                return Err(Error::usage("this is a secret key, and a recipient is a public one")
                    .hint("`age-keygen -y` prints the public key")
                    .at(place));
            }
            recipients.add(key).at(place)?;
        }
        recipients.names.sort();
        if !recipients.is_empty() {
            // Some kinds of key may not be mixed.
            recipients.encrypt(&[]).map_err(|error| error.with_kind(ErrorKind::Usage))?;
        }
        Ok(recipients)
    }

    /// From the keys that a cassette lists, which never name files.
    pub(super) fn from_names(names: &[String]) -> Result<Self> {
        let mut recipients = Self::default();
        names.iter().try_for_each(|name| recipients.add(name.clone())).map(|()| recipients)
    }

    fn add(&mut self, key: String) -> Result<()> {
        if !self.names.contains(&key) {
            self.keys.push(match (key.parse::<x25519::Recipient>(), key.parse::<pq::Recipient>()) {
                (Ok(key), _) => Arc::new(key),
                (_, Ok(key)) => Arc::new(key),
                _ => return Err(Error::usage("this is not a public key of age-keygen's").hint("copy all of it")),
            });
            self.names.push(key);
        }
        Ok(())
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.keys.is_empty()
    }

    /// One age file of the pieces, end to end.
    pub(super) fn encrypt(&self, pieces: &[Bytes]) -> Result<Vec<u8>> {
        let size: usize = pieces.iter().map(Bytes::len).sum();
        let encryptor = age::Encryptor::with_recipients(self.keys.iter().map(|key| &**key as _));
        let mut file = encryptor.map_err(Error::failed)?.wrap_output(Vec::with_capacity(size + size / 1024 + 512))?;
        pieces.iter().try_for_each(|piece| file.write_all(piece))?;
        Ok(file.finish()?)
    }
}

impl Identities {
    /// Each argument is a file as `age-keygen` writes it, or a secret key itself.
    pub fn parse(arguments: &[impl AsRef<str>]) -> Result<Self> {
        let mut identities = Self::default();
        for (place, key) in keys_in(arguments, "identity")? {
            let upper = key.to_ascii_uppercase();
            let (name, key): (_, Arc<dyn age::Identity + Send + Sync>) =
                match (upper.parse::<x25519::Identity>(), upper.parse::<pq::Identity>()) {
                    (Ok(key), _) => (key.to_public().to_string(), Arc::new(key)),
                    (_, Ok(key)) => (key.to_public().to_string(), Arc::new(key)),
                    _ => {
                        let public = if key.starts_with(RECIPIENT_PREFIX) { "a public key, and " } else { "" };
                        return Err(Error::usage(format_args!("this is {public}not a secret key of age-keygen's"))
                            .hint("give the file that age-keygen wrote")
                            .at(place));
                    }
                };
            identities.keys.push(key);
            identities.public_names.push(name);
        }
        Ok(identities)
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.keys.is_empty()
    }

    /// Whether one of them belongs to one of these recipients.
    pub(super) fn fit(&self, recipients: &[String]) -> bool {
        self.public_names.iter().any(|name| recipients.contains(name))
    }

    pub(super) fn decrypt(&self, file: &[u8]) -> Result<Vec<u8>> {
        let decryptor = age::Decryptor::new_buffered(file).map_err(Error::damaged)?;
        let mut reader = decryptor.decrypt(self.keys.iter().map(|key| &**key as _)).map_err(|error| match error {
            age::DecryptError::NoMatchingKeys => self.refusal(),
            other => Error::damaged(other),
        })?;
        let mut plain = Vec::with_capacity(file.len());
        reader.read_to_end(&mut plain).map_err(Error::damaged)?;
        Ok(plain)
    }

    /// The error for records that none of them decrypts.
    pub(super) fn refusal(&self) -> Error {
        let cause = match self.is_empty() {
            true => "the records are encrypted, and no identity was given",
            false => "the records are encrypted to another key than the identities that were given",
        };
        Error::new(ErrorKind::Denied, cause).hint_with("give the secret key", Parameter::Identity)
    }
}

/// The keys in lower case, each with the place that a message should name.
fn keys_in(arguments: &[impl AsRef<str>], role: &str) -> Result<Vec<(String, String)>> {
    let mut keys = Vec::new();
    for (number, argument) in (1..).zip(arguments) {
        let (argument, place) = (argument.as_ref(), format!("{role} {number}"));
        let lower = argument.trim().to_ascii_lowercase();
        let is_text = lower.contains(IDENTITY_PREFIX) || lower.starts_with(RECIPIENT_PREFIX);
        let (place, text) = match std::fs::File::open(argument) {
            Ok(file) => {
                let mut text = String::new();
                DecodeReaderBytes::new(file.take(MAX_KEY_FILE_BYTES)).read_to_string(&mut text).at(argument)?;
                (argument.to_owned(), text.trim_start_matches('\u{feff}').to_ascii_lowercase())
            }
            Err(_) if is_text => (place, lower),
            Err(error) => return Err(Error::usage(format_args!("it is neither a key nor a file: {error}")).at(place)),
        };
        let before = keys.len();
        let lines = text.split(['\r', '\n']).map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
        keys.extend(lines.map(|line| (place.clone(), line.to_owned())));
        if keys.len() == before {
            return Err(Error::usage("it holds no key").at(place));
        }
    }
    Ok(keys)
}

impl fmt::Debug for Recipients {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.names.fmt(out)
    }
}

impl fmt::Debug for Identities {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Identities").finish_non_exhaustive()
    }
}
