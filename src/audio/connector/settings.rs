//! What kafka-connect-sound's keys mean.

use super::keys::ConnectorKeys;
use crate::audio::encoding::SampleKind;
use crate::audio::format::{CHANNELS, SAMPLE_RATES_HZ};
use crate::audio::stream::{StreamAddress, Wrapping};
use crate::audio::{CaptureOptions, Encoding, PartialFormat};
use crate::pipeline::{Creation, Position, TopicFilter};
use crate::{Error, Parameter, Result, check_topic_name};

const PACKAGE: &str = "com.github.c0urante.kafka.connect.sound";
const DEFAULT_BUFFER_BYTES: usize = 1024;
const MAX_BUFFER_BYTES: usize = 16 << 20;
const BOOLEANS: [(&str, bool); 2] = [("true", true), ("false", false)];

pub(super) enum ConnectorKind {
    Source(SourceSettings),
    Sink(SinkSettings),
}

pub(super) struct SourceSettings {
    pub topic: String,
    pub creation: Option<Creation>,
    pub address: StreamAddress,
    pub options: CaptureOptions,
}

pub(super) struct SinkSettings {
    pub topics: TopicFilter,
    pub from: Position,
    pub format: PartialFormat,
    pub expects_json: bool,
}

impl ConnectorKind {
    pub fn from_keys(keys: &ConnectorKeys<'_>) -> Result<Self> {
        let class = keys.required("connector.class")?;
        let is_source = is_class(class, PACKAGE, "MicrophoneSource", "Connector");
        if !is_source && !is_class(class, PACKAGE, "SpeakersSink", "Connector") {
            return Err(keys.refuse("connector.class", "ktape runs only MicrophoneSource and SpeakersSink"));
        }
        refuse_unsupported(keys)?;
        let expected = format!("1 to {MAX_BUFFER_BYTES} bytes");
        let buffer_bytes = keys.number("buffer.size", &expected, |bytes| (1..=MAX_BUFFER_BYTES).contains(bytes))?;
        let (format, wrapping) = (format(keys)?, wrapping(keys)?);
        if is_source {
            source(keys, format, wrapping, buffer_bytes.unwrap_or(DEFAULT_BUFFER_BYTES)).map(Self::Source)
        } else {
            let expects_json = wrapping != Wrapping::None;
            Ok(Self::Sink(SinkSettings { topics: topics(keys)?, from: start(keys)?, format, expects_json }))
        }
    }
}

/// Connect knows a class by its full name, its simple name, and that without its suffix.
fn is_class(given: &str, package: &str, stem: &str, suffix: &str) -> bool {
    [format!("{package}.{stem}{suffix}"), format!("{stem}{suffix}"), stem.to_owned()]
        .iter()
        .any(|name| name.eq_ignore_ascii_case(given))
}

fn is_bytes_converter(class: &str) -> bool {
    is_class(class, "org.apache.kafka.connect.converters", "ByteArray", "Converter")
}

fn is_json_converter(class: &str) -> bool {
    is_class(class, "org.apache.kafka.connect.json", "Json", "Converter")
}

fn refuse_unsupported(keys: &ConnectorKeys<'_>) -> Result<()> {
    if keys.get("transforms").is_some() {
        return Err(keys.refuse("transforms", "ktape cannot run transforms"));
    }
    if keys.get("encoding").is_some() {
        return Err(keys
            .refuse("encoding", "this key is from version 0.x of the connector")
            .hint_with("its topics hold audio files, which you can decode", Parameter::ImportRaw));
    }
    // A source writes no key and a sink reads none, so any converter that Connect ships for them does the same.
    let is_string_converter = |class| is_class(class, "org.apache.kafka.connect.storage", "String", "Converter");
    match keys.inherited("key.converter") {
        Some(class) if !is_bytes_converter(class) && !is_json_converter(class) && !is_string_converter(class) => {
            Err(keys.refuse("key.converter", "ktape knows only ByteArrayConverter, JsonConverter and StringConverter"))
        }
        _ => Ok(()),
    }
}

fn wrapping(keys: &ConnectorKeys<'_>) -> Result<Wrapping> {
    const SCHEMAS: &str = "value.converter.schemas.enable";
    match keys.inherited("value.converter") {
        Some(class) if is_json_converter(class) => {
            // As in Connect, a connector that names its own converter does not take the worker's settings for it.
            let applies = keys.get(SCHEMAS).is_some() || keys.get("value.converter").is_none();
            let schemas = keys.choice(SCHEMAS, &BOOLEANS)?.filter(|_| applies).unwrap_or(true);
            Ok(if schemas { Wrapping::JsonWithSchema } else { Wrapping::Json })
        }
        Some(class) if !is_bytes_converter(class) => {
            Err(keys.refuse("value.converter", "ktape knows only ByteArrayConverter and JsonConverter"))
        }
        _ => Ok(Wrapping::None),
    }
}

fn format(keys: &ConnectorKeys<'_>) -> Result<PartialFormat> {
    let expected = format!("a whole number from {} to {} Hz", SAMPLE_RATES_HZ.start(), SAMPLE_RATES_HZ.end());
    let is_rate = |hz: &f64| hz.fract() == 0.0 && SAMPLE_RATES_HZ.contains(&(*hz as u32));
    let sample_rate = keys.number("sample.rate", &expected, is_rate)?.map(|hz| hz as u32);
    let channels =
        keys.number("channels.count", &format!("1 to {}", CHANNELS.end()), |count| CHANNELS.contains(count))?;

    let bits = keys.number("sample.size", "8, 16, 24 or 32", |bits: &usize| [8, 16, 24, 32].contains(bits))?;
    let (signed, big_endian) =
        (keys.choice("signed", &BOOLEANS)?, keys.choice("endian", &[("little", false), ("big", true)])?);
    let kind = if signed == Some(false) { SampleKind::Unsigned } else { SampleKind::Signed };
    let is_named = bits.is_some() || signed.is_some() || big_endian.is_some();
    let encoding = Encoding::new(kind, bits.unwrap_or(16) / 8, big_endian == Some(true)).filter(|_| is_named);
    Ok(PartialFormat { sample_rate, channels, encoding })
}

fn source(
    keys: &ConnectorKeys<'_>,
    format: PartialFormat,
    wrapping: Wrapping,
    buffer_bytes: usize,
) -> Result<SourceSettings> {
    let topic = keys.required("topic")?.to_owned();
    check_topic_name(&topic).map_err(|error| keys.refuse("topic", error))?;
    let partition = keys.number("partition", "0 or more", |index: &i32| *index >= 0)?;
    let format = format.or_default()?;
    let chunk = format.length_of((buffer_bytes / format.frame_bytes()) as u64);
    let options = CaptureOptions { device: None, format, chunk, duration: None };
    Ok(SourceSettings {
        topic,
        creation: creation(keys)?,
        address: StreamAddress { key: None, partition, wrapping },
        options,
    })
}

fn creation(keys: &ConnectorKeys<'_>) -> Result<Option<Creation>> {
    const PREFIX: &str = "topic.creation.default.";
    let count =
        |name| keys.number(&format!("{PREFIX}{name}"), "1 or more, or -1", |count: &i16| *count == -1 || *count > 0);
    let (partitions, replication_factor) = (count("partitions")?, count("replication.factor")?);
    let group = keys.own.under(PREFIX);
    let config =
        group.pairs().filter(|(key, _)| !["partitions", "replication.factor", "include", "exclude"].contains(key));
    Ok(partitions.or(replication_factor).map(|_| Creation {
        partitions: partitions.filter(|count| *count > 0).map(i32::from),
        replication_factor: replication_factor.filter(|count| *count > 0),
        config: config.map(|(key, value)| (key.to_owned(), value.to_owned())).collect(),
    }))
}

fn topics(keys: &ConnectorKeys<'_>) -> Result<TopicFilter> {
    let listed = keys.get("topics").unwrap_or_default().split(',').map(str::trim).filter(|name| !name.is_empty());
    let names: Vec<_> = listed.map(str::to_owned).collect();
    names.iter().try_for_each(|name| check_topic_name(name)).map_err(|error| keys.refuse("topics", error))?;
    let include =
        keys.get("topics.regex").map(str::parse).transpose().map_err(|error| keys.refuse("topics.regex", error))?;
    match (names.is_empty(), &include) {
        (true, None) => Err(Error::usage("topics or topics.regex is missing").at(keys.path.display())),
        (false, Some(_)) => Err(keys.refuse("topics.regex", "topics is set too, and only one of them may be")),
        _ => Ok(TopicFilter { names, include, exclude: None }),
    }
}

fn start(keys: &ConnectorKeys<'_>) -> Result<Position> {
    let choices = [("earliest", Position::Beginning), ("latest", Position::End)];
    let own = keys.choice("consumer.override.auto.offset.reset", &choices)?;
    let chosen = if own.is_some() { own } else { keys.choice("consumer.auto.offset.reset", &choices)? };
    Ok(chosen.unwrap_or(Position::Beginning))
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::kafka::settings::Layer;

    fn layer(lines: &str) -> Layer {
        let mut layer = Layer::default();
        lines
            .split_whitespace()
            .filter_map(|line| line.split_once('='))
            .for_each(|(key, value)| layer.push("test", key, value));
        layer
    }

    fn source_of(worker: &str, own: &str) -> SourceSettings {
        let own = layer(&format!("connector.class=MicrophoneSource topic=t {own}"));
        match ConnectorKind::from_keys(&ConnectorKeys { path: Path::new("test"), own, worker: &layer(worker) }).unwrap()
        {
            ConnectorKind::Source(settings) => settings,
            ConnectorKind::Sink(_) => panic!("a sink"),
        }
    }

    #[test]
    fn a_converters_settings_go_with_the_file_that_names_it() {
        let schemaless = "value.converter=JsonConverter value.converter.schemas.enable=false";
        assert_eq!(source_of(schemaless, "").address.wrapping, Wrapping::Json);
        assert_eq!(source_of(schemaless, "value.converter=Json").address.wrapping, Wrapping::JsonWithSchema);
        assert_eq!(source_of(schemaless, "value.converter=ByteArray").address.wrapping, Wrapping::None);
        assert_eq!(
            source_of("value.converter=Json", "value.converter.schemas.enable=FALSE").address.wrapping,
            Wrapping::Json
        );
    }

    #[test]
    fn a_record_is_the_whole_frames_that_fit_the_buffer() {
        let CaptureOptions { format, chunk, .. } =
            source_of("", "sample.size=24 sample.rate=48000.0 channels.count=2").options;
        assert_eq!((format.to_string().as_str(), format.frames_in(chunk)), ("48000 Hz stereo s24le", 170));
    }
}
