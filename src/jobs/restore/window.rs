//! Which of a cassette's records a restore takes.

use std::sync::Arc;

use crate::Result;
use crate::cassette::{Cassette, RecordedTopic};
use crate::pipeline::{Position, Window};

/// Cuts the cassette to the window. `max_records` counts partition after partition.
pub(super) async fn cut(mut cassette: Cassette, window: &Window) -> Result<Cassette> {
    // A compacted topic's oldest record may be the only one of its key.
    let is_compacted = |topic: &RecordedTopic| topic.description.settings.has_policy("compact");
    let is_alone = cassette.topics.len() == 1;
    if window.from.is_some_and(|from| from != Position::Beginning) {
        for topic in cassette.topics.iter().filter(|topic| is_compacted(topic)) {
            let effect = match is_alone {
                true => "keys that were last written before the window's start are left out",
                false => "it is restored from its beginning, whatever the window's start",
            };
            tracing::warn!("{} is compacted, so {effect}", topic.description.name);
        }
    }
    cassette.cut(window, |topic| is_alone || !is_compacted(topic)).await?;
    if let Some(mut count) = window.max_records {
        for partition in cassette.topics.iter_mut().flat_map(|topic| &mut topic.partitions) {
            *partition = Arc::new(partition.narrowed(0..partition.offset_after_records(count).await?).await?);
            count = count.saturating_sub(partition.stats().records);
        }
    }
    Ok(cassette)
}
