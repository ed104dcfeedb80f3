//! Java's JKS stores.
//!
//! The `jks` crate unlocks keys. Its reader is not used: it sizes allocations by lengths in the file, and cannot
//! check a password that is not ASCII.

use bytes::Buf;
use jks::common::{MAGIC, PRIVATE_KEY_TAG, VERSION_02, WHITENER_MESSAGE};

use crate::{Error, Result};

const DIGEST_BYTES: usize = 20;

/// A trusted certificate, or a locked key with its chain. Certificates are in DER.
pub(super) struct Item<'a> {
    pub locked_key: Option<&'a [u8]>,
    pub chain: Vec<&'a [u8]>,
}

pub(super) fn is_jks(bytes: &[u8]) -> bool {
    bytes.starts_with(&MAGIC.to_be_bytes())
}

/// Whether the store is whole, and `password` is its own.
pub(super) fn accepts(store: &[u8], password: &str) -> bool {
    store.split_last_chunk::<DIGEST_BYTES>().is_some_and(|(body, digest)| {
        openssl::sha::sha1(&[&utf16(password), WHITENER_MESSAGE, body].concat()) == *digest
    })
}

pub(super) fn items(store: &[u8]) -> Result<Vec<Item<'_>>> {
    Reader(store).items().ok_or_else(|| Error::failed("the JKS store is damaged"))
}

/// The key in PKCS#8, unless the password is wrong.
pub(super) fn unlock(locked_key: &[u8], password: &str) -> Option<Vec<u8>> {
    jks::keyprotector::decrypt(locked_key, &utf16(password), <[u8]>::to_vec).ok()
}

fn utf16(password: &str) -> Vec<u8> {
    password.encode_utf16().flat_map(u16::to_be_bytes).collect()
}

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn items(&mut self) -> Option<Vec<Item<'a>>> {
        let (_magic, version, count) = (self.number()?, self.number()?, self.number()?);
        (version == VERSION_02).then(|| (0..count).map(|_| self.item()).collect())?
    }

    fn item(&mut self) -> Option<Item<'a>> {
        let (tag, _alias, _created_ms) = (self.number()?, self.text()?, self.0.try_get_u64().ok()?);
        let (locked_key, count) = if tag == PRIVATE_KEY_TAG { (Some(self.blob()?), self.number()?) } else { (None, 1) };
        let chain = (0..count).map(|_| self.text().and_then(|_kind| self.blob())).collect::<Option<_>>()?;
        Some(Item { locked_key, chain })
    }

    fn number(&mut self) -> Option<u32> {
        self.0.try_get_u32().ok()
    }

    fn text(&mut self) -> Option<&'a [u8]> {
        let length = self.0.try_get_u16().ok()?;
        self.0.split_off(..usize::from(length))
    }

    fn blob(&mut self) -> Option<&'a [u8]> {
        let length = self.number()?;
        self.0.split_off(..length as usize)
    }
}
