//! What all parts of one simulated run share: the clock, the dice, the clusters, the processes and the trace.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::ops::{Range, RangeInclusive};
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures::FutureExt;
use tokio::time::Instant;

use super::fault::Fault;
use super::kafka::ModelCluster;
use super::process::Process;

/// Code that spins without waiting never lets the paused clock move, so no timeout would end it.
const MAX_REQUESTS: u32 = 200_000;

thread_local! {
    static CURRENT: RefCell<Option<World>> = const { RefCell::new(None) };
}

/// A handle to one run. Clones share it.
#[derive(Clone)]
pub struct World(Arc<Shared>);

struct Shared {
    started: Instant,
    start_ms: i64,
    source: ModelCluster,
    target: ModelCluster,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    dice: fastrand::Rng,
    enabled: BTreeSet<Fault>,
    processes: Vec<Process>,
    requests: u32,
    is_traced: bool,
    report: Report,
}

/// What a run leaves behind.
#[derive(Default)]
pub struct Report {
    /// Every promise that was broken.
    pub violations: Vec<String>,
    /// How often each fault took effect.
    pub fired: BTreeMap<Fault, u64>,
    /// Every event, if the run was traced.
    pub trace: Vec<String>,
}

impl World {
    /// Begins a run on this thread, with no fault enabled.
    pub fn enter(seed: u64, start_ms: i64, brokers: i32, is_traced: bool) -> Self {
        let state = State { dice: fastrand::Rng::with_seed(seed), is_traced, ..State::default() };
        let (source, target) = (ModelCluster::new("source", brokers), ModelCluster::new("target", brokers));
        let world =
            Self(Arc::new(Shared { started: Instant::now(), start_ms, source, target, state: Mutex::new(state) }));
        CURRENT.set(Some(world.clone()));
        world
    }

    /// Ends this thread's run.
    pub fn leave() -> Report {
        CURRENT.take().map(|world| std::mem::take(&mut *world.state()).report).unwrap_or_default()
    }

    pub fn current() -> Option<Self> {
        CURRENT.with_borrow(Clone::clone)
    }

    /// The cluster that is recorded.
    pub fn source(&self) -> &ModelCluster {
        &self.0.source
    }

    /// The cluster that is restored to.
    pub fn target(&self) -> &ModelCluster {
        &self.0.target
    }

    /// The true time, which the brokers and the store keep.
    pub fn now_ms(&self) -> i64 {
        self.0.start_ms + self.0.started.elapsed().as_millis() as i64
    }

    pub fn number(&self, range: RangeInclusive<i64>) -> i64 {
        self.state().dice.i64(range)
    }

    pub fn index(&self, range: Range<usize>) -> usize {
        self.state().dice.usize(range)
    }

    pub fn one_in(&self, odds: i64) -> bool {
        self.number(1..=odds) == 1
    }

    pub fn pick<T>(&self, items: impl IntoIterator<Item = T>) -> Option<T> {
        let items: Vec<_> = items.into_iter().collect();
        self.state().dice.choice(items)
    }

    pub fn one_of<T, const N: usize>(&self, items: [T; N]) -> T {
        self.pick(items).unwrap()
    }

    pub async fn sleep(&self, range_ms: RangeInclusive<i64>) {
        let wait_ms = self.number(range_ms);
        if wait_ms > 0 {
            tokio::time::sleep(Duration::from_millis(wait_ms.unsigned_abs())).await;
        }
    }

    pub fn enable(&self, faults: BTreeSet<Fault>) {
        self.state().enabled = faults;
    }

    /// Whether to try a fault now. Count it with [`Self::fired`] once it has had an effect.
    pub fn tries(&self, fault: Fault, odds: i64) -> bool {
        let is_enabled = self.state().enabled.contains(&fault);
        is_enabled && self.one_in(odds)
    }

    /// The same for a fault that always has an effect, so it is counted at once.
    pub fn injects(&self, fault: Fault, odds: i64) -> bool {
        let is_injected = self.tries(fault, odds);
        if is_injected {
            self.fired(fault);
        }
        is_injected
    }

    pub fn fired(&self, fault: Fault) {
        *self.state().report.fired.entry(fault).or_default() += 1;
        self.trace(format_args!("* {fault:?}"));
    }

    pub fn trace(&self, event: impl Display) {
        if self.state().is_traced {
            let line = format!("{:>12.3} {event}", (self.now_ms() - self.0.start_ms) as f64 / 1000.0);
            self.state().report.trace.push(line);
        }
    }

    /// Fails the run, which still goes on to its end.
    pub fn violation(&self, what: impl Display) {
        self.trace(format_args!("VIOLATION: {what}"));
        self.state().report.violations.push(what.to_string());
    }

    pub fn count_request(&self) {
        self.state().requests += 1;
        assert!(self.state().requests < MAX_REQUESTS, "{MAX_REQUESTS} requests in one run: something spins");
    }

    /// Runs a part of a model in a task of its own, whose panic must not pass for a network fault.
    pub fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        let world = self.clone();
        tokio::spawn(async move {
            if AssertUnwindSafe(work).catch_unwind().await.is_err() {
                world.violation("a model panicked");
            }
        });
    }

    pub fn add_process(&self, process: Process) {
        self.state().processes.push(process);
    }

    pub fn processes(&self) -> Vec<Process> {
        self.state().processes.clone()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.0.state)
    }
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
