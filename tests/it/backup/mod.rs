//! Backups: recording that goes on, object storage, `restore`, `verify` and `prune`.

mod continuing;
mod faults;
mod refusals;
mod restoring;
mod sharing;
mod targets;
mod upkeep;

use crate::support::*;

/// `ktape` with the shared broker and the shared S3 server.
fn run(line: impl AsRef<str>) -> Ktape {
    kafka().ktape(line).with_s3(&s3().endpoint)
}

/// One night's run.
fn back_up(topics: &str, cassette: &str) -> Ktape {
    run(format!("record --include {topics} --until now --cassette {cassette}"))
}

/// A recorder whose starts are durable.
fn listening(command: Ktape) -> Running {
    let mut recorder = command.spawn();
    recorder.wait_for_stderr("listening");
    recorder
}

/// What the judge reads of one topic after it has been restored.
#[track_caller]
fn restored(cassette: &str, topic: &str, status: i32) -> Vec<Record> {
    let copy = unique("copy");
    run(format!("restore {cassette} --include {topic} --topic-map {topic}={copy}")).run().exited(status);
    kafka().dump(&copy)
}

#[track_caller]
fn records_on(cassette: &str) -> usize {
    run(format!("info {cassette} --json")).succeeds().json()["records"].as_u64().unwrap() as usize
}

#[track_caller]
fn wait_for_cassette(cassette: &str, count: usize) {
    wait_until(&format!("{count} records on {cassette}"), || records_on(cassette) >= count);
}

/// Records that do not compress, of a kilobyte each.
fn bulky(count: usize, partitions: usize) -> Vec<Record> {
    let mut random = fastrand::Rng::with_seed(7);
    let mut noise = || Some(std::iter::repeat_with(|| random.u8(..)).take(1000).collect());
    numbered(count, partitions).into_iter().map(|record| Record { value: noise(), ..record }).collect()
}

/// Every file with its content.
fn snapshot(folder: &str) -> Vec<(std::path::PathBuf, Vec<u8>)> {
    files_under(folder, "").into_iter().map(|path| (path.clone(), std::fs::read(path).unwrap())).collect()
}
