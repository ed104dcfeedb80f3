//! A connector's file, over its worker's, and the types of their values.

use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::str::FromStr;

use encoding_rs_io::DecodeReaderBytesBuilder;
use serde_json::{Map, Value};

use crate::kafka::settings::Layer;
use crate::{At, Error, Result};

/// Past this, the properties reader refuses the file.
const MAX_FILE_BYTES: u64 = 1 << 20;

pub(super) struct ConnectorKeys<'a> {
    pub path: &'a Path,
    pub own: Layer,
    pub worker: &'a Layer,
}

impl<'a> ConnectorKeys<'a> {
    /// Reads properties, or the JSON that Connect's REST interface takes.
    pub fn read(path: &'a Path, worker: &'a Layer) -> Result<Self> {
        let own = match json_text(path).at(path.display())? {
            Some(text) => json_layer(&text, path).at(path.display())?,
            None => Layer::read_java(path)?,
        };
        Ok(Self { path, own, worker })
    }

    /// The connector's own value, unless it is empty.
    pub fn get(&self, key: &str) -> Option<&str> {
        self.own.get(key).filter(|value| !value.is_empty())
    }

    /// The connector's value, or else the worker's.
    pub fn inherited(&self, key: &str) -> Option<&str> {
        self.get(key).or(self.worker.get(key)).filter(|value| !value.is_empty())
    }

    pub fn required(&self, key: &str) -> Result<&str> {
        self.get(key).ok_or_else(|| Error::usage(format_args!("{key} is missing")).at(self.path.display()))
    }

    /// The connector's own value, which must be a `T` that is `valid`.
    pub fn number<T: FromStr>(&self, key: &str, expected: &str, valid: impl Fn(&T) -> bool) -> Result<Option<T>> {
        let parse = |text: &str| text.parse().ok().filter(&valid);
        let refusal = || self.refuse(key, format_args!("expected {expected}"));
        self.get(key).map(|text| parse(text).ok_or_else(refusal)).transpose()
    }

    /// What the value, which may be the worker's, stands for.
    pub fn choice<T: Copy>(&self, key: &str, choices: &[(&str, T)]) -> Result<Option<T>> {
        let Some(text) = self.inherited(key) else { return Ok(None) };
        let chosen = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text)).map(|(_, choice)| *choice);
        let names = || choices.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(" or ");
        chosen.map(Some).ok_or_else(|| self.refuse(key, format_args!("expected {}", names())))
    }

    /// An error that shows the line at fault, so it is not for keys that may hold a secret.
    pub fn refuse(&self, key: &str, reason: impl Display) -> Error {
        let layer = if self.get(key).is_some() { &self.own } else { self.worker };
        let (place, value) = (layer.place_of(key).unwrap_or_default(), layer.get(key).unwrap_or_default());
        Error::usage(reason).at(format_args!("{place}: {key}={}", value.escape_debug()))
    }
}

/// The file's text, if it is JSON. A pipe can be read only once, so it is taken for properties.
fn json_text(path: &Path) -> Result<Option<String>> {
    if !path.is_file() || path.metadata()?.len() > MAX_FILE_BYTES {
        return Ok(None);
    }
    let mut text = String::new();
    let mut decoder = DecodeReaderBytesBuilder::new();
    decoder.encoding(Some(encoding_rs::UTF_8)).bom_override(true).build(File::open(path)?).read_to_string(&mut text)?;
    Ok((text.trim_start().starts_with('{') || path.extension() == Some("json".as_ref())).then_some(text))
}

/// Takes `{"name": …, "config": {…}}`, or the settings alone.
fn json_layer(text: &str, path: &Path) -> Result<Layer> {
    let mut settings: Map<String, Value> = serde_json::from_str(text).map_err(Error::usage)?;
    if let Some(Value::Object(config)) = settings.remove("config") {
        settings.extend(config);
    }
    let mut layer = Layer::default();
    for (key, value) in settings {
        match value {
            Value::Null => {}
            Value::String(text) => layer.push(path.display(), &key, text.trim()),
            other => layer.push(path.display(), &key, &other.to_string()),
        }
    }
    Ok(layer)
}
