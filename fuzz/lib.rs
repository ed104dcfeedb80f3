//! What the targets for whole cassettes share.

use std::path::Path;
use std::sync::LazyLock;

use ktape::Result;
use ktape::batch::{Record, TopicPartition};
use ktape::cassette::Store;
use ktape::deck::cat::{CatOptions, cat};
use ktape::flow::{Job, Location, Position, Tape, Window};
use tokio::runtime::{Builder, Runtime};

/// Does to a cassette what `info` and `cat` do, whole and through a window. Gives the records promised and found.
pub fn read(folder: &Path) -> Result<(u64, u64)> {
    static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Builder::new_current_thread().enable_all().build().unwrap());
    RUNTIME.block_on(async {
        let tape = Tape::whole(Store::at(folder)?);
        let cassette = tape.open(&Window::default()).await?;
        let tally = cassette.tally();
        for topic in &cassette.topics {
            topic.traffic.columns(tally.earliest_ms.unwrap_or(0), tally.latest_ms.unwrap_or(0), 8);
        }
        let last_half = Window { from: Some(Position::Before(tally.length() / 2)), ..Window::default() };
        let (location, mut ignore) = (Location::Tape(tape), |_: &TopicPartition, _: &Record<'_>| Ok(()));
        let mut found = 0;
        for window in [last_half, Window::default()] {
            let options = CatOptions { window, ..CatOptions::default() };
            found = cat(&location, &options, &mut ignore, &Job::default()).await?.records;
        }
        Ok((tally.records, found))
    })
}
