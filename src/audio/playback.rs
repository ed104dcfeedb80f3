//! Plays a stream through speakers.

use std::time::Duration;

use super::device::Speakers;
use super::stream::StreamReader;
use super::{Format, Meter, Playout, Repairs, SoundReport, StreamSelection};
use crate::pipeline::Job;
use crate::{Error, Parameter, Result};

/// How to play.
#[derive(Clone, Debug)]
pub struct PlaybackOptions {
    /// The speakers; without a name, the system's default.
    pub device: Option<String>,
    /// Exact, or live.
    pub playout: Playout,
    /// Whether to wait for more at the end of a topic.
    pub follow: bool,
    /// Stops after this long.
    pub duration: Option<Duration>,
}

/// A stream and speakers, both open.
pub struct Playback {
    reader: StreamReader,
    speakers: Speakers,
    options: PlaybackOptions,
    /// What to say if the stream ends with no sound.
    when_empty: Option<Error>,
    repairs: Repairs,
    meter: Meter,
    job: Job,
}

impl Playback {
    /// Opens the stream and the speakers.
    pub async fn open(selection: &StreamSelection, options: PlaybackOptions, job: &Job) -> Result<Self> {
        let reader = StreamReader::open(selection, options.follow, job).await?;
        let playback = Self::of(reader, selection.format.or_default()?, options, job).await?;
        Ok(Self { when_empty: Some(selection.no_sound().hint_with("wait for some", Parameter::Follow)), ..playback })
    }

    /// The speakers are opened before any sound has come, so that their absence is known at once.
    pub(super) async fn of(reader: StreamReader, likely: Format, options: PlaybackOptions, job: &Job) -> Result<Self> {
        let meter = Meter::default();
        let speakers = Speakers::open(options.device.as_deref(), likely, options.playout, &meter).await?;
        Ok(Self { reader, speakers, options, when_empty: None, repairs: Repairs::default(), meter, job: job.clone() })
    }

    /// The speakers' name.
    pub fn device(&self) -> &str {
        self.speakers.name()
    }

    /// Follows the sound as it is played.
    pub fn meter(&self) -> Meter {
        self.meter.clone()
    }

    /// Plays until the last sample has been heard, the time is up or the job is stopped.
    pub async fn run(mut self) -> Result<SoundReport> {
        let stopped = self.job.stopped_or_after(self.options.duration);
        let played = tokio::select! {
            () = stopped => Ok(()),
            played = self.play_to_the_end() => played,
        };
        self.repairs += self.speakers.close().await;
        played?;
        let (outcome, lost) = self.reader.finish(!self.options.follow);
        Ok(SoundReport {
            outcome,
            format: self.speakers.format(),
            length: self.meter.length(),
            lost,
            repairs: Some(self.repairs),
        })
    }

    async fn play_to_the_end(&mut self) -> Result<()> {
        loop {
            let next = tokio::select! {
                next = self.reader.next() => next,
                error = self.speakers.lost() => return Err(error),
            };
            let Ok(Some(sound)) = next else {
                self.speakers.drain().await?;
                return next.and(self.when_empty.take().map_or(Ok(()), Err));
            };
            self.when_empty = None;
            if sound.format != self.speakers.format() {
                self.reopen(sound.format).await?;
            }
            self.speakers.play(&sound.pcm).await?;
        }
    }

    async fn reopen(&mut self, format: Format) -> Result<()> {
        self.speakers.drain().await?;
        self.repairs += self.speakers.close().await;
        self.speakers =
            Speakers::open(self.options.device.as_deref(), format, self.options.playout, &self.meter).await?;
        Ok(())
    }
}
