//! What every verb is given: the way to its cluster, its job, and the global flags.

use std::sync::Arc;
use std::time::Duration;

use ktape::Result;
use ktape::kafka::Cluster;
use ktape::pipeline::Job;
use tokio::signal::unix::{SignalKind, signal};

use super::connection::{ConnectionArgs, Role};
use super::play::terminal;
use super::progress::Progress;
use super::report::{self, Status};
use super::{metrics, notes};

/// How long a stop may take before the user is told how to force it.
const SLOW_STOP: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct OutputArgs {
    /// Print the result as one JSON object
    #[arg(long, global = true)]
    pub json: bool,
    /// Serve Prometheus metrics at this address
    #[arg(long, global = true, value_name = "HOST:PORT", value_parser = metrics::address)]
    metrics_address: Option<String>,
}

pub struct Context {
    pub connection: ConnectionArgs,
    pub json: bool,
    /// The first Ctrl-C or SIGTERM stops it.
    pub job: Job,
}

impl Context {
    pub async fn start(connection: ConnectionArgs, output: OutputArgs, job: &Job) -> Result<Self> {
        notes::start();
        report::watch(job.clone());
        stop_on_signals(job)?;
        if let Some(address) = &output.metrics_address {
            metrics::serve(address, Arc::clone(&job.counters)).await?;
        }
        Ok(Self { connection, json: output.json, job: job.clone() })
    }

    pub async fn cluster(&self, role: Role) -> Result<Cluster> {
        self.job.unless_stopped(Cluster::connect(self.connection.settings(role)?)).await
    }

    /// Runs the job's work under a progress bar.
    pub async fn with_progress<T>(&self, doing: &'static str, work: impl Future<Output = T>) -> T {
        let _progress = Progress::show(doing, Arc::clone(&self.job.counters));
        work.await
    }
}

fn stop_on_signals(job: &Job) -> Result<()> {
    let (mut interrupts, mut terminations) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let stop = job.stop.clone();
    tokio::spawn(async move {
        let mut next_signal = async || tokio::select! { _ = interrupts.recv() => {}, _ = terminations.recv() => {} };
        next_signal().await;
        stop.cancel();
        // `timeout` and terminals may deliver one signal twice, so only a later one is a wish to quit.
        let _ = tokio::time::timeout(SLOW_STOP, async {
            loop {
                next_signal().await
            }
        })
        .await;
        report::say("finishing what is under way; press Ctrl-C again to quit at once");
        next_signal().await;
        terminal::release();
        std::process::exit(Status::Interrupted as i32);
    });
    Ok(())
}
