//! The same settings in librdkafka's terms.

use rdkafka::ClientConfig;

use super::Settings;
use super::security::Protocol;
use crate::Result;

impl Settings {
    /// The brokers, the client's name and all security, for a librdkafka client. No store is written to disk.
    pub fn librdkafka(&self) -> Result<ClientConfig> {
        let mut config = ClientConfig::new();
        // The bounds are librdkafka's.
        let connect_timeout_ms = self.connect_timeout.as_millis().max(1000);
        let request_timeout_ms = self.request_timeout.as_millis().clamp(10, 300_000);
        config
            .set("bootstrap.servers", self.bootstrap_servers.join(","))
            .set("client.id", &self.client_id)
            .set("socket.connection.setup.timeout.ms", connect_timeout_ms.to_string())
            .set("socket.timeout.ms", request_timeout_ms.to_string())
            .set("security.protocol", Protocol { tls: self.tls.is_some(), sasl: self.login.is_some() }.name());
        if let Some(login) = &self.login {
            config
                .set("sasl.mechanisms", login.mechanism)
                .set("sasl.username", &login.username)
                .set("sasl.password", &login.password);
        }
        self.tls.iter().try_for_each(|tls| tls.add_to(&mut config))?;
        Ok(config)
    }
}
