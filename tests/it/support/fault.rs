//! What the proxies can do to a request, and when.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::{lock, wait_until};

/// What happens to one request.
#[derive(Clone, Debug)]
pub enum Fault {
    /// The connection is cut, and the server never sees the request.
    Cut,
    /// The connection stays open, and nothing more passes on it.
    Stall,
    /// The request arrives late.
    Delay(Duration),
    /// The request arrives when the gate opens, even if its sender has gone by then.
    Hold(Gate),
    /// The connection is cut at once, and the request still arrives when the gate opens: a stray.
    CutAndHold(Gate),
    /// The server acts on the request, and the connection is cut in place of its answer.
    DropAnswer,
    /// The connection is cut half way through the answer.
    HalfAnswer,
    /// The server acts on the request, and its answer waits for the gate.
    HoldAnswer(Gate),
    /// For HTTP only: the proxy answers with this status, and the server never sees the request.
    Status(u16),
    /// The same, with the status 400 and this S3 error code.
    BadRequest(&'static str),
}

/// Where held requests or answers wait. Once open, it stays open.
#[derive(Clone, Debug, Default)]
pub struct Gate(Arc<GateState>);

#[derive(Debug, Default)]
struct GateState {
    open: AtomicBool,
    arrived: AtomicUsize,
    answered: AtomicUsize,
}

impl Gate {
    /// How many have come to the gate.
    pub fn arrived(&self) -> usize {
        self.0.arrived.load(Ordering::SeqCst)
    }

    pub fn open(&self) {
        self.0.open.store(true, Ordering::SeqCst);
    }

    /// Opens the gate, and waits until the server has dealt with all that it held.
    #[track_caller]
    pub fn release(&self) {
        self.open();
        wait_until("answers to the held requests", || self.0.answered.load(Ordering::SeqCst) >= self.arrived());
    }

    pub(super) fn pass(&self) {
        self.0.arrived.fetch_add(1, Ordering::SeqCst);
        while !self.0.open.load(Ordering::SeqCst) {
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}

impl Fault {
    /// Waits for as long as the request must. `cut` cuts the sender off.
    pub(super) fn before_request(&self, cut: impl FnOnce()) {
        match self {
            Self::Delay(delay) => std::thread::sleep(*delay),
            Self::Hold(gate) => gate.pass(),
            Self::CutAndHold(gate) => {
                cut();
                gate.pass();
            }
            _ => {}
        }
    }

    /// Called once the server has answered or hung up. Gives how much of the answer the sender gets.
    pub(super) fn before_answer(&self, answer_bytes: usize) -> usize {
        if let Self::HoldAnswer(gate) = self {
            gate.pass();
        }
        if let Self::Hold(gate) | Self::CutAndHold(gate) | Self::HoldAnswer(gate) = self {
            gate.0.answered.fetch_add(1, Ordering::SeqCst);
        }
        match self {
            Self::DropAnswer => 0,
            Self::HalfAnswer => answer_bytes / 2,
            _ => answer_bytes,
        }
    }
}

type Rule<R> = Box<dyn FnMut(&R) -> Option<Fault> + Send>;

/// A proxy's rules. They are asked in the order of their making, and the first fault wins.
pub struct Rules<R> {
    rules: Mutex<Vec<Rule<R>>>,
    faults: AtomicUsize,
}

impl<R> Default for Rules<R> {
    fn default() -> Self {
        Self { rules: Mutex::default(), faults: AtomicUsize::new(0) }
    }
}

impl<R> Rules<R> {
    pub fn rule(&self, rule: impl FnMut(&R) -> Option<Fault> + Send + 'static) {
        lock(&self.rules).push(Box::new(rule));
    }

    /// About one request in `one_in` meets one of the faults.
    pub fn at_random(&self, seed: u64, one_in: u32, faults: &[Fault]) {
        eprintln!("faults from seed {seed}");
        let (mut random, faults) = (fastrand::Rng::with_seed(seed), faults.to_vec());
        self.rule(move |_| random.choice(&faults).filter(|_| random.u32(..one_in) == 0).cloned());
    }

    /// Forgets every rule.
    pub fn heal(&self) {
        lock(&self.rules).clear();
    }

    /// How many faults there have been. A test that counts on faults asserts this.
    pub fn faults(&self) -> usize {
        self.faults.load(Ordering::SeqCst)
    }

    pub(super) fn decide(&self, request: &R) -> Option<Fault> {
        let fault = lock(&self.rules).iter_mut().find_map(|rule| rule(request))?;
        self.faults.fetch_add(1, Ordering::SeqCst);
        Some(fault)
    }
}
