//! A process with all that it has started, and their memory and CPU time.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::os::unix::fs::DirEntryExt;
use std::path::PathBuf;

use procfs_core::FromRead;

/// How often a pass over the members is repeated because one ended during it.
const PASSES: usize = 4;

/// The members are followed from look to look, so one that loses its parent stays a member.
pub(crate) struct Tree {
    proc: PathBuf,
    members: HashMap<u32, Stat>,
    /// The pids that are known not to be ours, with the inodes that tell a reused one. Reading
    /// every process of a large machine each time would cost more than all the rest.
    others: HashSet<(u32, u64)>,
    /// The CPU ticks of members that ended and that no member waited for.
    unclaimed: u64,
    ticks: u64,
}

#[derive(Clone, Copy)]
struct Stat {
    parent: u32,
    started: u64,
    is_running: bool,
    own_ticks: u64,
    /// Those of the children that it has waited for.
    reaped_ticks: u64,
    pages: u64,
}

pub(super) struct Share {
    pub(super) memory: u64,
    pub(super) cpu_s: f64,
}

impl Tree {
    pub(crate) fn new(pid: u32) -> Self {
        Self::under("/proc".into(), pid)
    }

    pub(super) fn under(proc: PathBuf, pid: u32) -> Self {
        let mut tree = Self {
            proc,
            members: HashMap::new(),
            others: HashSet::new(),
            unclaimed: 0,
            ticks: 0,
        };
        tree.add(pid);
        tree
    }

    /// Counts a process as a member, wherever it came from.
    pub(crate) fn add(&mut self, pid: u32) {
        if let Some(stat) = self.stat(pid) {
            self.members.entry(pid).or_insert(stat);
            self.others.clear();
        }
    }

    /// The members that have not ended.
    pub(crate) fn running(&mut self) -> Vec<u32> {
        self.read();
        let running = self.members.iter().filter(|(_, stat)| stat.is_running);
        running.map(|(pid, _)| *pid).collect()
    }

    /// A member's parent, as it was last read.
    pub(crate) fn parent(&self, pid: u32) -> Option<u32> {
        Some(self.members.get(&pid)?.parent)
    }

    #[cfg_attr(not(feature = "cuda"), allow(dead_code))]
    pub(super) fn contains(&self, pid: u32) -> bool {
        self.members.contains_key(&pid)
    }

    /// `None` once no member is left.
    pub(super) fn read(&mut self) -> Option<Share> {
        self.adopt();
        let before = self.members.clone();
        // A child that is waited for during a pass could count twice, or not at all.
        for _ in 0..PASSES {
            let again = |(pid, old): (&u32, &Stat)| {
                let stat = self.stat(*pid).filter(|stat| stat.started == old.started)?;
                Some((*pid, stat))
            };
            let count = self.members.len();
            self.members = self.members.iter().filter_map(again).collect();
            let exists = |pid: &u32| self.proc.join(pid.to_string()).exists();
            if self.members.len() == count && self.members.keys().all(exists) {
                break;
            }
        }
        self.unclaimed += self.unclaimed_since(&before);
        let live: u64 = self.members.values().map(Stat::ticks).sum();
        self.ticks = self.ticks.max(live + self.unclaimed);
        let pages: u64 = self.members.values().map(|stat| stat.pages).sum();
        (!self.members.is_empty()).then(|| Share {
            memory: pages.saturating_mul(rustix::param::page_size() as u64),
            cpu_s: seconds(self.ticks),
        })
    }

    /// Looks at the processes that are new since the last time.
    fn adopt(&mut self) {
        let entries = fs::read_dir(&self.proc).into_iter().flatten().flatten();
        let listed = entries.filter_map(|e| Some((e.file_name().to_str()?.parse().ok()?, e.ino())));
        let (others, new): (HashSet<_>, HashSet<_>) = listed
            .filter(|(pid, _)| !self.members.contains_key(pid))
            .partition(|entry| self.others.contains(entry));
        self.others = others;
        let mut new: Vec<_> = (new.into_iter())
            .filter_map(|entry| Some((entry, self.stat(entry.0)?)))
            .collect();
        loop {
            let is_child = |(_, stat): &mut (_, Stat)| self.members.contains_key(&stat.parent);
            let children: Vec<_> = new.extract_if(.., is_child).collect();
            if children.is_empty() {
                break;
            }
            (self.members).extend(children.into_iter().map(|((pid, _), stat)| (pid, stat)));
        }
        self.others.extend(new.into_iter().map(|(entry, _)| entry));
    }

    /// The ticks of the members that have gone, less what their living ancestors have gained.
    fn unclaimed_since(&self, before: &HashMap<u32, Stat>) -> u64 {
        let mut owed = HashMap::<_, u64>::new();
        for (_, gone) in before
            .iter()
            .filter(|(pid, _)| !self.members.contains_key(pid))
        {
            let parents =
                std::iter::successors(Some(gone.parent), |pid| Some(before.get(pid)?.parent));
            let heir = parents
                .take(before.len())
                .find(|pid| self.members.contains_key(pid));
            *owed.entry(heir).or_default() += gone.ticks();
        }
        let gained = |pid| {
            self.members[&pid]
                .reaped_ticks
                .saturating_sub(before[&pid].reaped_ticks)
        };
        let rest = |(heir, ticks): (Option<u32>, u64)| ticks.saturating_sub(heir.map_or(0, gained));
        owed.into_iter().map(rest).sum()
    }

    fn stat(&self, pid: u32) -> Option<Stat> {
        Stat::parse(&fs::read(self.proc.join(format!("{pid}/stat"))).ok()?)
    }
}

impl Stat {
    fn parse(bytes: &[u8]) -> Option<Self> {
        let stat = procfs_core::process::Stat::from_read(bytes).ok()?;
        Some(Self {
            parent: stat.ppid as u32,
            started: stat.starttime,
            is_running: !matches!(stat.state, 'Z' | 'X') || stat.num_threads > 1,
            own_ticks: stat.utime + stat.stime,
            reaped_ticks: (stat.cutime + stat.cstime) as u64,
            pages: stat.rss,
        })
    }

    fn ticks(&self) -> u64 {
        self.own_ticks + self.reaped_ticks
    }
}

pub(super) fn seconds(ticks: u64) -> f64 {
    ticks as f64 / rustix::param::clock_ticks_per_second() as f64
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    /// A line of `/proc/PID/stat`.
    pub(crate) fn line(pid: u32, parent: u32, started: u64, own: u64, reaped: u64) -> String {
        format!(
            "{pid} (a) b) S {parent} 0 0 0 0 0 0 0 0 0 {own} 0 {reaped} 0 0 0 1 0 {started} 0 10{}",
            " 0".repeat(28)
        )
    }

    /// A pid, its parent, when it started, its own ticks, and those that it has reaped.
    type Process = (u32, u32, u64, u64, u64);

    /// The ticks and the number of members of the tree of pid 5, at each moment.
    fn follow(moments: &[&[Process]]) -> Vec<Option<(u64, u64)>> {
        let proc = tempfile::tempdir().unwrap();
        let mut tree = None;
        let look = |processes: &&[Process]| {
            for pid in (1..10).filter(|pid| !processes.iter().any(|process| process.0 == *pid)) {
                let _ = fs::remove_dir_all(proc.path().join(pid.to_string()));
            }
            for &(pid, parent, started, own, reaped) in *processes {
                let folder = proc.path().join(pid.to_string());
                fs::create_dir_all(&folder).unwrap();
                fs::write(folder.join("stat"), line(pid, parent, started, own, reaped)).unwrap();
            }
            let tree = tree.get_or_insert_with(|| Tree::under(proc.path().into(), 5));
            let share = tree.read()?;
            Some((
                (share.cpu_s / seconds(1)).round() as u64,
                share.memory / rustix::param::page_size() as u64 / 10,
            ))
        };
        moments.iter().map(look).collect()
    }

    #[test]
    fn children_that_are_waited_for_count_once() {
        let seen = follow(&[
            &[
                (5, 1, 0, 10, 0),
                (6, 5, 0, 20, 0),
                (2, 6, 0, 30, 0),
                (8, 1, 0, 999, 0),
            ],
            &[(5, 1, 0, 10, 55), (8, 1, 0, 999, 0)],
            &[(5, 1, 0, 11, 55)],
        ]);
        assert_eq!(seen, [Some((60, 3)), Some((65, 1)), Some((66, 1))]);
    }

    #[test]
    fn orphans_stay_members_and_keep_their_time() {
        let seen = follow(&[
            &[(5, 1, 0, 10, 0), (6, 5, 0, 20, 0), (7, 6, 0, 30, 0)],
            &[(5, 1, 0, 10, 20), (7, 1, 0, 35, 0)],
            &[(5, 1, 0, 10, 20)],
            &[(5, 1, 0, 12, 20)],
        ]);
        assert_eq!(
            seen,
            [Some((60, 3)), Some((65, 2)), Some((65, 1)), Some((67, 1))]
        );
    }

    #[test]
    fn reused_pid_is_no_member() {
        let seen = follow(&[
            &[(5, 1, 0, 10, 0)],
            &[(5, 1, 77, 500, 0)],
            &[(5, 1, 77, 600, 0)],
        ]);
        assert_eq!(seen, [Some((10, 1)), None, None]);
    }
}
