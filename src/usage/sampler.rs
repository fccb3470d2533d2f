//! Taking readings on a thread, at the rate that is called for.

use std::fmt;
use std::sync::{Arc, Condvar, Mutex, PoisonError, Weak};
use std::time::{Duration, Instant};

use super::gpus::GpuUse;
use super::history::History;
use super::pace::Pace;
use super::probe::Probe;
use super::reading::Reading;
use crate::sys::host::{Host, OsHost};
use crate::sys::process_local::ProcessLocal;
use crate::sys::sync::lock;
use crate::{Error, Result};

const SHORTEST_INTERVAL: Duration = Duration::from_millis(10);

/// Reads a process tree's usage: every 10 s, every 2 s while it is busy, and every 500 ms while
/// someone watches.
///
/// Clones are the same sampler. Its thread ends with the last one, and never keeps the program
/// from ending. In a forked child it has no readings.
#[derive(Clone)]
pub struct Sampler(Arc<ProcessLocal<Handle>>);

/// Those of one window.
pub(super) type Readings = Mutex<Vec<Reading>>;

/// Stops the thread when dropped.
struct Handle(Arc<Shared>);

struct Shared {
    began: Instant,
    began_ms: u64,
    /// Locked for a whole reading, which keeps them in order. It is taken before `state`.
    probe: Mutex<Probe>,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    pace: Pace,
    history: History,
    windows: Vec<Weak<Readings>>,
    held: Option<u64>,
    /// The number of the thread that should be running.
    thread: Option<u64>,
    threads: u64,
}

impl Sampler {
    /// A sampler for a process and all that it starts. It has not started yet.
    pub fn new(pid: u32) -> Self {
        Self::with_gpus(pid, GpuUse::Always)
    }

    pub(crate) fn with_gpus(pid: u32, gpus: GpuUse) -> Self {
        Self(Arc::new(ProcessLocal::new(Handle(Arc::new(Shared {
            began: Instant::now(),
            began_ms: OsHost::new().wall_ms(),
            probe: Mutex::new(Probe::new("/".into(), pid, gpus)),
            state: Mutex::default(),
            changed: Condvar::new(),
        })))))
    }

    /// Takes a reading, and goes on to take them on a thread. It does nothing if it has started.
    ///
    /// # Errors
    ///
    /// [`Error::Storage`] if the thread cannot be started, and [`Error::Invalid`] in a forked
    /// child.
    pub fn start(&self) -> Result<()> {
        let shared = self.0.get()?.0.clone();
        let number = self.change(|state, now| {
            state.thread.is_none().then(|| {
                state.pace.read_at(now);
                state.threads += 1;
                *state.thread.insert(state.threads)
            })
        });
        let Some(number) = number else { return Ok(()) };
        shared.read(Some(number));
        // Never joined: a driver that hangs must not hold up whoever stops the sampler.
        let thread = std::thread::Builder::new().name("stepkeep-usage".into());
        thread
            .spawn(move || shared.sample(number))
            .map(drop)
            .map_err(|cause| {
                self.stop();
                Error::system("start the sampler", cause)
            })
    }

    /// Stops the thread, which adds no reading after this. The sampler can start again.
    pub fn stop(&self) {
        self.change(|state, _| state.thread = None);
    }

    /// Whether it has started, and not stopped since.
    pub fn is_running(&self) -> bool {
        self.look(|state, _| state.thread.is_some())
    }

    /// Sets a fixed interval of at least 10 ms, or with `None` goes back to the adaptive one.
    pub fn set_interval(&self, interval: Option<Duration>) {
        self.change(|state, _| state.pace.fixed = interval.map(|time| time.max(SHORTEST_INTERVAL)));
    }

    /// Says whether the job is at work.
    pub fn set_busy(&self, busy: bool) {
        self.change(|state, _| state.pace.busy = busy);
    }

    /// Says whether someone is watching.
    pub fn set_watched(&self, watched: bool) {
        self.change(|state, _| state.pace.watched = watched);
    }

    /// Says that someone is watching for the next 5 s. Like every change to a faster rate, it
    /// applies at once; no change puts off the reading that is due.
    pub fn kick(&self) {
        self.change(|state, now| state.pace.kick(now));
    }

    /// Says how many bytes the job holds by its own count, for the readings from now on.
    pub fn set_held(&self, bytes: Option<u64>) {
        self.look(|state, _| state.held = bytes);
    }

    /// The time between readings that is in force.
    pub fn interval(&self) -> Duration {
        self.look(|state, now| state.pace.interval(now))
    }

    /// The last reading that was taken.
    pub fn latest(&self) -> Option<Reading> {
        self.look(|state, _| state.history.latest().cloned())
    }

    /// Takes a reading on this thread, whether or not the sampler is running.
    pub fn now(&self) -> Reading {
        self.0
            .get()
            .map(|handle| handle.0.read(None))
            .unwrap_or_default()
    }

    /// The last five minutes, oldest first, and at most 600 readings. If those are more than
    /// `points`, it gives the last of each of that many buckets. The buckets are fixed on the
    /// clock, so old points stay put as new ones come.
    pub fn history(&self, points: usize) -> Vec<Reading> {
        self.look(|state, _| state.history.thinned(points))
    }

    pub(super) fn feed(&self, window: &Arc<Readings>) {
        self.look(|state, _| state.windows.push(Arc::downgrade(window)));
    }

    pub(super) fn is_ours(&self) -> bool {
        self.0.get().is_ok()
    }

    fn look<T: Default>(&self, work: impl FnOnce(&mut State, Duration) -> T) -> T {
        let work = |Handle(shared): &Handle| work(&mut lock(&shared.state), shared.began.elapsed());
        self.0.get().map(work).unwrap_or_default()
    }

    /// Changes the state, and wakes the thread.
    fn change<T: Default>(&self, work: impl FnOnce(&mut State, Duration) -> T) -> T {
        let result = self.look(work);
        self.0
            .get()
            .iter()
            .for_each(|handle| handle.0.changed.notify_all());
        result
    }
}

impl Shared {
    fn sample(&self, number: u64) {
        let mut state = lock(&self.state);
        while state.thread == Some(number) {
            let now = self.began.elapsed();
            let wait = state.pace.wait(now);
            if wait.is_zero() {
                state.pace.read_at(now);
                drop(state);
                self.read(Some(number));
                state = lock(&self.state);
            } else {
                let woken = self.changed.wait_timeout(state, wait);
                state = woken.unwrap_or_else(PoisonError::into_inner).0;
            }
        }
    }

    /// Takes a reading, and keeps it unless it was for a thread that has been stopped since.
    fn read(&self, thread: Option<u64>) -> Reading {
        let mut probe = lock(&self.probe);
        let mut reading = probe.read(self.began_ms + self.began.elapsed().as_millis() as u64);
        let mut state = lock(&self.state);
        reading.held = state.held;
        if thread.is_none() || thread == state.thread {
            let add = |window: Arc<Readings>| lock(&window).push(reading.clone());
            state
                .windows
                .retain(|window| window.upgrade().map(add).is_some());
            state.history.push(reading.clone());
        }
        reading
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        lock(&self.0.state).thread = None;
        self.0.changed.notify_all();
    }
}

impl fmt::Debug for Sampler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sampler")
            .field("interval", &self.interval())
            .finish_non_exhaustive()
    }
}
