//! A bucket on a server, of any of the three clouds.

use std::fmt;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use object_store::multipart::{MultipartStore, PartId};
use object_store::{BackoffConfig, RetryConfig};
use object_store::{ObjectStore, ObjectStoreExt, PutMode, UpdateVersion};

use super::adapter::{Adapter, LONG, path, read, time_limit};
use super::failure::{Secrets, is_absence, is_unmet_condition};
use crate::Result;
use crate::mirror::address::Scheme;
use crate::mirror::bucket::{Bucket, Condition, Part, Version};

pub(super) trait CloudStore: ObjectStore + MultipartStore {}

impl<T: ObjectStore + MultipartStore> CloudStore for T {}

/// What a cloud's settings come to.
pub(super) struct Client {
    store: Arc<dyn CloudStore>,
    pub(super) endpoint: String,
    pub(super) secrets: Secrets,
}

impl Client {
    pub(super) fn new(
        built: object_store::Result<impl CloudStore>,
        endpoint: String,
        secrets: Secrets,
    ) -> Result<Self, String> {
        let store = Arc::new(built.map_err(|error| secrets.explain_setup(&error))?);
        Ok(Self {
            store,
            endpoint,
            secrets,
        })
    }
}

/// Only for a hiccup. Riding out an outage is for the callers, who say that they wait.
pub(super) fn brief_retries() -> RetryConfig {
    RetryConfig {
        backoff: BackoffConfig {
            max_backoff: Duration::from_secs(2),
            ..Default::default()
        },
        max_retries: 8,
        retry_timeout: Duration::from_secs(2),
    }
}

pub(super) struct Cloud {
    scheme: Scheme,
    adapter: Adapter,
    store: Arc<dyn CloudStore>,
    endpoint: String,
    unquotes_etags: AtomicBool,
}

impl Cloud {
    pub(super) fn new(
        scheme: Scheme,
        client: Client,
        abort: Option<Arc<AtomicBool>>,
    ) -> Result<Self> {
        Ok(Self {
            scheme,
            adapter: Adapter::new(client.store.clone(), client.secrets, abort)?,
            store: client.store,
            endpoint: client.endpoint,
            unquotes_etags: AtomicBool::new(false),
        })
    }

    /// Google conditions a put on the generation number, and the others on the ETag.
    fn version(&self, etag: Option<String>, generation: Option<String>) -> io::Result<Version> {
        let (version, name) = match self.scheme {
            Scheme::Google => (generation, "generation number"),
            _ => (etag, "ETag"),
        };
        version.ok_or_else(|| io::Error::other(format!("the server gives no {name}")))
    }

    fn mode(&self, condition: Condition) -> PutMode {
        let version = match condition {
            Condition::Always => return PutMode::Overwrite,
            Condition::Absent => return PutMode::Create,
            // Relaxed: the probe sets it before any other thread has the bucket.
            Condition::Unchanged(etag) if self.unquotes_etags.load(Ordering::Relaxed) => {
                etag.trim_matches('"').into()
            }
            Condition::Unchanged(version) => version,
        };
        // Each client takes the one that its server uses.
        PutMode::Update(UpdateVersion {
            e_tag: Some(version.clone()),
            version: Some(version),
        })
    }
}

impl Bucket for Cloud {
    fn get(&self, key: &str, limit: usize) -> io::Result<Option<(Bytes, Version)>> {
        let found = self
            .adapter
            .call(key, time_limit(0), async move |store, path| {
                match store.get(&path).await {
                    Ok(found) => Ok(Some((found.meta.clone(), read(found, limit).await?))),
                    Err(error) if is_absence(&error) => Ok(None),
                    Err(other) => Err(other),
                }
            })?;
        found
            .map(|(meta, bytes)| Ok((bytes, self.version(meta.e_tag, meta.version)?)))
            .transpose()
    }

    fn get_range(&self, key: &str, range: Range<u64>) -> io::Result<Bytes> {
        self.adapter.get_range(key, range)
    }

    fn put(&self, key: &str, bytes: Bytes, condition: Condition) -> io::Result<Option<Version>> {
        let (may_fail, limit) = (
            condition != Condition::Always,
            time_limit(bytes.len() as u64),
        );
        let mode = self.mode(condition);
        let put = self.adapter.call(key, limit, async move |store, path| {
            match store.put_opts(&path, bytes.into(), mode.into()).await {
                Err(error) if may_fail && is_unmet_condition(&error) => Ok(None),
                other => other.map(Some),
            }
        })?;
        put.map(|put| self.version(put.e_tag, put.version))
            .transpose()
    }

    fn list(&self, prefix: &str) -> io::Result<Vec<(String, u64)>> {
        self.adapter.list(prefix)
    }

    fn delete(&self, keys: &[String]) -> io::Result<()> {
        self.adapter.delete(keys)
    }

    fn begin_parts(&self, key: &str) -> io::Result<String> {
        let store = self.store.clone();
        self.adapter.call(key, time_limit(0), async move |_, path| {
            store.create_multipart(&path).await
        })
    }

    fn put_part(&self, key: &str, id: &str, part: Part, bytes: Bytes) -> io::Result<String> {
        let (store, id) = (self.store.clone(), id.to_owned());
        let limit = time_limit(bytes.len() as u64);
        self.adapter.call(key, limit, async move |_, path| {
            let put = store.put_part(&path, &id, part.number, bytes.into());
            Ok(put.await?.content_id)
        })
    }

    fn join_parts(&self, key: &str, id: &str, receipts: &[String]) -> io::Result<()> {
        let parts = receipts.iter().cloned();
        let parts = parts.map(|content_id| PartId { content_id }).collect();
        let (store, id) = (self.store.clone(), id.to_owned());
        self.adapter.call(key, LONG, async move |_, path| {
            match store.complete_multipart(&path, &id, parts).await {
                // An earlier try whose answer was lost has used the id up. No key is used twice.
                Err(_) if store.head(&path).await.is_ok() => Ok(()),
                other => other.map(drop),
            }
        })
    }

    fn drop_parts(&self, key: &str, id: &str) {
        if let Ok(path) = path(key) {
            let (store, id) = (self.store.clone(), id.to_owned());
            // What is left is for the bucket's lifecycle rule.
            (self.adapter).tidy(async move { store.abort_multipart(&path, &id).await });
        }
    }

    fn allow_last_calls(&self) {
        self.adapter.allow_last_calls();
    }

    fn hang_up(&self) {
        self.adapter.hang_up();
    }

    fn endpoint(&self) -> Option<&str> {
        Some(&self.endpoint)
    }

    fn unused_version(&self) -> Version {
        match self.scheme {
            Scheme::Google => "1".into(),
            _ => format!("\"{:032}\"", 0),
        }
    }

    fn unquote_etags(&self) -> bool {
        self.scheme == Scheme::S3 && !self.unquotes_etags.swap(true, Ordering::Relaxed)
    }
}

/// Not derived: the client would show its credentials.
impl fmt::Debug for Cloud {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.endpoint)
    }
}
