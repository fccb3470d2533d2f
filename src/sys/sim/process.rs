//! A simulated process, which a test can watch, pause and kill.

use std::cell::Cell;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::call::{Call, Fault};
use super::machine::{Locks, Machine, State};
use super::scheduler::in_turn;
use crate::sys::disk::{Guard, Lock};
use crate::sys::env::Env;
use crate::sys::host::{Host, Liveness, OsHost, Process, Task};
use crate::sys::sync::lock;

type Hook = Arc<dyn Fn(&Call) -> Fault + Send + Sync>;

thread_local! {
    /// Set while a sleeping process runs another's timer, whose calls no hook sees.
    static TICKING: Cell<bool> = const { Cell::new(false) };
}

#[derive(Clone)]
pub(crate) struct SimProcess {
    machine: Machine,
    pub(crate) pid: u32,
    pub(super) host: &'static str,
    threads: bool,
    hook: Arc<Mutex<Option<Hook>>>,
    /// The folders that it created.
    pub(super) made: Arc<Mutex<Vec<PathBuf>>>,
    at_exit: Arc<Mutex<Vec<PathBuf>>>,
}

impl Machine {
    /// A new process on this host.
    pub(crate) fn process(&self) -> SimProcess {
        self.process_on("here")
    }

    /// A new process on the named host, which shares only the disk with the others.
    pub(crate) fn process_on(&self, host: &'static str) -> SimProcess {
        let mut state = self.state();
        state.pids += 1;
        SimProcess {
            machine: self.clone(),
            pid: state.pids,
            host,
            threads: false,
            hook: Arc::default(),
            made: Arc::default(),
            at_exit: Arc::default(),
        }
    }
}

impl SimProcess {
    pub(crate) fn env(&self) -> Env {
        Env {
            disk: Arc::new(self.clone()),
            host: Arc::new(self.clone()),
        }
    }

    /// Runs background work on real threads. Only a schedule then fixes the order of the calls.
    /// Without threads, such work runs at once.
    pub(crate) fn with_threads(self) -> Self {
        Self {
            threads: true,
            ..self
        }
    }

    /// Lets `hook` see each call before it is made, and decide what becomes of it.
    pub(crate) fn on_call(&self, hook: impl FnMut(&Call) -> Fault + Send + 'static) {
        let hook = Mutex::new(hook);
        self.on_any_thread(move |call| lock(&hook)(call));
    }

    /// Like [`Self::on_call`], but the hook may block one thread while another makes calls.
    pub(crate) fn on_any_thread(&self, hook: impl Fn(&Call) -> Fault + Send + Sync + 'static) {
        *lock(&self.hook) = Some(Arc::new(hook));
    }

    /// Lets all calls through, and records them.
    pub(crate) fn record(&self) -> Arc<Mutex<Vec<Call>>> {
        let calls = Arc::<Mutex<Vec<Call>>>::default();
        let log = calls.clone();
        self.on_call(move |call| {
            lock(&log).push(call.clone());
            Fault::None
        });
        calls
    }

    /// Gives `fault` to the first call that `picks` is true of, and to no other.
    pub(crate) fn fail_once(
        &self,
        fault: Fault,
        mut picks: impl FnMut(&Call) -> bool + Send + 'static,
    ) {
        let mut fault = Some(fault);
        self.on_call(move |call| fault.take_if(|_| picks(call)).unwrap_or(Fault::None));
    }

    pub(crate) fn heal(&self) {
        *lock(&self.hook) = None;
    }

    /// No later call of this process has any effect. Its locks are free, unless they outlive it.
    pub(crate) fn kill(&self) {
        let mut state = self.machine.state();
        state.dead.insert(self.pid);
        if state.locks != Locks::OutliveHost {
            state.held.retain(|_, holder| *holder != self.pid);
        }
    }

    /// Ends the process in good order.
    pub(crate) fn exit(&self) {
        (lock(&self.at_exit).iter()).for_each(|path| self.machine.remove_file(path));
        self.kill();
    }

    pub(crate) fn is_dead(&self) -> bool {
        self.machine.state().dead.contains(&self.pid)
    }

    /// Stops the process's timers, as `SIGSTOP` would.
    pub(crate) fn pause(&self) {
        self.machine.state().paused.insert(self.pid);
    }

    pub(super) fn machine(&self) -> &Machine {
        &self.machine
    }

    pub(super) fn decide(&self, call: &Call) -> Fault {
        in_turn(call, || self.ask_hook(call))
    }

    fn ask_hook(&self, call: &Call) -> Fault {
        if self.is_dead() {
            return Fault::Kill;
        }
        let hook = lock(&self.hook).clone().filter(|_| !TICKING.get());
        let fault = hook.map_or(Fault::None, |hook| hook(call));
        if fault == Fault::Kill {
            self.kill();
        }
        fault
    }

    pub(super) fn try_lock(&self, path: &Path) -> Lock {
        let mut state = self.machine.state();
        let local = state.locks == Locks::Local;
        match state.locks {
            Locks::Unsupported => Lock::Unsupported,
            Locks::ExcludeNobody => Lock::Won {
                _guard: Box::new(()),
                local: false,
            },
            _ if state.held.contains_key(path) => Lock::Taken { local },
            _ => {
                state.held.insert(path.into(), self.pid);
                let (pid, path) = (self.pid, path.to_owned());
                let _guard = self.on_drop(move |state| {
                    if !state.dead.contains(&pid) {
                        state.held.retain(|p, h| (p, *h) != (&path, pid));
                    }
                });
                Lock::Won { _guard, local }
            }
        }
    }

    fn on_drop(&self, undo: impl Fn(&mut State) + Send + Sync + 'static) -> Guard {
        struct Undo<F: Fn(&mut State)>(Machine, F);
        impl<F: Fn(&mut State)> Drop for Undo<F> {
            fn drop(&mut self) {
                self.1(&mut self.0.state());
            }
        }
        Box::new(Undo(self.machine.clone(), undo))
    }
}

impl Host for SimProcess {
    fn now(&self) -> Duration {
        self.machine.now()
    }

    fn wall_ms(&self) -> u64 {
        self.machine.state().wall_ms
    }

    fn sleep(&self, time: Duration) {
        let mut due = Vec::new();
        let mut guard = self.machine.state();
        let state = &mut *guard;
        state.now += time.max(state.shortest_sleep);
        for (pid, period, next, tick) in state.timers.values_mut() {
            if *next <= state.now && !state.paused.contains(pid) {
                *next = state.now + *period;
                due.push(tick.clone());
            }
        }
        drop(guard);
        TICKING.set(true);
        due.iter().for_each(|tick| lock(tick)());
        TICKING.set(false);
    }

    fn random(&self) -> io::Result<u128> {
        Ok(self.machine.state().rng.u128(..))
    }

    fn cores(&self) -> usize {
        2 * usize::from(self.threads)
    }

    fn process(&self) -> Process {
        Process {
            host: self.host.into(),
            boot: Some(self.machine.state().boot.to_string()),
            pid: self.pid,
            ..Process::default()
        }
    }

    fn liveness(&self, other: &Process) -> Liveness {
        let me = Host::process(self);
        match (me.host, me.boot) == (other.host.clone(), other.boot.clone()) {
            true if self.machine.state().dead.contains(&other.pid) => Liveness::Gone,
            true => Liveness::Alive,
            false => Liveness::Unknown,
        }
    }

    fn remove_at_exit(&self, path: &Path) {
        lock(&self.at_exit).push(path.into());
    }

    fn every(&self, period: Duration, tick: Box<dyn FnMut() + Send>) -> io::Result<Guard> {
        let mut state = self.machine.state();
        let (number, next) = (state.rng.u64(..), state.now + period);
        state
            .timers
            .insert(number, (self.pid, period, next, Arc::new(Mutex::new(tick))));
        Ok(self.on_drop(move |state| drop(state.timers.remove(&number))))
    }

    fn spawn(&self, name: &str, work: Box<dyn FnOnce() + Send>) -> io::Result<Task> {
        if self.threads {
            return OsHost::new().spawn(name, work);
        }
        work();
        Ok(Task::default())
    }
}
