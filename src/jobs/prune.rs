//! Drops a cassette's old segments.

use futures::{StreamExt, TryStreamExt, stream};

use crate::cassette::{Cassette, Dropped, RecordedTopic};
use crate::pipeline::{Position, Selection, Window};
use crate::{Error, Result};

const TRACKS_AT_ONCE: usize = 8;

/// What to drop.
#[derive(Clone, Debug)]
pub struct PruneOptions {
    /// Whole segments that lie before this go.
    pub before: Position,
    /// Only in these partitions; in all if empty.
    pub partitions: Vec<i32>,
    /// Counts, and changes nothing.
    pub dry_run: bool,
}

/// What became of one topic.
#[derive(Clone, Debug)]
pub struct Pruned {
    /// Its name.
    pub topic: String,
    /// What went.
    pub dropped: Dropped,
    /// Why it was not touched, if it must not be.
    pub kept_whole: Option<&'static str>,
}

/// Safe beside a recorder, and safe to cut off: the cassette verifies at every step.
pub async fn prune(tape: &Selection, options: &PruneOptions) -> Result<Vec<Pruned>> {
    let window = Window { partitions: options.partitions.clone(), ..Window::default() };
    let kept = tape.open(&Window { from: Some(options.before), ..window.clone() }).await?;
    let cassette = tape.open(&window).await?;
    if !cassette.has_seals().await? {
        return Err(Error::failed(format_args!("{} is in kcr's format, which has no segments to drop", tape.store))
            .hint("`ktape export --from` writes a shorter copy"));
    }
    let mut pruned = Vec::new();
    for topic in &cassette.topics {
        let (mut dropped, kept_whole) = (Dropped::default(), reason_to_keep(&cassette, topic));
        let kept = kept.topic(&topic.description.name).filter(|_| kept_whole.is_none());
        let pairs = topic.partitions.iter().zip(kept.iter().flat_map(|kept| &kept.partitions));
        let pairs = pairs.filter(|(track, kept)| track.partition() == kept.partition());
        let drops = stream::iter(pairs).map(|(track, kept)| track.drop_before(kept.offsets.start, options.dry_run));
        let mut drops = drops.buffer_unordered(TRACKS_AT_ONCE);
        while let Some(more) = drops.try_next().await? {
            dropped += more;
        }
        pruned.push(Pruned { topic: topic.description.name.clone(), dropped, kept_whole });
    }
    Ok(pruned)
}

/// A compacted topic's oldest record may be the only one of its key.
fn reason_to_keep(cassette: &Cassette, topic: &RecordedTopic) -> Option<&'static str> {
    let settings = &topic.description.settings;
    if settings.has_policy("compact") {
        return Some("it is compacted");
    }
    (cassette.origin.cluster_id.is_some() && !settings.is_known())
        .then_some("it may be compacted: its settings are unknown")
}
