//! Stopping on signals.

#![allow(unsafe_code, clippy::unwrap_used)]

mod common;

use std::os::unix::process::ExitStatusExt;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use common::{Chain, Worker, looper, say, verified_cursor, wait_for_test, worker_root};
use rustix::process::Signal as Raw;
use stepkeep::{Config, Interval, Signal};

fn raise(number: i32) {
    // SAFETY: it only sends a signal to this thread.
    unsafe { libc::raise(number) };
}

fn set_handler(number: i32, handler: usize) -> usize {
    // SAFETY: every handler that these tests set is async-signal-safe.
    unsafe { libc::signal(number, handler) }
}

#[test]
fn signals_at_random_instants_stop_at_a_durable_cursor() {
    if let Some(root) = worker_root() {
        let config = Config::new(root).interval(Interval::steps(3).unwrap());
        let looper = looper(config, 50_000)
            .unwrap()
            .stop_on_signals([Signal::Term, Signal::Usr1])
            .unwrap();
        // Outlasts the run, so that the last of the signals cannot end the process.
        let _late = stepkeep::Looper::<()>::new(stepkeep::Plan::new([]).unwrap())
            .stop_on_signals([Signal::Term, Signal::Usr1]);
        let mut first = Some("running");
        let outcome = looper.run(&mut Chain::new(), |job, step| {
            first.take().into_iter().for_each(say);
            job.step(step)
        });
        say(outcome.unwrap());
        return wait_for_test();
    }
    let (root, mut rng) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(2));
    for _ in 0..15 {
        let mut worker = Worker::start(root.path());
        worker.hear().unwrap();
        for _ in 0..10 {
            std::thread::sleep(Duration::from_micros(rng.u64(..4000)));
            worker.signal(if rng.bool() { Raw::TERM } else { Raw::USR1 });
        }
        let outcome = worker.hear().unwrap();
        assert_eq!(
            outcome,
            format!("stopped at {} (signal)", verified_cursor(root.path()))
        );
    }
}

#[test]
fn handler_is_installed_only_when_asked_and_the_old_one_is_called_and_put_back() {
    static CALLS: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn own(_: i32) {
        CALLS.fetch_add(1, Ordering::SeqCst);
    }
    let own = own as extern "C" fn(i32) as usize;
    let root = tempfile::tempdir().unwrap();
    let run = |signals: &[Signal]| {
        let looper = looper(Config::new(root.path().join(signals.len().to_string())), 3).unwrap();
        let outcome = looper
            .stop_on_signals(signals.iter().copied())
            .unwrap()
            .run(&mut Chain::new(), |_, _| {
                raise(libc::SIGUSR2);
                Ok(())
            });
        (
            outcome.unwrap().to_string(),
            CALLS.swap(0, Ordering::SeqCst),
        )
    };
    set_handler(libc::SIGUSR2, own);
    assert_eq!(run(&[]), ("finished".into(), 3));
    assert_eq!(run(&[Signal::Usr2]), ("stopped at 1 (signal)".into(), 1));
    assert_eq!(set_handler(libc::SIGUSR2, libc::SIG_DFL), own);
}

#[test]
fn second_ctrl_c_ends_the_program_at_once() {
    if let Some(root) = worker_root() {
        set_handler(libc::SIGINT, libc::SIG_DFL);
        let looper = looper(Config::new(root), 3)
            .unwrap()
            .stop_on_signals([Signal::Int])
            .unwrap();
        let _ = looper.run(&mut Chain::new(), |_, _| {
            for count in 1..=2 {
                raise(libc::SIGINT);
                say(count);
            }
            Ok(())
        });
        return;
    }
    let root = tempfile::tempdir().unwrap();
    let mut worker = Worker::start(root.path());
    assert_eq!((worker.hear().unwrap(), worker.hear()), ("1".into(), None));
    assert_eq!(worker.child.wait().unwrap().signal(), Some(libc::SIGINT));
}

fn listening() -> stepkeep::Looper<'static, ()> {
    let looper = stepkeep::Looper::new(stepkeep::Plan::new([]).unwrap());
    looper.stop_on_signals([Signal::Term]).unwrap()
}

/// Runs `body` in a worker, which must then be alive, and die of the next `SIGTERM`.
fn leaves_sigterm_deadly(body: fn()) {
    if worker_root().is_some() {
        body();
        say("alive");
        return raise(libc::SIGTERM);
    }
    let mut worker = Worker::start("unused".as_ref());
    assert_eq!(worker.hear().unwrap(), "alive");
    assert_eq!(worker.child.wait().unwrap().signal(), Some(libc::SIGTERM));
}

#[test]
fn runs_that_overlap_may_end_in_the_order_they_began() {
    leaves_sigterm_deadly(|| {
        let (first, second) = (listening(), listening());
        drop(first);
        raise(libc::SIGTERM);
        assert!(second.stop_handle().requested().is_some());
    });
}

#[test]
fn handler_that_the_program_puts_back_after_the_run_swallows_nothing() {
    leaves_sigterm_deadly(|| {
        let run = listening();
        let saved = set_handler(libc::SIGTERM, libc::SIG_IGN);
        drop(run);
        set_handler(libc::SIGTERM, saved);
    });
}

#[test]
#[cfg(feature = "cli")]
fn later_run_hears_its_signal_past_a_handler_that_calls_ours() {
    leaves_sigterm_deadly(|| {
        let first = listening();
        // This crate's handler calls the one that it found.
        let mut heard = signal_hook::iterator::Signals::new([libc::SIGTERM]).unwrap();
        drop(first);
        let second = listening();
        raise(libc::SIGTERM);
        assert!(second.stop_handle().requested().is_some());
        assert_eq!(heard.pending().count(), 1);
        drop(second);
        raise(libc::SIGTERM);
        assert_eq!(heard.pending().count(), 1);
        set_handler(libc::SIGTERM, libc::SIG_DFL);
    });
}
