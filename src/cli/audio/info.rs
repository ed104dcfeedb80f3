//! The sound in a cassette, as `ktape info` shows it.

use ktape::Result;
use ktape::audio::{Overview, overviews};
use ktape::cassette::Cassette;
use serde_json::{Value, json};

use crate::cli::show;

pub struct Sounds(Vec<Overview>);

impl Sounds {
    pub async fn of(cassette: &Cassette) -> Result<Self> {
        overviews(cassette, show::SPARKLINE_COLUMNS).await.map(Self)
    }

    /// Two labelled lines for each stream.
    pub fn facts(&self) -> impl Iterator<Item = (&'static str, String)> {
        self.0.iter().flat_map(|Overview { stream, format, length, sampled, waveform }| {
            let (about, length) = (if *sampled { "about " } else { "" }, show::duration(*length));
            [("sound", format!("{about}{length} of {format}, {stream}")), ("waveform", show::sparkline(waveform))]
        })
    }

    pub fn as_json(&self) -> Value {
        let each = self.0.iter().map(|Overview { stream, format, length, sampled, waveform }| {
            json!({
                "topic": *stream.partition.topic,
                "partition": stream.partition.index,
                "key": stream.key.as_deref().map(String::from_utf8_lossy),
                "format": format,
                "sound_seconds": length.as_secs_f64(),
                "estimated": sampled,
                "waveform": waveform,
            })
        });
        each.collect()
    }
}
