//! Runs real threads one at a time, in an order that a seed decides.
//!
//! A thread keeps its turn until it makes a file call, waits for another thread, or ends. The
//! seed then picks one of those that can go on. `libc_calls` reports the waits and the new threads,
//! so the code under test is unchanged, rayon included. No clock is read, and a wait never times out.

use std::cell::Cell;
use std::sync::{Arc, Condvar, Mutex};
use std::thread::Builder;

use fastrand::Rng;

use super::call::Call;
use crate::sys::sync::lock;

thread_local! {
    /// Empty outside a schedule, and while the scheduler itself or a test's hook runs.
    static CURRENT: Cell<Option<Scheduled>> = const { Cell::new(None) };
}

/// A file call, at the moment that it was let through.
#[derive(Debug)]
pub(crate) struct Turn {
    /// The name of the thread that made it.
    pub(crate) thread: String,
    pub(crate) call: Call,
    /// The names of the other threads that stood before a file call of their own.
    pub(crate) overtaken: Vec<String>,
}

/// What a thread is waiting for.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Wait {
    /// A wake-up at this address. Locks, channels and rayon all wait so.
    Futex(usize),
    /// The end of the thread with this number.
    Join(usize),
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Status {
    Ready,
    BeforeCall,
    Waiting(Wait),
    Ended,
}

struct Thread {
    /// Known from its first file call on.
    name: String,
    /// Its `pthread_t`.
    handle: usize,
    status: Status,
    /// Its odds of being picked.
    weight: u32,
    resume: Arc<Condvar>,
}

struct Schedule {
    rng: Rng,
    threads: Vec<Thread>,
    running: usize,
    turns: Vec<Turn>,
}

impl Schedule {
    /// Weights lie far apart, so that a thread can stand still for hundreds of the others' calls.
    fn draw_weight(&mut self) -> u32 {
        1 << (3 * self.rng.u32(..4))
    }

    fn add_thread(&mut self) -> usize {
        let weight = self.draw_weight();
        self.threads.push(Thread {
            name: String::new(),
            handle: 0,
            status: Status::Ready,
            weight,
            resume: Arc::default(),
        });
        self.threads.len() - 1
    }

    fn wake(&mut self, wait: Wait, most: usize) -> usize {
        let waiting = (self.threads.iter_mut()).filter(|t| t.status == Status::Waiting(wait));
        let mut woken: Vec<_> = waiting.collect();
        self.rng.shuffle(&mut woken);
        woken.truncate(most);
        woken.iter_mut().for_each(|t| t.status = Status::Ready);
        woken.len()
    }

    /// Leaves the running thread in `status`, and picks the next one.
    fn pass_turn(&mut self, status: Status) {
        self.threads[self.running].status = status;
        if self.rng.u8(..16) == 0 {
            self.threads[self.running].weight = self.draw_weight();
        }
        let odds = self.threads.iter().scan(0, |sum, thread| {
            let can_run = matches!(thread.status, Status::Ready | Status::BeforeCall);
            *sum += u32::from(can_run) * thread.weight;
            Some(*sum)
        });
        let odds: Vec<_> = odds.collect();
        let total = odds[odds.len() - 1];
        if total == 0 {
            let threads = self.threads.iter().map(|t| (&t.name, t.status));
            eprintln!("deadlock: {:?}", Vec::from_iter(threads.enumerate()));
            // A panic would unwind through the C library, and then wait for these threads.
            std::process::exit(1);
        }
        let drawn = self.rng.u32(..total);
        self.running = odds.partition_point(|sum| *sum <= drawn);
        self.threads[self.running].resume.notify_one();
    }
}

/// One thread of a schedule.
#[derive(Clone, Copy)]
pub(super) struct Scheduled {
    schedule: &'static Mutex<Schedule>,
    number: usize,
}

impl Scheduled {
    /// Runs `act` if the calling thread is in a schedule. The waits of `act` itself are real ones.
    pub(super) fn with<T>(act: impl FnOnce(Self) -> T) -> Option<T> {
        let me = CURRENT.take()?;
        let result = act(me);
        CURRENT.set(Some(me));
        Some(result)
    }

    /// Makes room for a thread that is about to be created.
    pub(super) fn add_thread(self) -> Self {
        let number = lock(self.schedule).add_thread();
        Self { number, ..self }
    }

    pub(super) fn set_handle(self, handle: usize) {
        lock(self.schedule).threads[self.number].handle = handle;
    }

    /// The first call of a new thread.
    pub(super) fn begin(self) {
        self.await_turn();
        CURRENT.set(Some(self));
    }

    /// The last call of a thread.
    pub(super) fn end() {
        if let Some(me) = CURRENT.take() {
            let mut schedule = lock(me.schedule);
            schedule.wake(Wait::Join(me.number), usize::MAX);
            schedule.pass_turn(Status::Ended);
        }
    }

    pub(super) fn wait(self, wait: Wait) {
        self.pause(Status::Waiting(wait));
    }

    /// Lets up to `most` waiting threads go on later, and returns how many there were.
    pub(super) fn wake(self, wait: Wait, most: usize) -> usize {
        lock(self.schedule).wake(wait, most)
    }

    /// Waits for the end of the newest thread that has this handle.
    pub(super) fn join(self, handle: usize) {
        let threads =
            |schedule: &Schedule| schedule.threads.iter().rposition(|t| t.handle == handle);
        let number = threads(&lock(self.schedule));
        number.into_iter().for_each(|number| self.await_end(number));
    }

    /// An idle rayon thread yields dozens of times before it sleeps, so few yields pass the turn.
    /// Some must, or a thread that spins would never see another's progress.
    pub(super) fn yield_now(self) {
        if lock(self.schedule).rng.u8(..) == 0 {
            self.pause(Status::Ready);
        }
    }

    pub(super) fn random_byte(self) -> u8 {
        lock(self.schedule).rng.u8(..)
    }

    fn await_end(self, number: usize) {
        if lock(self.schedule).threads[number].status != Status::Ended {
            self.wait(Wait::Join(number));
        }
    }

    fn pause(self, status: Status) {
        lock(self.schedule).pass_turn(status);
        self.await_turn();
    }

    fn await_turn(self) {
        let schedule = lock(self.schedule);
        let resume = schedule.threads[self.number].resume.clone();
        drop(resume.wait_while(schedule, |schedule| schedule.running != self.number));
    }

    fn await_call(self, call: &Call) {
        let thread = std::thread::current().name().unwrap_or_default().to_owned();
        lock(self.schedule).threads[self.number].name = thread.clone();
        self.pause(Status::BeforeCall);
        let schedule = &mut *lock(self.schedule);
        schedule.threads[self.number].status = Status::Ready;
        let others = (schedule.threads.iter()).filter(|t| t.status == Status::BeforeCall);
        schedule.turns.push(Turn {
            thread,
            call: call.clone(),
            overtaken: others.map(|t| t.name.clone()).collect(),
        });
    }
}

/// Waits until it is this call's turn, and then runs `decide` while every other thread stands
/// still. Outside a schedule it only runs `decide`.
pub(super) fn in_turn<T>(call: &Call, decide: impl Fn() -> T) -> T {
    let scheduled = Scheduled::with(|me| {
        me.await_call(call);
        decide()
    });
    scheduled.unwrap_or_else(decide)
}

/// Runs `work` on a thread called `name`, under the schedule of `seed`, until it and all threads
/// that it starts have ended. Returns the file calls in their order. If all threads wait for each
/// other, the process exits.
///
/// Call it once, in a process that runs nothing else. Another test could hold one of the standard
/// library's locks, and rayon seeds its work stealing with a count of the process's threads.
pub(crate) fn run_scheduled<T: Send>(
    seed: u64,
    name: &str,
    work: impl FnOnce() -> T + Send,
) -> (T, Vec<Turn>) {
    let schedule = Box::leak(Box::new(Mutex::new(Schedule {
        rng: Rng::with_seed(seed),
        threads: Vec::new(),
        running: 0,
        turns: Vec::new(),
    })));
    let number = lock(schedule).add_thread();
    let me = Scheduled { schedule, number };
    me.begin();
    // A new thread, since this one's hash maps may be seeded already.
    let result = std::thread::scope(|scope| {
        let thread = Builder::new().name(name.into()).spawn_scoped(scope, work);
        thread.unwrap().join().unwrap()
    });
    CURRENT.set(None);
    let others = (1..).take_while(|other| *other < lock(me.schedule).threads.len());
    others.for_each(|other| me.await_end(other));
    (result, std::mem::take(&mut lock(me.schedule).turns))
}
