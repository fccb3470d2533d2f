//! Blocking calls over an `object_store` client, which an abort or a time limit can end.

use std::fmt;
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::path::Path;
use object_store::{GetOptions, GetResult, GetResultPayload, ObjectStore, ObjectStoreExt};
use tokio::runtime::{Builder, Runtime};
use tokio::task::spawn_blocking;
use tracing::instrument::WithSubscriber;
use tracing::subscriber::NoSubscriber;

use super::failure::{Secrets, is_absence, is_from_server, wrap};
use crate::error::{Outage, interruption};
use crate::sys::buffer::Buffer;
use crate::{Error, Result};

/// How often a call looks whether it should give up.
const POLL: Duration = Duration::from_millis(20);
/// How long the last calls may hold up an abort, in all.
const LAST_CALLS: Duration = Duration::from_secs(3);
/// For a call of many requests, or of one that takes the server long.
pub(super) const LONG: Duration = Duration::from_secs(600);

/// How long a call that moves this many bytes may take, even if it never falls silent.
pub(super) fn time_limit(bytes: u64) -> Duration {
    const SLOWEST_BYTES_PER_SECOND: u64 = 32 << 10;
    Duration::from_secs(60 + bytes / SLOWEST_BYTES_PER_SECOND)
}

pub(super) struct Adapter {
    store: Arc<dyn ObjectStore>,
    secrets: Secrets,
    runtime: Option<Runtime>,
    hung_up: AtomicBool,
    last_calls_began: OnceLock<Instant>,
    abort: Option<Arc<AtomicBool>>,
}

impl Adapter {
    pub(super) fn new(
        store: Arc<dyn ObjectStore>,
        secrets: Secrets,
        abort: Option<Arc<AtomicBool>>,
    ) -> Result<Self> {
        let runtime = Builder::new_multi_thread()
            .worker_threads(std::thread::available_parallelism().map_or(1, |n| n.get().min(4)))
            .thread_name("stepkeep-io")
            .enable_all()
            .build();
        let runtime =
            runtime.map_err(|cause| Error::system("start the mirror's threads", cause))?;
        Ok(Self {
            store,
            secrets,
            runtime: Some(runtime),
            hung_up: AtomicBool::new(false),
            last_calls_began: OnceLock::new(),
            abort,
        })
    }

    /// Runs a request about a key, and waits for it.
    pub(super) fn call<T: Send + 'static, F>(
        &self,
        key: &str,
        limit: Duration,
        request: impl FnOnce(Arc<dyn ObjectStore>, Path) -> F,
    ) -> io::Result<T>
    where
        F: Future<Output = object_store::Result<T>> + Send + 'static,
    {
        // Relaxed: the flags are all that is communicated.
        let is_set = |flag: &AtomicBool| flag.load(Ordering::Relaxed);
        let is_over = || {
            (is_set(&self.hung_up) || self.abort.as_deref().is_some_and(is_set))
                && (self.last_calls_began.get()).is_none_or(|began| began.elapsed() > LAST_CALLS)
        };
        self.wait(request(self.store.clone(), path(key)?), limit, is_over)
    }

    /// Gives a request that only tidies up a moment, also after a hang-up.
    pub(super) fn tidy<T: Send + 'static>(
        &self,
        request: impl Future<Output = object_store::Result<T>> + Send + 'static,
    ) {
        let _ = self.wait(request, Duration::from_millis(500), || false);
    }

    /// Not `block_on`, which panics on a thread of the caller's own runtime.
    fn wait<T: Send + 'static>(
        &self,
        request: impl Future<Output = object_store::Result<T>> + Send + 'static,
        limit: Duration,
        is_over: impl Fn() -> bool,
    ) -> io::Result<T> {
        let runtime = self.runtime.as_ref().filter(|_| !is_over());
        let (began, (sender, answer)) = (Instant::now(), mpsc::channel());
        // The client's own events can quote a server, which can quote a credential.
        let request = request.with_subscriber(NoSubscriber::default());
        let task = (runtime.ok_or_else(interruption)?)
            .spawn(async move { drop(sender.send(request.await)) });
        let failure = loop {
            match answer.recv_timeout(POLL) {
                Ok(answer) => return answer.map_err(|error| self.secrets.explain(&error)),
                Err(RecvTimeoutError::Disconnected) => {
                    break io::Error::other("the client panicked");
                }
                Err(_) if is_over() => break interruption(),
                Err(_) if began.elapsed() > limit => {
                    let silence = format!("no answer in {} s", limit.as_secs());
                    break Outage::error(io::ErrorKind::TimedOut, silence);
                }
                Err(_) => {}
            }
        };
        task.abort();
        Err(failure)
    }

    pub(super) fn get_range(&self, key: &str, range: Range<u64>) -> io::Result<Bytes> {
        let Range { start, end } = range;
        let options = GetOptions::new().with_range(Some(range));
        self.call(key, time_limit(end - start), async move |store, path| {
            match store.get_opts(&path, options).await {
                Ok(found) => read(found, (end - start) as usize).await,
                Err(error) if is_absence(&error) => Ok(Bytes::new()),
                Err(error) if is_from_server(&error) => Err(error),
                // A folder has no code for a range beyond the end of a file.
                Err(error) => match store.head(&path).await {
                    Ok(found) if found.size <= start => Ok(Bytes::new()),
                    _ => Err(error),
                },
            }
        })
    }

    pub(super) fn list(&self, prefix: &str) -> io::Result<Vec<(String, u64)>> {
        self.call(prefix, LONG, |store, path| {
            let keys = store.list(Some(&path));
            keys.map_ok(|key| (key.location.into(), key.size))
                .try_collect()
        })
    }

    pub(super) fn delete(&self, keys: &[String]) -> io::Result<()> {
        let paths = keys.iter().map(|key| path(key));
        let paths: Vec<_> = paths.collect::<io::Result<_>>()?;
        self.call("", LONG, async move |store, _| {
            let mut results = store.delete_stream(stream::iter(paths).map(Ok).boxed());
            while let Some(result) = results.next().await {
                match result {
                    Err(error) if !is_absence(&error) => return Err(error),
                    _ => {}
                }
            }
            Ok(())
        })
    }

    pub(super) fn allow_last_calls(&self) {
        self.last_calls_began.get_or_init(Instant::now);
    }

    pub(super) fn hang_up(&self) {
        self.hung_up.store(true, Ordering::Relaxed);
    }
}

pub(super) fn path(key: &str) -> io::Result<Path> {
    Path::parse(key).map_err(io::Error::other)
}

/// Reads the bytes that were announced, but no more than `limit`, however many a server sends.
pub(super) async fn read(found: GetResult, limit: usize) -> object_store::Result<Bytes> {
    let Range { start, end } = found.range;
    let len = limit.min(end.saturating_sub(start) as usize);
    // A piece is mapped, since each thread's heap would keep the pieces that were freed.
    let mut bytes = Buffer::zeroed(len).map_err(wrap)?;
    match found.payload {
        GetResultPayload::File(file, _) => {
            let read = move || file.read_exact_at(&mut bytes, start).map(|()| bytes);
            let bytes = spawn_blocking(read).await?.map_err(wrap)?;
            Ok(Bytes::from_owner(bytes))
        }
        GetResultPayload::Stream(mut chunks) => {
            let mut filled = 0;
            while filled < len
                && let Some(chunk) = chunks.try_next().await?
            {
                filled += (&mut bytes[filled..]).write(&chunk).map_err(wrap)?;
            }
            Ok(Bytes::from_owner(bytes).slice(..filled))
        }
    }
}

impl Drop for Adapter {
    fn drop(&mut self) {
        // A plain drop waits for name lookups and for a disk that hangs, and panics inside another
        // runtime.
        self.runtime
            .take()
            .into_iter()
            .for_each(Runtime::shutdown_background);
    }
}

/// Not derived: the client would show its credentials.
impl fmt::Debug for Adapter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Adapter")
    }
}
