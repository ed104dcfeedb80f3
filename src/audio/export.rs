//! Writes a stream to an audio file.

use super::file::Writer;
use super::stream::Listener;
use super::{Output, Report, Selection};
use crate::pipeline::Job;
use crate::{At, Error, Result};

/// Writes all of the selected sound. If it fails or is stopped, no file is left.
pub async fn export(selection: &Selection, output: Output, job: &Job) -> Result<Report> {
    job.unless_stopped(write(selection, output, job)).await
}

async fn write(selection: &Selection, output: Output, job: &Job) -> Result<Report> {
    let mut listener = Listener::open(selection, false, job).await?;
    let first = listener.next().await?.ok_or_else(|| selection.no_sound())?;
    let (name, format) = (output.to_string(), first.format);
    let mut writer = Writer::new(output, format).at(&name)?;
    let (mut next, mut frames) = (Some(first), 0);
    while let Some(sound) = next {
        if sound.format != format {
            let offset = sound.offset;
            let change = format_args!("at offset {offset} the sound changes from {format} to {}", sound.format);
            let way_out = format_args!("export one part with --until offset:{offset} or --from offset:{offset}");
            return Err(Error::failed(change).hint(way_out));
        }
        writer.write(&sound.pcm).at(&name)?;
        frames += format.frames_of(&sound.pcm);
        // Gives a stop its chance, even if the source is never waited for.
        tokio::task::consume_budget().await;
        next = listener.next().await?;
    }
    writer.finish().at(&name)?;
    let (outcome, lost) = listener.finish(true);
    Ok(Report { outcome, format, length: format.length_of(frames), lost, repairs: None })
}
