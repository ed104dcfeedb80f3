//! A cassette as a job sees it: some of its topics, through a window.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};

use super::{Position, TopicFilter, Window};
use crate::batch::{Loss, TopicPartition};
use crate::cassette::{Cassette, RecordedPartition, RecordedTopic, Store, kcr};
use crate::{Error, Result};

const TRACKS_AT_ONCE: usize = 16;

/// Names a cassette, and those of its topics that are meant.
#[derive(Clone, Debug)]
pub struct Selection {
    /// Where it is.
    pub store: Store,
    /// Which topics.
    pub filter: TopicFilter,
}

impl Selection {
    /// All of the cassette in a store.
    pub fn whole(store: Store) -> Self {
        Self { store, filter: TopicFilter::default() }
    }

    /// Opens it, with its tracks cut to the window. `max_records` is left to the reader.
    pub async fn open(&self, window: &Window) -> Result<Cassette> {
        let wanted = |name: &str| self.filter.accepts(name);
        let mut cassette = match kcr::open(&self.store, wanted).await? {
            Some(cassette) => cassette,
            None => Cassette::open(&self.store, wanted).await?,
        };
        if cassette.topics.is_empty() && (self.filter.include.is_some() || self.filter.exclude.is_some()) {
            return Err(Error::failed(format_args!("no topic of {} matches", self.store))
                .hint("a pattern must match a whole name; `ktape info` lists them"));
        }
        cassette.notes().iter().for_each(|note| tracing::warn!("{note}"));
        cassette.cut(window, |_| true).await?;
        Ok(cassette)
    }
}

impl Cassette {
    /// Cuts it to the window, but for `max_records`. The window's start applies to the topics that `has_start` accepts.
    pub(crate) async fn cut(&mut self, window: &Window, has_start: impl Fn(&RecordedTopic) -> bool) -> Result<()> {
        let end_ms = self.stats().latest_ms.unwrap_or(0);
        for topic in &mut self.topics {
            topic.partitions.retain(|own| window.has_partition(own.partition().index));
        }
        window.check(&self.partitions().map(|own| own.partition().index).collect::<Vec<_>>())?;
        if window.from.is_none() && window.until.is_none() {
            return Ok(());
        }

        let until = window.until.unwrap_or(Position::End).counted_from(end_ms);
        let uncut = self.topics.iter().flat_map(|topic| {
            let from = window.from.filter(|_| has_start(topic)).unwrap_or(Position::Beginning).counted_from(end_ms);
            topic.partitions.iter().map(move |own| (Arc::clone(own), from))
        });
        let cuts = stream::iter(uncut.collect::<Vec<_>>()).map(|(own, from)| async move {
            own.narrowed(offset_in(&own, from).await?..offset_in(&own, until).await?).await
        });
        let cut: Vec<_> = cuts.buffered(TRACKS_AT_ONCE).try_collect().await?;
        for (own, cut) in self.topics.iter_mut().flat_map(|topic| &mut topic.partitions).zip(cut) {
            *own = Arc::new(cut);
        }
        Ok(())
    }
}

async fn offset_in(track: &RecordedPartition, position: Position) -> Result<i64> {
    match position {
        Position::Beginning | Position::Before(_) => Ok(0),
        Position::End => Ok(i64::MAX),
        Position::Offset(offset) => Ok(offset),
        Position::Time(time_ms) => track.offset_at_time(time_ms).await,
    }
}

impl Cassette {
    /// Every loss that its tracks tell of.
    pub fn losses(&self) -> Vec<(TopicPartition, Loss)> {
        self.partitions()
            .flat_map(|track| track.losses.iter().map(|loss| (track.partition().clone(), loss.clone())))
            .collect()
    }

    /// What a job that reads it should pass on to the user.
    pub fn notes(&self) -> Vec<String> {
        let unclosed =
            "the cassette was not closed: its recorder crashed or is still running, so it ends at its last whole batch";
        self.remarks.iter().cloned().chain((!self.closed).then(|| unclosed.to_owned())).collect()
    }
}
