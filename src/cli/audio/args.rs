//! The flags that name a stream, and its format.

use std::path::PathBuf;
use std::time::Duration;

use ktape::audio::{Encoding, PartialFormat, StreamSelection};
use ktape::cassette::Store;
use ktape::pipeline::{Destination, Location, Pattern, TopicFilter, parse_duration};
use ktape::{Error, Result};

use crate::cli::Context;
use crate::cli::args::{CreateArgs, WindowArgs, topic_name};
use crate::cli::connection::Role;

#[derive(clap::Args)]
pub struct StreamArgs {
    /// The topic
    #[arg(short, long, value_parser = topic_name, required_unless_present = "cassette")]
    topic: Option<String>,
    /// A cassette in place of a topic, with no broker
    #[arg(long, conflicts_with = "topic")]
    cassette: Option<PathBuf>,
    /// The key of the stream's records, in a topic that holds several
    #[arg(short, long, allow_hyphen_values = true)]
    key: Option<String>,
    /// Frames a second [default: the file's or the stream's own, or 44100]
    #[arg(long, value_name = "HZ", help_heading = "Format")]
    sample_rate: Option<u32>,
    /// 1 for mono, 2 for stereo [default: the file's or the stream's own, or 1]
    #[arg(long, value_name = "N", help_heading = "Format")]
    channels: Option<u16>,
    /// s16le, s24le, s32be, u8, f32le, mulaw, alaw and the like [default: the file's or the stream's own, or s16le]
    #[arg(long, help_heading = "Format")]
    encoding: Option<Encoding>,
}

impl StreamArgs {
    pub fn key(&self) -> Option<Vec<u8>> {
        self.key.clone().map(Vec::from)
    }

    pub fn format(&self) -> Result<PartialFormat> {
        let format = PartialFormat { sample_rate: self.sample_rate, channels: self.channels, encoding: self.encoding };
        format.or_default().map(|_| format)
    }

    pub async fn destination(&self, create: &CreateArgs, context: &Context) -> Result<Destination> {
        let Some(topic) = &self.topic else { return Ok(Destination::Cassette(self.store()?, create.shape())) };
        let creation = create.creation()?;
        Ok(Destination::Topic(context.cluster(Role::Producer).await?, topic.clone(), creation))
    }

    fn store(&self) -> Result<Store> {
        Store::at(self.cassette.clone().unwrap_or_default())
    }
}

/// A stream to read.
#[derive(clap::Args)]
pub struct SelectionArgs {
    #[command(flatten)]
    stream: StreamArgs,
    /// In a cassette of several topics, the one whose whole name matches
    #[arg(long, value_name = "REGEX", conflicts_with = "topic")]
    include: Option<Pattern>,
    #[command(flatten)]
    window: WindowArgs,
}

impl SelectionArgs {
    pub async fn selection(self, context: &Context) -> Result<StreamSelection> {
        let Self { stream, include, window } = self;
        let (key, format) = (stream.key(), stream.format()?);
        let location = match stream.topic {
            Some(topic) => Location::Topic(context.cluster(Role::Consumer).await?, topic),
            None => Location::Cassette(ktape::pipeline::Selection {
                filter: TopicFilter { include, ..TopicFilter::default() },
                ..context.selection(stream.store()?)?
            }),
        };
        Ok(StreamSelection { location, window: window.window(), key, format })
    }
}

/// The length of a chunk or of a delay.
pub fn short_duration(text: &str) -> Result<Duration> {
    let allowed = Duration::from_millis(1)..=Duration::from_secs(10);
    Some(parse_duration(text)?)
        .filter(|duration| allowed.contains(duration))
        .ok_or_else(|| Error::usage("expected 1ms to 10s"))
}
