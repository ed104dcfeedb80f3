//! The part of the demo with sound.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use ktape::audio::{
    AudioInput, AudioOutput, ImportOptions, PartialFormat, SoundReport, StreamSelection, export, import, tune,
};
use ktape::kafka::Cluster;
use ktape::pipeline::{Destination, Job, Location, Window};
use ktape::{Error, Result};

pub const TOPIC: &str = "tune";

/// Sends a tune through [`TOPIC`] and into a WAV file, which outlasts the demo so that it can be heard.
pub async fn tune_to_wav(cluster: &Cluster, scratch: &Path) -> Result<(SoundReport, PathBuf)> {
    let (tune, raw, format) = (tune(), scratch.join("tune.raw"), PartialFormat::default());
    fs::write(&raw, &tune)?;
    let options = ImportOptions { key: None, format, chunk: Duration::from_millis(20), real_time: false };
    let destination = Destination::Topic(cluster.clone(), TOPIC.to_owned(), None);
    import(&AudioInput::Path(raw), &destination, &options, &Job::default()).await?;

    let wav = tempfile::Builder::new().prefix("ktape-tune-").suffix(".wav").tempfile()?.into_temp_path();
    let location = Location::Topic(cluster.clone(), TOPIC.to_owned());
    let selection = StreamSelection { location, window: Window::default(), key: None, format };
    let report = export(&selection, AudioOutput::file(&wav, true)?, &Job::default()).await?;
    if !fs::read(&wav)?.ends_with(&tune) {
        return Err(Error::failed("the tune came back changed"));
    }
    Ok((report, wav.keep().map_err(|failure| failure.error)?))
}
