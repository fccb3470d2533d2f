//! A group whose ranks are threads.

use std::sync::Mutex;
use std::sync::mpsc::{Receiver, Sender, channel};

use crate::sys::sync::lock;
use crate::{Error, Group, Result};

/// It has a channel to and from each rank, so one that has gone is noticed at once.
pub(crate) struct Thread {
    rank: usize,
    to: Vec<Sender<Vec<u8>>>,
    from: Mutex<Vec<Receiver<Vec<u8>>>>,
}

pub(crate) fn group_of(size: usize) -> Vec<Thread> {
    let empty = |rank| Thread {
        rank,
        to: Vec::new(),
        from: Mutex::default(),
    };
    let mut ranks: Vec<_> = (0..size).map(empty).collect();
    for (from, to) in (0..size).flat_map(|from| (0..size).map(move |to| (from, to))) {
        let (sender, receiver) = channel();
        ranks[from].to.push(sender);
        lock(&ranks[to].from).push(receiver);
    }
    ranks
}

impl Group for Thread {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.to.len()
    }

    fn all_gather(&self, message: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.to
            .iter()
            .for_each(|to| drop(to.send(message.to_vec())));
        let hear = |from: &Receiver<_>| {
            from.recv_timeout(std::time::Duration::from_secs(60))
                .map_err(Error::job)
        };
        lock(&self.from).iter().map(hear).collect()
    }
}
