//! The flags that say how to reach a cluster, and the order in which they, the files and the environment count.

use std::ffi::{OsStr, OsString};
use std::fmt;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use clap::builder::TypedValueParser;
use ktape::kafka::Settings;
use ktape::kafka::settings::Layer;
use ktape::{Error, Result};

const BROKERS_KEY: &str = "bootstrap.servers";

/// What a verb does with the cluster, and so which of `--consumer-config` and `--producer-config` it reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Consumer,
    Producer,
    /// Reads and writes over the same connections, so the two files must agree on brokers and security.
    Both,
}

// Not a doc comment: clap would show it as the program's description.
#[derive(Clone, clap::Args)]
pub struct ConnectionArgs {
    /// Brokers to start from [default: localhost:9092] [env: KAFKA_BOOTSTRAP_SERVERS]
    #[arg(short, long, visible_alias = "bootstrap-server", alias = "broker-list", value_name = "HOST:PORT,...")]
    #[arg(global = true, value_parser = Uses::default())]
    bootstrap_servers: Vec<Uses>,

    /// PLAINTEXT, SSL, SASL_PLAINTEXT or SASL_SSL [default: PLAINTEXT] [env: KAFKA_SECURITY_PROTOCOL]
    #[arg(long, value_name = "PROTOCOL", global = true)]
    security_protocol: Option<String>,

    /// PLAIN, SCRAM-SHA-256 or SCRAM-SHA-512 [env: KAFKA_SASL_MECHANISM]
    #[arg(long, value_name = "MECHANISM", global = true)]
    sasl_mechanism: Option<String>,

    /// The user to log in as [env: KAFKA_SASL_USERNAME]
    #[arg(long, value_name = "USER", global = true)]
    sasl_username: Option<String>,

    /// The password; other users of this machine can see flags, so prefer the variable [env: KAFKA_SASL_PASSWORD]
    #[arg(long, value_name = "PASSWORD", allow_hyphen_values = true, global = true)]
    sasl_password: Option<String>,

    /// Client settings in Java's syntax; flags beat them
    #[arg(long, value_name = "FILE", global = true, value_parser = Uses::default())]
    config: Vec<Uses>,

    /// Client settings in kcat's syntax; flags beat them
    #[arg(short = 'F', value_name = "FILE", global = true, value_parser = Uses::default())]
    kcat_config: Vec<Uses>,

    /// Settings in Java's syntax for a command that reads topics; they beat flags
    #[arg(long, value_name = "FILE", global = true, value_parser = Uses::default())]
    consumer_config: Vec<Uses>,

    /// Settings in Java's syntax for a command that writes topics; they beat flags
    #[arg(long, value_name = "FILE", global = true, value_parser = Uses::default())]
    producer_config: Vec<Uses>,

    /// One setting, by Java's or librdkafka's name; it beats all others
    #[arg(short = 'X', value_name = "KEY=VALUE", global = true, value_parser = Uses::default())]
    overrides: Vec<Uses>,
}

impl ConnectionArgs {
    /// The settings for a verb's connections.
    pub fn settings(&self, role: Role) -> Result<Settings> {
        self.settings_with(role, Vec::new())
    }

    /// The same, with more files' settings, weakest first: they beat `--config`, and flags beat them.
    pub fn settings_with(&self, role: Role, more_files: Vec<Layer>) -> Result<Settings> {
        let general = [read(&self.config, Layer::read_java)?, read(&self.kcat_config, Layer::read_kcat)?, more_files];
        let general = general.concat();
        let specific = self.role_files(role)?;
        let flags = self.flags()?;
        for other in flags.iter().chain(&general).chain(&specific) {
            flags.iter().try_for_each(|flag| flag.require_same_brokers(other))?;
        }
        Settings::from_layers(&[vec![environment()?], general, flags, specific, vec![self.overrides()?]].concat())
    }

    fn role_files(&self, role: Role) -> Result<Vec<Layer>> {
        let unread = |flag, does, instead| {
            Err(Error::usage(format_args!("{flag} does not apply, as this command {does}; use {instead} or --config")))
        };
        if role == Role::Consumer && !self.producer_config.is_empty() {
            return unread("--producer-config", "only reads topics", "--consumer-config");
        }
        if role == Role::Producer && !self.consumer_config.is_empty() {
            return unread("--consumer-config", "writes topics", "--producer-config");
        }
        let consumers = read(&self.consumer_config, Layer::read_java)?;
        let producers = read(&self.producer_config, Layer::read_java)?;
        for (consumer, producer) in consumers.iter().flat_map(|one| producers.iter().map(move |other| (one, other))) {
            consumer.require_same_brokers(producer)?;
            let same = consumer.require_same_security(producer);
            same.map_err(|error| error.hint("this command reads and writes with one login"))?;
        }
        Ok([consumers, producers].concat())
    }

    /// A layer for each `-b`, so that they can be compared, and one for the other flags.
    fn flags(&self) -> Result<Vec<Layer>> {
        let mut layers = Vec::new();
        for brokers in all(&self.bootstrap_servers) {
            let mut layer = Layer::default();
            layer.push("--bootstrap-servers", BROKERS_KEY, text(&brokers, "--bootstrap-servers")?);
            layers.push(layer);
        }
        let mut security = Layer::default();
        for (key, value) in [
            ("security.protocol", &self.security_protocol),
            ("sasl.mechanism", &self.sasl_mechanism),
            ("sasl.username", &self.sasl_username),
            ("sasl.password", &self.sasl_password),
        ] {
            // Scripts pass variables that are not set.
            if let Some(value) = value.as_deref().filter(|value| !value.is_empty()) {
                security.push(format_args!("--{}", key.replace('.', "-")), key, value);
            }
        }
        layers.push(security);
        Ok(layers)
    }

    fn overrides(&self) -> Result<Layer> {
        let mut layer = Layer::default();
        for pair in all(&self.overrides) {
            // Not left to clap, whose message would repeat a password.
            let (key, value) = text(&pair, "-X")?.split_once('=').ok_or_else(|| Error::usage("-X takes KEY=VALUE"))?;
            layer.push_typed("-X", key.trim(), value);
        }
        Ok(layer)
    }
}

/// The flags may hold a password.
impl fmt::Debug for ConnectionArgs {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("ConnectionArgs").finish_non_exhaustive()
    }
}

/// Read here and not by clap, which would rank the variables with the flags, and show their values in `--help`.
fn environment() -> Result<Layer> {
    let mut layer = Layer::default();
    for key in [BROKERS_KEY, "security.protocol", "sasl.mechanism", "sasl.username", "sasl.password"] {
        let variable = format!("KAFKA_{}", key.replace('.', "_").to_uppercase());
        if let Some(value) = std::env::var_os(&variable).filter(|value| !value.is_empty()) {
            layer.push(&variable, key, text(&value, &variable)?);
        }
    }
    Ok(layer)
}

fn read(paths: &[Uses], reader: fn(&Path) -> Result<Layer>) -> Result<Vec<Layer>> {
    all(paths).iter().map(|path| reader(Path::new(path))).collect()
}

fn text<'a>(value: &'a OsStr, origin: &str) -> Result<&'a str> {
    value.to_str().ok_or_else(|| Error::usage("the value is not UTF-8").at(origin))
}

/// A parser that remembers every value of its flag, and yields that memory. Of a global flag that is used on both
/// sides of the verb, clap itself keeps only the values after it.
#[derive(Clone, Default)]
struct Uses(Arc<Mutex<Vec<(usize, OsString)>>>);

impl TypedValueParser for Uses {
    type Value = Self;

    fn parse_ref(&self, command: &clap::Command, _: Option<&clap::Arg>, value: &OsStr) -> Result<Self, clap::Error> {
        // clap parses the last value before a verb after the verb's own. A verb's full name extends its parent's.
        let depth = command.get_bin_name().map_or(0, str::len);
        self.0.lock().unwrap_or_else(PoisonError::into_inner).push((depth, value.to_owned()));
        Ok(self.clone())
    }
}

/// A flag's values, in the order typed.
fn all(uses: &[Uses]) -> Vec<OsString> {
    let Some(Uses(memory)) = uses.first() else { return Vec::new() };
    let mut values = memory.lock().unwrap_or_else(PoisonError::into_inner).clone();
    values.sort_by_key(|&(depth, _)| depth);
    values.into_iter().map(|(_, value)| value).collect()
}
