//! The TLS settings in librdkafka's terms.

use openssl::error::ErrorStack;
use openssl::symm::Cipher;
use openssl::x509::X509;
use rdkafka::ClientConfig;

use super::tls::{Identity, Tls, unusable};
use super::versions::Versions;
use crate::{Error, Result};

/// librdkafka cannot be told to refuse TLS 1.2, but it can be left with a cipher that needs a key it does not have.
const NO_TLS12_CIPHER: &str = "PSK-AES256-GCM-SHA384";

impl Tls {
    pub(super) fn add_to(&self, config: &mut ClientConfig) -> Result<()> {
        set_ciphers(config, &self.versions)?;
        set_trust(config, self).map_err(unusable)?;
        self.identity.iter().try_for_each(|identity| set_identity(config, identity)).map_err(unusable)
    }
}

fn set_ciphers(config: &mut ClientConfig, versions: &Versions) -> Result<()> {
    if versions.tls13_ciphers.is_some() {
        return Err(Error::usage("ssl.cipher.suites cannot restrict TLS 1.3 in a command that joins a consumer group"));
    }
    if let Some(ciphers) = if versions.tls12 { versions.tls12_ciphers.as_deref() } else { Some(NO_TLS12_CIPHER) } {
        config.set("ssl.cipher.suites", ciphers);
    }
    Ok(())
}

fn set_trust(config: &mut ClientConfig, tls: &Tls) -> Result<(), ErrorStack> {
    config
        .set("enable.ssl.certificate.verification", tls.checks_certificate.to_string())
        .set("ssl.endpoint.identification.algorithm", if tls.checks_host_name { "https" } else { "none" });
    if !tls.trust.certificates.is_empty() {
        config.set("ssl.ca.pem", pem(&tls.trust.certificates)?);
    }
    if let Some(folder) = &tls.trust.folder {
        config.set("ssl.ca.location", folder.to_string_lossy());
    }
    Ok(())
}

fn set_identity(config: &mut ClientConfig, identity: &Identity) -> Result<(), ErrorStack> {
    // A `ClientConfig` prints its key but hides the key's password, so the key goes in locked.
    let mut random = [0; 24];
    openssl::rand::rand_bytes(&mut random)?;
    let password = hex::encode(random);
    let key = identity.key.private_key_to_pem_pkcs8_passphrase(Cipher::aes_256_cbc(), password.as_bytes())?;
    config
        .set("ssl.certificate.pem", pem([&identity.certificate].into_iter().chain(&identity.issuers))?)
        .set("ssl.key.pem", String::from_utf8_lossy(&key))
        .set("ssl.key.password", password);
    Ok(())
}

fn pem<'a>(certificates: impl IntoIterator<Item = &'a X509>) -> Result<String, ErrorStack> {
    certificates
        .into_iter()
        .map(|certificate| Ok(String::from_utf8_lossy(&certificate.to_pem()?).into_owned()))
        .collect()
}
