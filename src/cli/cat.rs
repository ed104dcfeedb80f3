//! `ktape cat`.

use std::io::{self, BufWriter, IsTerminal, Stdout, Write};
use std::time::{Duration, Instant};

use ktape::batch::{Record, TopicPartition};
use ktape::formats::jsonl;
use ktape::jobs::cat::{CatOptions, Viewer, cat};
use ktape::kafka::Cluster;
use ktape::pipeline::{Location, parse_duration};
use ktape::{At, Error, Result};

use super::args::{CassetteArgs, WindowArgs, topic_name};
use super::connection::Role;
use super::separator::Separator;
use super::{Context, Status, report, show};

const TOPIC_TIMEOUT: Duration = Duration::from_secs(30);
const EXAMPLES: &str = "\
Examples:
  ktape cat --topic orders --from -10m --grep 'user-42'
  ktape cat --topic word-count --follow --print-key --key-separator ' : ' --value-format long
  ktape cat cassettes/orders-20260301-090000 --format json > orders.jsonl";

/// Print the records of a topic or a cassette
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The topic to print
    #[arg(short, long, value_parser = topic_name, conflicts_with = "CassetteArgs", required_unless_present = "CassetteArgs")]
    topic: Option<String>,
    #[command(flatten)]
    cassette: CassetteArgs,
    /// Wait for more records at the end, until Ctrl-C
    #[arg(short, long)]
    follow: bool,
    /// Stop once nothing has come for this long
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    timeout: Option<Duration>,
    /// Only records with a match in their key or value
    #[arg(long, value_name = "REGEX")]
    grep: Option<regex::bytes::Regex>,
    #[command(flatten)]
    style: PrintArgs,
    #[command(flatten)]
    window: WindowArgs,
}

#[derive(clap::Args)]
struct PrintArgs {
    /// How to print a record
    #[arg(help_heading = "Printing", long, value_enum, ignore_case = true, default_value = "text")]
    format: PrintFormat,
    /// In text, print the key before the value
    #[arg(help_heading = "Printing", long)]
    print_key: bool,
    /// In text, what goes between key and value; \t, \n and \xNN are understood [default: a tab]
    #[arg(help_heading = "Printing", long, value_name = "TEXT", allow_hyphen_values = true)]
    key_separator: Option<Separator>,
    /// In text, how to print the value
    #[arg(help_heading = "Printing", long, value_enum, ignore_case = true, default_value = "string")]
    value_format: ValueFormat,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum PrintFormat {
    /// A value a line
    Text,
    /// JSON Lines, with nothing lost
    Json,
    /// The values' bytes, with nothing between them
    Raw,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum ValueFormat {
    /// As it is
    String,
    /// An 8-byte big-endian number
    Long,
    /// Two digits a byte
    Hex,
}

struct Printer {
    style: PrintArgs,
    out: BufWriter<Stdout>,
    on_terminal: bool,
}

pub async fn run(args: Args, context: &Context) -> Result<Status> {
    let location = match args.topic {
        Some(topic) => {
            let cluster = context.cluster(Role::Consumer).await?;
            if args.follow {
                context.job.unless_stopped(wait_for_topic(&cluster, &topic)).await?;
            }
            Location::Topic(cluster, topic)
        }
        None => Location::Cassette(args.cassette.selection(context)?),
    };
    let options =
        CatOptions { window: args.window.window(), follow: args.follow, timeout: args.timeout, grep: args.grep };
    let style = PrintArgs { format: if context.json { PrintFormat::Json } else { args.style.format }, ..args.style };
    let out = BufWriter::with_capacity(256 << 10, io::stdout());
    let mut printer = Printer { style, out, on_terminal: io::stdout().is_terminal() };
    Ok(report::status(context, &cat(&location, &options, &mut printer, &context.job).await?))
}

/// The program that creates the topic may have been started only a moment before.
async fn wait_for_topic(cluster: &Cluster, name: &str) -> Result<()> {
    let deadline = Instant::now() + TOPIC_TIMEOUT;
    while cluster.find_topics(&[name.into()]).await?.is_empty() && Instant::now() < deadline {
        tracing::warn!("there is no topic {name} yet; waiting up to {TOPIC_TIMEOUT:?} for it");
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    Ok(())
}

impl Viewer for Printer {
    fn record(&mut self, partition: &TopicPartition, record: &Record<'_>) -> Result<()> {
        match self.style.format {
            PrintFormat::Raw => return self.bytes(record.value.unwrap_or_default()),
            PrintFormat::Json if self.on_terminal => self.json_for_terminal(partition, record)?,
            PrintFormat::Json => jsonl::write(&mut self.out, partition, record)?,
            PrintFormat::Text => self.text(record).at(format_args!("{partition}: offset {}", record.offset))?,
        }
        Ok(self.out.write_all(b"\n")?)
    }

    fn pause(&mut self) -> Result<()> {
        self.out.flush().at("standard output")
    }
}

impl Printer {
    fn text(&mut self, record: &Record<'_>) -> Result<()> {
        if self.style.print_key || self.style.key_separator.is_some() {
            self.bytes(record.key.unwrap_or(b"null"))?;
            self.out.write_all(self.style.key_separator.as_ref().map_or(b"\t", |separator| &separator.0))?;
        }
        let Some(value) = record.value else { return self.bytes(b"null") };
        match self.style.value_format {
            ValueFormat::String => self.bytes(value),
            ValueFormat::Hex => self.bytes(hex::encode(value).as_bytes()),
            ValueFormat::Long => match value.try_into() {
                Ok(number) => Ok(write!(self.out, "{}", i64::from_be_bytes(number))?),
                Err(_) => Err(Error::failed(format_args!("the value has {} bytes, and a long has 8", value.len()))
                    .hint("try --value-format hex")),
            },
        }
    }

    /// JSON may hold DEL and the C1 controls bare, and some terminals obey those.
    fn json_for_terminal(&mut self, partition: &TopicPartition, record: &Record<'_>) -> io::Result<()> {
        let mut line = Vec::new();
        jsonl::write(&mut line, partition, record)?;
        String::from_utf8_lossy(&line).chars().try_for_each(|character| match character.is_control() {
            true => write!(self.out, "\\u{:04x}", u32::from(character)),
            false => write!(self.out, "{character}"),
        })
    }

    fn bytes(&mut self, bytes: &[u8]) -> Result<()> {
        Ok(if self.on_terminal {
            self.out.write_all(show::printable(bytes).as_bytes())
        } else {
            self.out.write_all(bytes)
        }?)
    }
}
