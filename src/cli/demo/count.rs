//! The demo's word count. The embedded cluster has no real transactions, so it counts the cassette.

use ktape::Result;
use ktape::cassette::Store;
use ktape::count::{Ranking, Split};
use ktape::pipeline::{Job, Selection};

use super::{SOURCE, Stage};
use crate::cli::count::top;

const WORDS_SHOWN: usize = 5;

impl Stage<'_> {
    pub(super) async fn count(&mut self) -> Result<()> {
        let tape = Selection::whole(Store::at(self.folder.join(SOURCE))?);
        let (ranking, _) = Ranking::of_cassette(tape, Split::Words, WORDS_SHOWN, &Job::default()).await?;
        self.facts["top_words"] = top::as_json(&ranking);
        self.tell(format_args!("5. Counted what is on the cassette: {}.", top::totals(&ranking)))?;
        top::chart(&ranking).iter().try_for_each(|line| self.tell(format_args!("   {line}")))
    }
}
