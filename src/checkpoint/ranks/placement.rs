//! Which ranks share a machine, and so its memory and its cores.

use serde::{Deserialize, Serialize};

use crate::sys::host::Host;

/// Where one rank runs.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Placement {
    /// The host's name and its boot. Containers of one machine differ in the first.
    machine: (String, Option<String>),
    cpus: Option<Vec<(u32, u32)>>,
}

impl Placement {
    pub(crate) fn of(host: &dyn Host) -> Self {
        let process = host.process();
        Self {
            machine: (process.host, process.boot),
            cpus: host.cpus(),
        }
    }

    /// How many of the ranks, this one among them, have its memory.
    pub(crate) fn sharing_memory(&self, all: &[Self]) -> usize {
        let here = all.iter().filter(|rank| rank.machine == self.machine);
        here.count().max(1)
    }

    /// How many have its cores. Ranks that are bound to cores of their own share none.
    pub(crate) fn sharing_cores(&self, all: &[Self]) -> usize {
        all.iter().filter(|rank| *rank == self).count().max(1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_share_memory_by_machine_and_cores_unless_they_are_bound_apart() {
        let at = |host: &str, first| Placement {
            machine: (host.into(), None),
            cpus: Some(vec![(first, first + 7)]),
        };
        let all = [at("a", 0), at("a", 0), at("a", 8), at("b", 0)];
        let shares = all.each_ref();
        let shares = shares.map(|own| (own.sharing_memory(&all), own.sharing_cores(&all)));
        assert_eq!(shares, [(3, 2), (3, 2), (3, 1), (1, 1)]);
    }
}
