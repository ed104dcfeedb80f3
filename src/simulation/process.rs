//! One simulated ktape process: it has its own wall clock, and may be frozen or killed.

use std::cell::Cell;
use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};

use tokio::task::JoinHandle;

use super::fault::Fault;
use super::world::{World, lock};

thread_local! {
    /// That of the process whose root task is being polled.
    static SKEW_MS: Cell<i64> = const { Cell::new(0) };
}

/// How far the calling process's wall clock is ahead.
pub fn skew_ms() -> i64 {
    SKEW_MS.get()
}

/// A handle to a process. Clones share it.
#[derive(Clone, Debug)]
pub struct Process {
    /// Also its `client.id`, by which a broker knows whose connection it serves.
    pub name: Arc<str>,
    pub skew_ms: i64,
    state: Arc<Mutex<State>>,
}

#[derive(Debug, Default)]
struct State {
    life: Life,
    /// What becomes of it after so many more writes.
    planned: Option<(i64, Life)>,
    root: Option<Waker>,
    /// Requests and answers that are held up while it is frozen.
    waiting: Vec<Waker>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Life {
    #[default]
    Running,
    Frozen,
    Dead,
}

impl Process {
    pub fn new(world: &World, role: &str, skew_ms: i64) -> Self {
        let name = format!("{role}-{}", world.processes().len()).into();
        let process = Self { name, skew_ms, state: Arc::default() };
        world.add_process(process.clone());
        process
    }

    /// Runs its root task, which gives nothing if it is killed. The process is dead afterwards.
    pub fn start<T: 'static>(&self, work: impl Future<Output = T> + 'static) -> JoinHandle<Option<T>> {
        let (process, mut work) = (self.clone(), Box::pin(work));
        tokio::task::spawn_local(async move {
            let result = std::future::poll_fn(|context| {
                lock(&process.state).root = Some(context.waker().clone());
                match process.life() {
                    Life::Dead => Poll::Ready(None),
                    Life::Frozen => Poll::Pending,
                    Life::Running => {
                        SKEW_MS.set(process.skew_ms);
                        let poll = work.as_mut().poll(context);
                        SKEW_MS.set(0);
                        poll.map(Some)
                    }
                }
            });
            let result = result.await;
            process.set(Life::Dead);
            result
        })
    }

    pub fn life(&self) -> Life {
        lock(&self.state).life
    }

    /// Freezes, wakes or kills it. The dead stay dead.
    pub fn set(&self, life: Life) {
        let mut state = lock(&self.state);
        if state.life != Life::Dead {
            state.life = life;
            state.root.iter().for_each(Waker::wake_by_ref);
            state.waiting.drain(..).for_each(Waker::wake);
        }
    }

    /// Freezes or kills it as it sends the write with this number, counting from 0.
    pub fn plan(&self, write: i64, life: Life) {
        lock(&self.state).planned = Some((write, life));
    }

    /// Notes that a write to the store or to a broker is on its way.
    pub fn count_write(&self, world: &World) {
        let planned = lock(&self.state).planned.take();
        match planned {
            Some((0, life)) if self.life() == Life::Running => {
                world.trace(format_args!("{} is {life:?}", self.name));
                world.fired(if life == Life::Dead { Fault::KillAtWrite } else { Fault::Freeze });
                self.set(life);
            }
            Some((left @ 1.., life)) => self.plan(left - 1, life),
            _ => {}
        }
    }

    /// Waits while it is frozen, and says whether it is alive.
    pub async fn is_awake(&self) -> bool {
        std::future::poll_fn(|context| {
            let mut state = lock(&self.state);
            if state.life == Life::Frozen {
                state.waiting.push(context.waker().clone());
                return Poll::Pending;
            }
            Poll::Ready(state.life == Life::Running)
        })
        .await
    }
}
