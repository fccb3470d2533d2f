//! Runs processes side by side, switching between them at file calls in a seeded order.

use std::sync::{Arc, Condvar, Mutex};

use fastrand::Rng;

use super::call::{Call, Fault};
use super::process::SimProcess;
use crate::sys::sync::lock;

struct Turns {
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    running: usize,
    unfinished: Vec<usize>,
    rng: Rng,
    /// A turn passes at about one call in this many.
    stride: u32,
}

impl Turns {
    fn wait(&self, me: usize) {
        drop(
            self.changed
                .wait_while(lock(&self.state), |state| state.running != me),
        );
    }

    fn pass(&self, finished: Option<usize>) {
        let state = &mut *lock(&self.state);
        state
            .unfinished
            .retain(|process| Some(*process) != finished);
        if finished.is_some() || state.rng.u32(..state.stride) == 0 {
            state.running = state.rng.choice(&state.unfinished).copied().unwrap_or(0);
            self.changed.notify_all();
        }
    }
}

/// Passes the turn on for good, also if the work panics.
struct Finish<'a>(&'a Turns, usize);

impl Drop for Finish<'_> {
    fn drop(&mut self) {
        self.0.pass(Some(self.1));
    }
}

/// Runs `work` for each process, one at a time. `fault` decides each call once its turn comes.
pub(crate) fn interleave<T: Send>(
    (seed, stride): (u64, u32),
    processes: &[SimProcess],
    fault: impl Fn(&Call) -> Fault + Clone + Send + 'static,
    work: impl Fn(&SimProcess) -> T + Sync,
) -> Vec<T> {
    let unfinished = (0..processes.len()).collect();
    let state = State {
        running: 0,
        unfinished,
        rng: Rng::with_seed(seed),
        stride,
    };
    let turns = Arc::new(Turns {
        state: Mutex::new(state),
        changed: Condvar::new(),
    });
    std::thread::scope(|scope| {
        let start = |(me, process): (usize, _)| {
            let (turns, hooked, work) = (&turns, turns.clone(), &work);
            let fault = fault.clone();
            SimProcess::on_call(process, move |call| {
                hooked.pass(None);
                hooked.wait(me);
                fault(call)
            });
            scope.spawn(move || {
                turns.wait(me);
                let _finish = Finish(turns, me);
                let result = work(process);
                process.heal();
                result
            })
        };
        let threads: Vec<_> = processes.iter().enumerate().map(start).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .collect()
    })
}
