//! Sound in a record: the value and the headers. `docs/sound.md` is the specification.

use std::borrow::Cow;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

use crate::audio::Format;
use crate::batch::Headers;
use crate::{Error, Result};

pub(in crate::audio) const FORMAT_HEADER: &str = "audio.format";
const POSITION: &str = "audio.position";
const WRAPPING: &str = "audio.wrapping";

/// Shorter JSON could be a few samples that just look like it.
const LEAST_RECOGNISED_JSON_BYTES: usize = 18;

/// How PCM is put into a record's value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(in crate::audio) enum Wrapping {
    /// As it is.
    #[default]
    None,
    /// As a JSON string of base64.
    Json,
    /// The same, inside Kafka Connect's envelope.
    JsonWithSchema,
}

impl Wrapping {
    pub(super) fn wrap(self, pcm: &[u8]) -> Vec<u8> {
        let base64 = || BASE64_STANDARD.encode(pcm);
        match self {
            Self::None => pcm.into(),
            Self::Json => format!(r#""{}""#, base64()).into(),
            Self::JsonWithSchema => {
                format!(r#"{{"schema":{{"type":"bytes","optional":false}},"payload":"{}"}}"#, base64()).into()
            }
        }
    }
}

/// What a record's headers say about its value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::audio) struct SoundHeaders {
    pub format: Format,
    /// The frames of this recording that came before, lost ones included.
    pub position: Option<u64>,
    pub is_json: bool,
}

impl SoundHeaders {
    pub fn to_headers(self) -> Vec<(Vec<u8>, Option<Vec<u8>>)> {
        let Format { sample_rate, channels, encoding } = self.format;
        let headers = [
            (FORMAT_HEADER, Some(format!("{encoding}/{sample_rate}/{channels}"))),
            (POSITION, self.position.map(|position| position.to_string())),
            (WRAPPING, self.is_json.then(|| "json".into())),
        ];
        headers.into_iter().filter_map(|(name, value)| Some((name.into(), Some(value?.into())))).collect()
    }

    /// The PCM in the value of a record with this label.
    pub fn pcm_of(self, value: &[u8]) -> Result<Cow<'_, [u8]>> {
        Ok(if self.is_json { unwrap_json(value)?.into() } else { value.into() })
    }

    /// The label, if the headers state a format.
    pub fn from_headers(headers: Headers<'_>) -> Result<Option<Self>> {
        let Some(format) = header(headers, FORMAT_HEADER, parse_format)? else { return Ok(None) };
        let position = header(headers, POSITION, |text| text.parse().ok())?;
        let is_json = header(headers, WRAPPING, |text| (text == "json").then_some(()))?.is_some();
        Ok(Some(Self { format, position, is_json }))
    }
}

fn header<T>(headers: Headers<'_>, name: &str, parse: impl Fn(&str) -> Option<T>) -> Result<Option<T>> {
    let Some(text) = headers.last(name.as_bytes()).map(String::from_utf8_lossy) else { return Ok(None) };
    let unknown = || Error::failed(format_args!("this ktape does not understand the header {name}={text:.80?}"));
    parse(&text).map(Some).ok_or_else(unknown)
}

fn parse_format(text: &str) -> Option<Format> {
    let [encoding, sample_rate, channels] = text.split('/').collect::<Vec<_>>()[..] else { return None };
    Format::new(sample_rate.parse().ok()?, channels.parse().ok()?, encoding.parse().ok()?).ok()
}

/// The PCM in a value that is known to be JSON.
pub(super) fn unwrap_json(value: &[u8]) -> Result<Vec<u8>> {
    let json = serde_json::from_slice(value).map_err(|_| Error::failed("the value is not JSON"));
    pcm_in(&json.map_err(|error| error.hint("plain PCM needs ByteArrayConverter"))?)
}

/// The PCM in a value that nothing describes. JSON is recognised, so that it is never played as noise.
pub(super) fn unwrap_unlabelled(value: &[u8]) -> Result<Cow<'_, [u8]>> {
    let may_be_json = value.len() >= LEAST_RECOGNISED_JSON_BYTES && matches!(value[0], b'{' | b'"');
    match may_be_json.then(|| serde_json::from_slice(value)) {
        Some(Ok(json @ Value::Object(_))) => pcm_in(&json).map(Cow::Owned),
        Some(Ok(string)) => Ok(pcm_in(&string).map_or(value.into(), Cow::Owned)),
        _ => Ok(value.into()),
    }
}

fn pcm_in(json: &Value) -> Result<Vec<u8>> {
    let pcm = match json.get("payload").filter(|_| json.get("schema").is_some()).unwrap_or(json) {
        Value::Null => Some(Vec::new()),
        Value::String(base64) => BASE64_STANDARD.decode(base64).ok(),
        Value::Number(int8) => int8.as_i64().and_then(|int8| i8::try_from(int8).ok()).map(|int8| vec![int8 as u8]),
        _ => None,
    };
    pcm.ok_or_else(|| Error::failed("the value is JSON that holds no sound"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn label_of(pairs: &[(&str, &str)]) -> Result<Option<SoundHeaders>> {
        let pairs = pairs.iter().map(|(name, value)| (name.as_bytes(), Some(value.as_bytes())));
        SoundHeaders::from_headers(Headers::encode(pairs, &mut Vec::new()))
    }

    /// Recordings outlive releases: these bytes must always be written and read this way.
    #[test]
    fn headers_keep_their_spelling() {
        let pairs = [("audio.format", "s24be/48000/2"), ("audio.position", "960"), ("audio.wrapping", "json")];
        let format = Format::new(48_000, 2, "s24be".parse().unwrap()).unwrap();
        let label = SoundHeaders { format, position: Some(960), is_json: true };
        assert_eq!(label_of(&pairs).unwrap(), Some(label));
        assert_eq!(label.to_headers(), pairs.map(|(name, value)| (name.into(), Some(value.into()))));
    }

    #[test]
    fn an_unknown_header_is_ignored_but_an_unknown_format_is_not() {
        assert_eq!(label_of(&[("audio.speaker", "7")]).unwrap(), None);
        for format in ["opus/48000/2", "s16le/0/1", "s16le/44100", "s16le/44100/1/planar"] {
            assert!(label_of(&[("audio.format", format)]).unwrap_err().to_string().contains(format));
        }
    }

    #[test]
    fn json_values_are_those_of_kafka_connect() {
        let values = [
            (Wrapping::Json, r#""AAEC/w==""#),
            (Wrapping::JsonWithSchema, r#"{"schema":{"type":"bytes","optional":false},"payload":"AAEC/w=="}"#),
        ];
        for (wrapping, value) in values {
            assert_eq!(wrapping.wrap(&[0, 1, 2, 0xff]), value.as_bytes());
            assert_eq!(unwrap_json(value.as_bytes()).unwrap(), [0, 1, 2, 0xff]);
        }
        assert_eq!(unwrap_json(br#"{"schema":{"type":"int8"},"payload":-2}"#).unwrap(), [0xfe]);
    }

    #[test]
    fn samples_are_not_taken_for_json_nor_json_for_samples() {
        for samples in [&br#""""#[..], b"{}", b"\"\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\""] {
            assert_eq!(unwrap_unlabelled(samples).unwrap(), samples);
        }
        assert!(unwrap_unlabelled(br#"{"order":7,"total":12.5}"#).is_err());
    }
}
