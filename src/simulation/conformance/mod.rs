//! Checks the models against real Kafka and real S3: the same seeded scripts must get the same answers from both.
//!
//! The real cluster has one broker, so elections and stale brokers are modelled on Kafka's source code alone.

mod kafka;
mod s3;

use super::process::Process;
use super::world::World;

const SEEDS: u64 = 3;

/// A variable that `scripts/test` sets.
fn variable(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set: run the tests with scripts/test"))
}

/// A world with one broker and no faults, and a process in it.
fn quiet_world() -> (World, Process) {
    let world = World::enter(0, jiff::Timestamp::now().as_millisecond(), 1, false);
    let process = Process::new(&world, "script", 0);
    (world, process)
}

/// A name that no other test has on the shared servers.
fn unique(label: &str) -> String {
    format!("model-{label}-{:016x}", fastrand::u64(..))
}

#[track_caller]
fn assert_same(seed: u64, real: &[String], model: &[String]) {
    for (step, (real_answer, model_answer)) in real.iter().zip(model).enumerate() {
        assert_eq!(real_answer, model_answer, "seed {seed}, real and model, after:\n{}", real[..step].join("\n"));
    }
    assert_eq!(real.len(), model.len());
}
