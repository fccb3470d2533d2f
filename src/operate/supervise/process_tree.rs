//! The processes of one attempt: the job, and all that it started.
//!
//! They are known in three ways, since each misses some: by descent, by their process group, and
//! by a variable in their environment. The last also outlasts a supervisor that was killed.

use std::io::{self, IsTerminal};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use crate::operate::job_roots;
use crate::store::{Root, Writers};
use crate::sys::host::{Liveness, Process};
use crate::usage::{Tree, text};
use crate::{Error, Result, events, paths, slurm};

const MARK: &str = "STEPKEEP_SUPERVISOR";
const POLL: Duration = Duration::from_millis(20);
/// How long processes get to go after SIGKILL. Freeing the memory of a large one is slow.
const TIMEOUT: Duration = Duration::from_secs(120);
const SRUN_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) struct ProcessTree {
    child: Child,
    tree: Tree,
    mark: String,
    host: String,
}

/// How the marks of all supervisors of a root begin.
fn opening(root: &Root) -> String {
    job_roots::digest(&paths::resolve(&root.path)) + " "
}

impl ProcessTree {
    pub(super) fn start(root: &Root, command: &mut Command) -> Result<Self> {
        let own = root.host.process();
        let mark = opening(root) + &serde_json::to_string(&own).unwrap_or_default();
        // A group of its own, so that it gets a Ctrl-C once, from us. Outside the terminal's
        // group, a read from the terminal would pause it for good.
        if io::stdin().is_terminal() {
            command.stdin(Stdio::null());
        }
        let child = command.env(MARK, &mark).process_group(0).spawn();
        let failed = |cause| {
            let program = command.get_program().display();
            Error::system(
                format!("start {program} (check the job's command and PATH)"),
                cause,
            )
        };
        let child = child.map_err(failed)?;
        let tree = Tree::new(child.id());
        let host = own.host;
        Ok(Self {
            child,
            tree,
            mark,
            host,
        })
    }

    /// How the job ended, once it has.
    pub(super) fn poll(&mut self) -> Result<Option<ExitStatus>> {
        self.tree.running();
        (self.child.try_wait()).map_err(|cause| Error::system("wait for the job", cause))
    }

    /// Call it only while the job has not ended, or its pid may be another's.
    pub(super) fn signal(&self, signal: Signal) {
        // As a terminal would: a shell that waits for a command does not pass SIGINT on.
        match signal == Signal::INT && !is_srun(&self.child.id()) {
            true => _ = kill_process_group(Pid::from_child(&self.child), signal),
            false => self.signal_one(self.child.id(), signal),
        }
    }

    /// An `srun` passes neither SIGTERM nor SIGINT on, so its tasks get them through Slurm.
    pub(super) fn signal_one(&self, pid: u32, signal: Signal) {
        let is_kept = matches!(signal, Signal::TERM | Signal::INT) && is_srun(&pid);
        if !(is_kept && slurm::signal_tasks(&self.host, pid, signal.as_raw())) {
            send(pid, signal);
        }
    }

    /// Each `srun` among them, without the helper that it forks.
    pub(super) fn sruns(&mut self) -> Vec<u32> {
        let all = Vec::from_iter(self.running().into_iter().filter(is_srun));
        let is_helper = |pid: &u32| self.tree.parent(*pid).is_some_and(|up| all.contains(&up));
        Vec::from_iter(all.iter().copied().filter(|pid| !is_helper(pid)))
    }

    /// Those that have not ended.
    pub(super) fn running(&mut self) -> Vec<u32> {
        gather(&mut self.tree, &cgroup_of("self"), |mark| mark == self.mark)
    }

    /// Kills all that is left, and waits until it has gone.
    pub(super) fn end(mut self) {
        self.end_slurm_steps();
        self.kill_group();
        kill_all(self.tree, "self", |mark| mark == self.mark);
        let _ = self.child.try_wait();
    }

    /// Kills those in the job's process group, and does not wait.
    pub(super) fn kill_group(&self) {
        let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
    }

    /// The tasks of an `srun` are Slurm's children, perhaps on other hosts, and would outlive its
    /// SIGKILL. On SIGTERM it has them killed.
    fn end_slurm_steps(&mut self) {
        (self.sruns().into_iter()).for_each(|pid| send(pid, Signal::TERM));
        let began = Instant::now();
        while !self.sruns().is_empty() && began.elapsed() < SRUN_TIMEOUT {
            std::thread::sleep(POLL);
        }
    }
}

/// Ends what earlier supervisors of this root started, if they are gone themselves. Returns how
/// many processes that was.
pub(super) fn end_orphans(root: &Root, writers: &Writers) -> usize {
    let like = match &writers.live {
        Some(holder) if root.host.liveness(&holder.process) == Liveness::Alive => {
            holder.process.pid.to_string()
        }
        _ if writers.died => "self".into(),
        // The last run ended in good order, and what it left may be meant to go on.
        _ => return 0,
    };
    // If a job queued us, we and our neighbours have inherited its mark.
    let (opening, inherited) = (opening(root), std::env::var(MARK).ok());
    kill_all(Tree::new(0), &like, |mark| {
        let supervisor = mark
            .strip_prefix(&opening)
            .map(serde_json::from_str::<Process>);
        inherited.as_deref() != Some(mark)
            && matches!(supervisor, Some(Ok(process)) if root.host.liveness(&process) == Liveness::Gone)
    })
}

fn is_srun(pid: &u32) -> bool {
    text(format!("/proc/{pid}/comm").as_ref()) == "srun\n"
}

fn send(pid: u32, signal: Signal) {
    if let Some(pid) = Pid::from_raw(pid as i32) {
        // It may have ended since it was seen.
        let _ = kill_process(pid, signal);
    }
}

fn cgroup_of(process: &str) -> Vec<u8> {
    std::fs::read(format!("/proc/{process}/cgroup")).unwrap_or_default()
}

fn kill_all(mut tree: Tree, like: &str, is_ours: impl Fn(&str) -> bool) -> usize {
    let (began, cgroup, mut most) = (Instant::now(), cgroup_of(like), 0);
    loop {
        let left = gather(&mut tree, &cgroup, &is_ours);
        if left.is_empty() {
            return most;
        }
        if began.elapsed() > TIMEOUT {
            events::warn(&format!(
                "these processes do not end: {}; they may still hold memory or GPUs",
                events::list(&left)
            ));
            return most;
        }
        most = most.max(left.len());
        left.into_iter().for_each(|pid| send(pid, Signal::KILL));
        std::thread::sleep(POLL);
    }
}

/// Adds the marked processes to the tree, and returns those of it that have not ended.
fn gather(tree: &mut Tree, cgroup: &[u8], is_ours: impl Fn(&str) -> bool) -> Vec<u32> {
    let prefix = format!("{MARK}=");
    for entry in std::fs::read_dir("/proc").into_iter().flatten().flatten() {
        let Ok(pid) = entry.file_name().to_string_lossy().parse::<u32>() else {
            continue;
        };
        let environment = std::fs::read(entry.path().join("environ")).unwrap_or_default();
        let environment = String::from_utf8_lossy(&environment);
        let mut marks = environment
            .split('\0')
            .filter_map(|v| v.strip_prefix(&prefix));
        // One in another cgroup is a job that ours only queued, and that inherited the mark.
        if marks.any(&is_ours) && cgroup_of(&pid.to_string()) == cgroup {
            tree.add(pid);
        }
    }
    let running = tree.running().into_iter();
    running.filter(|pid| *pid != std::process::id()).collect()
}
