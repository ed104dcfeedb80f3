//! `ktape count top`.

use ktape::Result;
use ktape::cassette::Store;
use ktape::count::{Application, Ranking, Split};
use serde_json::{Value, json};

use super::SplitArg;
use crate::cli::connection::Role;
use crate::cli::{Context, Status, report, show};

const BAR_COLUMNS: usize = 40;
const WORD_COLUMNS: usize = 24;

/// Show the most frequent words as a bar chart
#[derive(clap::Args)]
#[group(skip)]
#[command(after_help = "Examples:\n  ktape count top -n 10\n  ktape count top --cassette my-cassette")]
pub struct Args {
    /// Count this cassette's sentences, with no broker, in place of reading the application's counts
    #[arg(long, value_name = "CASSETTE")]
    cassette: Option<std::path::PathBuf>,
    /// What a word of the cassette is [default: words]
    #[arg(long, value_enum, ignore_case = true, requires = "cassette")]
    split: Option<SplitArg>,
    /// How many words to show
    #[arg(short = 'n', value_name = "N", default_value_t = 20)]
    length: usize,
}

pub(super) async fn run(
    args: Args,
    split: Option<SplitArg>,
    application: &Application,
    context: &Context,
) -> Result<Status> {
    let (ranking, status) = if let Some(location) = args.cassette {
        let split = args.split.or(split).map_or(Split::Words, Split::from);
        let counting = Ranking::of_cassette(context.selection(Store::at(location)?)?, split, args.length, &context.job);
        let (ranking, outcome) = context.with_progress("counting", counting).await?;
        (ranking, report::status(context, &outcome))
    } else {
        let cluster = context.cluster(Role::Consumer).await?;
        (context.job.unless_stopped(Ranking::of_application(&cluster, application, args.length)).await?, Status::Done)
    };
    if context.json {
        report::json(json!({"top": as_json(&ranking), "words": ranking.total, "vocabulary": ranking.vocabulary}))?;
    } else {
        chart(&ranking).iter().try_for_each(report::result)?;
        report::say(totals(&ranking));
    }
    Ok(status)
}

pub fn as_json(ranking: &Ranking) -> Value {
    ranking.top.iter().map(|(word, count)| json!({"word": word, "count": count})).collect()
}

pub fn totals(ranking: &Ranking) -> String {
    format!("{}, {} different", show::counted(ranking.total, "word"), show::number(ranking.vocabulary))
}

/// A line for each word. The word comes last, where its width on a screen cannot bend the columns.
pub fn chart(ranking: &Ranking) -> Vec<String> {
    let highest = ranking.top.first().map_or(1, |(_, count)| *count);
    let digits = show::number(highest).len();
    let line = |(word, count): &(String, u64)| {
        let bar = "█".repeat((*count as f64 / highest as f64 * BAR_COLUMNS as f64).ceil() as usize);
        format!("{:>digits$} {bar:BAR_COLUMNS$} {}", show::number(*count), label(word))
    };
    ranking.top.iter().map(line).collect()
}

fn label(word: &str) -> String {
    match word.char_indices().nth(WORD_COLUMNS) {
        Some((cut, _)) => show::printable(&word.as_bytes()[..cut]) + "…",
        None if word.is_empty() => "(the empty word)".to_owned(),
        None => show::printable(word.as_bytes()),
    }
}
