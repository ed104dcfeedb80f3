//! The most frequent words, from a changelog or from a cassette of sentences.

use super::scan::read_changelog;
use super::table::{CountTable, WordState};
use super::{Application, Split};
use crate::kafka::{Cluster, OffsetSpec};
use crate::pipeline::{Job, Location, Outcome, Selection, Source, Window};
use crate::{At, Error, Parameter, Result};

/// The head of a table of counts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ranking {
    /// Words and their counts, the most frequent first, and equals in byte order.
    pub top: Vec<(String, u64)>,
    /// How many different words there are.
    pub vocabulary: u64,
    /// The sum of all counts.
    pub total: u64,
}

impl Ranking {
    /// The first `length` of an application's committed counts.
    pub async fn of_application(cluster: &Cluster, application: &Application, length: usize) -> Result<Self> {
        let name = application.changelog();
        let Some(changelog) = cluster.find_topics(std::slice::from_ref(&name)).await?.pop() else {
            return Err(Error::failed(format_args!("{application} has no counts, as there is no topic {name}"))
                .hint_with("run the word count first, or name another one", Parameter::ApplicationId)
                .hint_with("or count a recording", Parameter::Cassette));
        };
        let partitions: Vec<_> = changelog.partitions().collect();
        Ok(Self::of(&read_changelog(cluster, &partitions, OffsetSpec::StableEnd, WordState::decode).await?, length))
    }

    /// Counts the words of a cassette's values, and gives the first `length`.
    pub async fn of_cassette(cassette: Selection, split: Split, length: usize, job: &Job) -> Result<(Self, Outcome)> {
        let mut source = Source::open(&Location::Cassette(cassette), &Window::default(), false, job).await?;
        let (mut table, mut lower_case) = (CountTable::default(), String::new());
        while !job.stop.is_cancelled()
            && let Some(chunk) = source.next().await?
        {
            for batch in &chunk.batches {
                for record in batch.unpack().at(&chunk.partition)?.records() {
                    let Some(sentence) = record.at(&chunk.partition)?.value else { continue };
                    for word in split.words(sentence, &mut lower_case) {
                        table.add(word, 0);
                    }
                }
            }
            job.counters.add(&chunk.partition, chunk.record_count(), chunk.size());
        }
        Ok((Self::of(&table, length), job.outcome(true)))
    }

    fn of(table: &CountTable, length: usize) -> Self {
        let top = table.top(length).into_iter();
        Self {
            top: top.map(|(word, count)| (String::from_utf8_lossy(word).into_owned(), count.unsigned_abs())).collect(),
            vocabulary: table.iter().count() as u64,
            total: table.total().unsigned_abs(),
        }
    }
}
