//! `ktape count`.

mod reset;
pub mod top;

use ktape::Result;
use ktape::count::{Application, Count, CountOptions, Counted, Emit, Split};
use serde_json::json;

use super::args::topic_name;
use super::connection::Role;
use super::{Context, Status, report, show};

const EXAMPLES: &str = "\
Examples:
  printf 'Hello kafka streams\\nHello world\\n' | ktape send --topic sentences --create-topic
  ktape count --until now
  ktape cat --topic word-count --print-key --key-separator ' : ' --value-format long
  ktape count top";

/// Count the words in a topic, exactly once, as Kafka Streams does
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(subcommand)]
    action: Option<Action>,
    /// The topic of sentences
    #[arg(long, value_name = "TOPIC", value_parser = topic_name, default_value = "sentences")]
    input: String,
    /// The topic of counts; created if it is missing
    #[arg(long, value_name = "TOPIC", value_parser = topic_name, default_value = "word-count")]
    output: String,
    /// Names the counts, their consumer group and their internal topics; instances with one id share the work
    #[arg(long, value_name = "ID", global = true, default_value = "word-count-app")]
    application_id: Application,
    /// What a word is [default: words; with --take-over, space]
    #[arg(help_heading = "Counting", long, value_enum, ignore_case = true)]
    split: Option<SplitArg>,
    /// Which counts to write
    #[arg(help_heading = "Counting", long, value_enum, ignore_case = true, default_value = "every")]
    emit: EmitArg,
    /// End once the sentences that there are now have been counted
    #[arg(help_heading = "Counting", long, value_enum, ignore_case = true, value_name = "POSITION")]
    until: Option<Until>,
    /// Continue from the counts of a stopped Kafka Streams word count with the same id
    #[arg(help_heading = "Counting", long)]
    take_over: bool,
}

#[derive(clap::Subcommand)]
enum Action {
    Top(top::Args),
    Reset(reset::Args),
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum SplitArg {
    /// Unicode words in lower case: "Hello, world!" gives hello and world
    Words,
    /// Whatever lies between spaces, in lower case, as in the Kafka Streams program
    Space,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum EmitArg {
    /// One for each occurrence of a word
    Every,
    /// One for each changed word at each commit
    Latest,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Until {
    #[value(aliases = ["end", "latest"])]
    Now,
}

impl From<SplitArg> for Split {
    fn from(arg: SplitArg) -> Self {
        match arg {
            SplitArg::Words => Self::Words,
            SplitArg::Space => Self::Space,
        }
    }
}

pub async fn run(args: Args, context: &Context) -> Result<Status> {
    match args.action {
        Some(Action::Top(top)) => top::run(top, args.split, &args.application_id, context).await,
        Some(Action::Reset(reset)) => reset::run(reset, &args.application_id, context).await,
        None => count(args, context).await,
    }
}

async fn count(args: Args, context: &Context) -> Result<Status> {
    let options = CountOptions {
        application: args.application_id,
        input: args.input,
        output: args.output,
        split: args.split.map_or(if args.take_over { Split::Space } else { Split::Words }, Split::from),
        emit: match args.emit {
            EmitArg::Every => Emit::Every,
            EmitArg::Latest => Emit::Latest,
        },
        until_now: args.until.is_some(),
        take_over: args.take_over,
    };
    let cluster = context.cluster(Role::Both).await?;
    let count = context.job.unless_stopped(Count::prepare(&cluster, &options)).await?;
    let CountOptions { application, input, output, .. } = &options;
    report::say(format_args!("counting the words of {input} into {output}, as {application}"));
    let Counted { outcome, words, null_values, skipped } =
        context.with_progress("counting", count.run(&context.job)).await?;

    let done = format!("counted {} from", show::counted(words, "word"));
    let fields = json!({"words": words, "null_values": null_values, "passed_over": skipped});
    let status = report::summary(context, &done, &outcome, fields)?;
    if null_values > 0 {
        report::say(format_args!("skipped {}", show::counted(null_values, "null value")));
    }
    Ok(status)
}
