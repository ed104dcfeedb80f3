//! `ktape connect`.

use std::path::PathBuf;

use futures::future::join_all;
use ktape::audio::{Connector, OpenConnector, SoundReport};
use ktape::kafka::settings::Layer;
use ktape::kafka::{Cluster, Settings};
use ktape::{At, Result};
use serde_json::json;

use super::audio::summary;
use super::connection::Role;
use super::{Context, Status, report};

const EXAMPLES: &str = "\
Example:
  ktape connect connect-standalone.properties kafka-connect-microphone.properties";

/// Run kafka-connect-sound's connectors from their own files, until Ctrl-C
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The worker's properties, as connect-standalone takes them
    worker: PathBuf,
    /// A MicrophoneSource or SpeakersSink, as properties or as Connect's JSON
    #[arg(required = true, value_name = "CONNECTOR")]
    connectors: Vec<PathBuf>,
}

pub async fn run(args: Args, context: &Context) -> Result<Status> {
    let mut tasks = Vec::new();
    for (connector, settings) in read(&args, context)? {
        let name = connector.name.clone();
        let opening = async { connector.open(&Cluster::connect(settings).await?, &context.job).await };
        let task = context.job.unless_stopped(opening).await.at(&name)?;
        tasks.push((name, task));
    }
    let reports = join_all(tasks.into_iter().map(|(name, task)| async move {
        let report = run_task(task).await.at(&name);
        // One that has failed must not leave the others running in silence.
        context.job.stop.cancel();
        report.map(|report| (name, report))
    }));
    print(&reports.await.into_iter().collect::<Result<Vec<_>>>()?, context)
}

/// Checks every file before anything starts. Sources come first, as they may create the topics of the sinks.
fn read(args: &Args, context: &Context) -> Result<Vec<(Connector, Settings)>> {
    let (worker, mut connectors) = (Layer::read_java(&args.worker)?, Vec::new());
    for path in &args.connectors {
        let connector = Connector::read(path, &worker)?;
        let role = if connector.is_source() { Role::Producer } else { Role::Consumer };
        let settings = context.connection.settings_with(role, connector.connection.clone())?;
        connectors.push((connector, settings));
    }
    connectors.sort_by_key(|(connector, _)| !connector.is_source());
    Ok(connectors)
}

async fn run_task(task: OpenConnector) -> Result<SoundReport> {
    match task {
        OpenConnector::Source(capture) => {
            let _meter = summary::announce("recording", "from", capture.device(), capture.meter());
            capture.run().await
        }
        OpenConnector::Sink(playback) => {
            let _meter = summary::announce("playing", "through", playback.device(), playback.meter());
            playback.run().await
        }
    }
}

fn print(reports: &[(String, SoundReport)], context: &Context) -> Result<Status> {
    let (mut status, mut each) = (Status::Done, Vec::new());
    for (name, report) in reports {
        report::say(format_args!("{name}: {}", summary::sound(report)));
        status = summary::with_remarks(status, report);
        let mut fields = summary::fields(report);
        fields["name"] = name.as_str().into();
        each.push(fields);
    }
    let overall = report::summary(context, "moved", &context.job.outcome(false), json!({"connectors": each}))?;
    Ok(if overall == Status::Done { status } else { overall })
}
