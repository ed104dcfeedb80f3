//! Certificates and keys out of PEM, PKCS12 and JKS stores. The content tells which, whatever type was declared.

use std::path::Path;
use std::sync::LazyLock;

use openssl::pkcs12::{ParsedPkcs12_2, Pkcs12};
use openssl::pkey::{PKey, Private};
use openssl::provider::Provider;
use openssl::x509::X509;

use super::keys::Property;
use super::{jks, layer};
use crate::{At, Error, Result};

const MAX_STORE_BYTES: u64 = 16 << 20;
const PEM_BEGIN: &str = "-----BEGIN ";
const PEM_LINE_BYTES: usize = 64;

/// Java before 11.0.12 and OpenSSL before 3 locked PKCS12 stores with RC2.
static LEGACY_CIPHERS: LazyLock<Option<Provider>> = LazyLock::new(|| Provider::try_load(None, "legacy", true).ok());

/// A password, if one was given, and the key that gives it.
#[derive(Clone, Copy)]
pub(super) struct Password<'a> {
    pub key: &'static str,
    pub value: Option<&'a str>,
}

impl Password<'_> {
    fn text(&self) -> &str {
        self.value.unwrap_or_default()
    }

    /// A store's password and its key's stand in for each other.
    fn or(self, other: Self) -> Self {
        if self.value.is_none() && other.value.is_some() { other } else { self }
    }

    fn rejected(&self) -> Error {
        match self.value {
            Some(_) => Error::failed(format_args!("{} is the wrong password for it, or it is damaged", self.key)),
            None => Error::failed(format_args!("it needs a password: set {}", self.key)),
        }
    }
}

/// A store, still locked, and what messages call it.
pub(super) struct CertificateStore {
    name: String,
    format: StoreFormat,
}

enum StoreFormat {
    Pem(Vec<String>),
    Pkcs12(Pkcs12),
    Jks(Vec<u8>),
}

impl CertificateStore {
    /// The file that a `.location` key names, or the text of any other key.
    pub fn open(entry: &Property) -> Result<Self> {
        if !entry.key.ends_with(".location") {
            return Ok(Self { name: entry.name(), format: StoreFormat::Pem(pem_blocks(&entry.value)) });
        }
        if entry.value.contains(PEM_BEGIN) {
            return Err(entry.refuse("expected a file's path, not its content"));
        }
        Self::read(Path::new(&entry.value), &entry.name())
    }

    pub fn read(path: &Path, origin: &str) -> Result<Self> {
        let name = format!("{origin} {}", path.display().to_string().replace(char::is_control, "?"));
        let bytes = layer::read_within(path, MAX_STORE_BYTES).at(&name)?;
        let format = if jks::is_jks(&bytes) {
            StoreFormat::Jks(bytes)
        } else if let Ok(store) = Pkcs12::from_der(&bytes) {
            StoreFormat::Pkcs12(store)
        } else {
            let blocks = pem_blocks(&encoding_rs::UTF_8.decode(&bytes).0);
            if blocks.is_empty() {
                return Err(Error::failed("this is not a whole PEM, PKCS12 or JKS file").at(name));
            }
            StoreFormat::Pem(blocks)
        };
        Ok(Self { name, format })
    }

    /// Every certificate in the store, of which there must be one.
    pub fn certificates(&self, password: Password) -> Result<Vec<X509>> {
        let certificates = self.format.certificates(password).at(&self.name)?;
        if certificates.is_empty() {
            return Err(Error::failed("it holds no certificate").at(&self.name));
        }
        Ok(certificates)
    }

    /// The store's private key, and the certificates that are kept with it.
    pub fn key(&self, store_password: Password, key_password: Password) -> Result<(PKey<Private>, Vec<X509>)> {
        self.format.key(store_password, key_password).at(&self.name)
    }
}

impl StoreFormat {
    fn certificates(&self, password: Password) -> Result<Vec<X509>> {
        match self {
            Self::Pem(blocks) => {
                let blocks = labelled(blocks, "CERTIFICATE");
                blocks.map(|block| X509::from_pem(block.as_bytes()).map_err(damaged)).collect()
            }
            Self::Pkcs12(store) => unlock_pkcs12(store, password).map(|parsed| pkcs12_contents(parsed).1),
            // As in Java, certificates can be read without the password.
            Self::Jks(store) if password.value.is_some() && !jks::accepts(store, password.text()) => {
                Err(password.rejected())
            }
            Self::Jks(store) => from_der(jks::items(store)?.iter().filter_map(|item| item.chain.first())),
        }
    }

    fn key(&self, store_password: Password, key_password: Password) -> Result<(PKey<Private>, Vec<X509>)> {
        let (store_password, key_password) = (store_password.or(key_password), key_password.or(store_password));
        match self {
            Self::Pem(blocks) => {
                let block = only_key(labelled(blocks, "PRIVATE KEY"))?;
                let key = PKey::private_key_from_pem_passphrase(block.as_bytes(), key_password.text().as_bytes());
                let locked = block.contains("ENCRYPTED");
                let key = key.map_err(|cause| if locked { key_password.rejected() } else { damaged(cause) })?;
                Ok((key, self.certificates(store_password)?))
            }
            Self::Pkcs12(store) => {
                let (key, certificates) = pkcs12_contents(unlock_pkcs12(store, store_password)?);
                Ok((only_key(key.into_iter())?, certificates))
            }
            Self::Jks(store) if !jks::accepts(store, store_password.text()) => Err(store_password.rejected()),
            Self::Jks(store) => {
                let items = jks::items(store)?;
                let (locked, chain) = only_key(items.iter().filter_map(|item| Some((item.locked_key?, &item.chain))))?;
                let pkcs8 = jks::unlock(locked, key_password.text()).ok_or_else(|| key_password.rejected())?;
                Ok((PKey::private_key_from_pkcs8(&pkcs8).map_err(damaged)?, from_der(chain.iter())?))
            }
        }
    }
}

fn only_key<T>(mut keys: impl Iterator<Item = T>) -> Result<T> {
    match (keys.next(), keys.next()) {
        (Some(key), None) => Ok(key),
        (None, _) => Err(Error::failed("it holds no private key")),
        _ => Err(Error::failed("it holds several private keys; export the one to use into a store of its own")),
    }
}

fn unlock_pkcs12(store: &Pkcs12, password: Password) -> Result<ParsedPkcs12_2> {
    LazyLock::force(&LEGACY_CIPHERS);
    store.parse2(password.text()).map_err(|_| password.rejected())
}

fn pkcs12_contents(parsed: ParsedPkcs12_2) -> (Option<PKey<Private>>, Vec<X509>) {
    (parsed.pkey, parsed.cert.into_iter().chain(parsed.ca.into_iter().flatten()).collect())
}

fn from_der<'a>(certificates: impl Iterator<Item = &'a &'a [u8]>) -> Result<Vec<X509>> {
    certificates.map(|der| X509::from_der(der).map_err(damaged)).collect()
}

fn damaged(_: openssl::error::ErrorStack) -> Error {
    Error::failed("a certificate or key in it is damaged")
}

/// The PEM blocks in `text`, laid out as OpenSSL wants them: in a settings file, line ends become spaces or `\n`.
fn pem_blocks(text: &str) -> Vec<String> {
    let block = |text: &str| {
        let (label, rest) = text.split_once("-----")?;
        let (body, _) = rest.split_once("-----END ")?;
        let words: Vec<&str> = body.split_whitespace().collect();
        // OpenSSL's older encrypted keys start with headers, each a name and a value.
        let header_words = 2 * words.iter().filter(|word| word.ends_with(':')).count();
        let (headers, base64) = words.split_at_checked(header_words)?;
        let mut lines: Vec<String> = headers.chunks(2).map(|header| header.join(" ")).collect();
        lines.extend((!headers.is_empty()).then(String::new));
        lines
            .extend(base64.concat().as_bytes().chunks(PEM_LINE_BYTES).map(|line| String::from_utf8_lossy(line).into()));
        Some(format!("{PEM_BEGIN}{label}-----\n{}\n-----END {label}-----\n", lines.join("\n")))
    };
    text.replace(r"\n", "\n").split(PEM_BEGIN).skip(1).filter_map(block).collect()
}

/// The blocks whose label ends in `kind`.
fn labelled<'a>(blocks: &'a [String], kind: &str) -> impl Iterator<Item = &'a String> {
    let ending = format!("{kind}-----\n");
    blocks.iter().filter(move |block| block.ends_with(&ending))
}
