//! Taking one reading.

use std::path::PathBuf;

use super::gpus::{GpuUse, Gpus};
use super::memory::{MachineMemory, text};
use super::reading::Reading;
use super::tree::{Tree, seconds};

/// CPU time moves in steps of 10 ms, so a rate over less than this would be noise.
const RATE_MS: u64 = 200;

pub(super) struct Probe {
    system: PathBuf,
    pid: String,
    tree: Tree,
    gpus: Gpus,
    machine: Rate,
    ours: Rate,
}

/// Turns a rising count of CPU seconds into cores.
#[derive(Default)]
struct Rate {
    from: Option<(u64, f64)>,
    cores: Option<f64>,
}

impl Rate {
    fn update(&mut self, time_ms: u64, cpu_s: Option<f64>) -> Option<f64> {
        let now = (time_ms, cpu_s?);
        let (then, before) = *self.from.get_or_insert(now);
        if time_ms >= then + RATE_MS {
            self.cores = Some((now.1 - before).max(0.0) * 1000.0 / (time_ms - then) as f64);
            self.from = Some(now);
        }
        self.cores
    }
}

impl Probe {
    /// `system` stands for `/`.
    pub(super) fn new(system: PathBuf, pid: u32, gpus: GpuUse) -> Self {
        Self {
            tree: Tree::under(system.join("proc"), pid),
            system,
            pid: pid.to_string(),
            gpus: Gpus::new(gpus),
            machine: Rate::default(),
            ours: Rate::default(),
        }
    }

    pub(super) fn read(&mut self, time_ms: u64) -> Reading {
        let (machine_cores, machine_cpu_s) = cpus(&text(&self.system.join("proc/stat"))).unzip();
        let share = self.tree.read();
        let cpu_s = share.as_ref().map(|share| share.cpu_s);
        let memory = MachineMemory::read(&self.system, &self.pid);
        let process = self.system.join("proc").join(&self.pid);
        Reading {
            time_ms,
            machine_cores,
            machine_cores_busy: self.machine.update(time_ms, machine_cpu_s),
            machine_memory: memory.total,
            machine_memory_used: memory.used,
            memory_limit: memory.limit,
            memory_available: memory.available,
            memory: share.map(|share| share.memory),
            cpu_s,
            cores_busy: self.ours.update(time_ms, cpu_s),
            held: None,
            gpus: self.gpus.read(&process, &self.tree),
        }
    }
}

/// The number of cores and their busy seconds, from `/proc/stat`. Only the first line is parsed.
/// `procfs` parses every core's, which takes ten times the instructions on 192 cores.
fn cpus(stat: &str) -> Option<(u32, f64)> {
    let mut lines = stat.lines().take_while(|line| line.starts_with("cpu"));
    let ticks = lines.next()?.split_whitespace().skip(1);
    let ticks: Vec<u64> = ticks.map(|n| n.parse().ok()).collect::<Option<_>>()?;
    let [user, nice, system, _idle, _waiting, irq, soft_irq] = ticks.first_chunk()?;
    Some((
        lines.count() as u32,
        seconds(user + nice + system + irq + soft_irq),
    ))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::test_support::system_of;
    use crate::usage::tree::tests::line;

    #[test]
    fn what_cannot_be_read_is_unknown() {
        let system = system_of(&[("proc/stat", "cpu x\n"), ("proc/5/stat", "5 (cut")]);
        let mut probe = Probe::new(system.path().into(), 5, GpuUse::OnceOpened);
        for time_ms in [0, 1000] {
            assert_eq!(
                probe.read(time_ms),
                Reading {
                    time_ms,
                    ..Reading::default()
                }
            );
        }
    }

    #[test]
    fn cores_busy_is_the_rise_of_cpu_time() {
        let system = system_of(&[("proc/5/stat", &line(5, 1, 0, 0, 0))]);
        let mut probe = Probe::new(system.path().into(), 5, GpuUse::OnceOpened);
        let mut read = |time_ms, machine: u64, ours| {
            let stat =
                format!("cpu {machine} 0 0 {time_ms} 9 0 0 0\ncpu0 0\ncpu1 0\ncpu2 0\nintr 1\n");
            std::fs::write(system.path().join("proc/stat"), stat).unwrap();
            std::fs::write(system.path().join("proc/5/stat"), line(5, 1, 0, ours, 0)).unwrap();
            let reading = probe.read(time_ms);
            (
                reading.machine_cores,
                reading.machine_cores_busy,
                reading.cores_busy,
            )
        };
        assert_eq!(read(0, 100, 0), (Some(3), None, None));
        assert_eq!(read(2000, 600, 100), (Some(3), Some(2.5), Some(0.5)));
        assert_eq!(read(2001, 601, 101), (Some(3), Some(2.5), Some(0.5)));
    }
}
