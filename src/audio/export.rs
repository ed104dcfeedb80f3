//! Writes a stream to an audio file.

use super::file::FileWriter;
use super::stream::StreamReader;
use super::{AudioOutput, SoundReport, StreamSelection};
use crate::pipeline::Job;
use crate::{At, Error, Parameter, Result};

/// Writes all of the selected sound. If it fails or is stopped, no file is left.
pub async fn export(selection: &StreamSelection, output: AudioOutput, job: &Job) -> Result<SoundReport> {
    job.unless_stopped(write(selection, output, job)).await
}

async fn write(selection: &StreamSelection, output: AudioOutput, job: &Job) -> Result<SoundReport> {
    let mut reader = StreamReader::open(selection, false, job).await?;
    let first = reader.next().await?.ok_or_else(|| selection.no_sound())?;
    let (name, format) = (output.to_string(), first.format);
    let mut writer = FileWriter::new(output, format).at(&name)?;
    let (mut next, mut frames) = (Some(first), 0);
    while let Some(sound) = next {
        if sound.format != format {
            let offset = sound.offset;
            let change = format_args!("at offset {offset} the sound changes from {format} to {}", sound.format);
            return Err(Error::failed(change)
                .hint_with("export the part before", Parameter::UntilOffset(offset))
                .hint_with("or the part after", Parameter::FromOffset(offset)));
        }
        writer.write(&sound.pcm).at(&name)?;
        frames += format.frames_of(&sound.pcm);
        // Gives a stop its chance, even if the source is never waited for.
        tokio::task::consume_budget().await;
        next = reader.next().await?;
    }
    writer.finish().at(&name)?;
    let (outcome, lost) = reader.finish(true);
    Ok(SoundReport { outcome, format, length: format.length_of(frames), lost, repairs: None })
}
