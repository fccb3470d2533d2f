//! Thread pools that are apart from rayon's global one.

use std::io;

use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::{Error, Result};

/// Rayon's global pool may be full of the caller's work, and has no threads after a fork.
pub(crate) struct Pool(Option<ThreadPool>);

impl Pool {
    /// With no threads, the caller does all the work, in a fixed order.
    pub(crate) fn new(name: &'static str, threads: usize) -> Result<Self> {
        if threads == 0 {
            return Ok(Self(None));
        }
        let builder = ThreadPoolBuilder::new().num_threads(threads);
        let pool = builder.thread_name(move |_| name.into()).build();
        pool.map(|pool| Self(Some(pool)))
            .map_err(|error| Error::system("start threads", io::Error::other(error)))
    }

    pub(crate) fn threads(&self) -> usize {
        self.0.as_ref().map_or(0, ThreadPool::current_num_threads)
    }

    /// Runs `work` on the pool, among whose threads it can then share itself out.
    pub(crate) fn install<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        match &self.0 {
            Some(pool) => pool.install(work),
            None => work(),
        }
    }

    /// Applies `each` to the items on the pool, and returns the results in order.
    pub(crate) fn map<I: Sync, T: Send>(
        &self,
        items: &[I],
        each: impl Fn(&I) -> T + Sync,
    ) -> Vec<T> {
        match &self.0 {
            Some(pool) => pool.install(|| items.par_iter().map(&each).collect()),
            None => items.iter().map(each).collect(),
        }
    }

    /// Like [`Pool::map`], but it begins the items in order, and gives up at the first error.
    pub(crate) fn try_map<I: Send, T: Send>(
        &self,
        items: Vec<I>,
        each: impl Fn(I) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        let Some(pool) = self.0.as_ref().filter(|_| items.len() > 1) else {
            return items.into_iter().map(each).collect();
        };
        let numbered = items.into_iter().enumerate().par_bridge();
        let done = numbered.map(|(position, item)| Ok((position, each(item)?)));
        let mut done: Vec<_> = pool.install(|| done.collect::<Result<_>>())?;
        done.sort_unstable_by_key(|(position, _)| *position);
        Ok(done.into_iter().map(|(_, result)| result).collect())
    }

    /// Runs `there` on the pool and `here` on the calling thread, at the same time.
    pub(crate) fn beside<T>(&self, there: impl FnOnce() + Send, here: impl FnOnce() -> T) -> T {
        let Some(pool) = &self.0 else {
            there();
            return here();
        };
        pool.in_place_scope(|scope| {
            scope.spawn(|_| there());
            here()
        })
    }
}
