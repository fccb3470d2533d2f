//! Downloading a model into the Hugging Face cache, which other tools share.
//!
//! The `hf-hub` crate does not fit. Version 0.5 ignores `HF_TOKEN`, and its blocking client ignores
//! the system's certificates. Version 1.0 adds about 80 crates to the build, with AWS-LC among them.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use std::{env, fs, io};

use anyhow::{Context, Result, bail, ensure};
use backon::{BlockingRetryable, ExponentialBuilder};
use ureq::http::Response;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::WithoutBody;
use ureq::{Agent, Body, RequestBuilder};

use super::folder::{self, CONFIG, INDEX, SINGLE};
use super::{EXTRAS, TOKENIZER};
use crate::{atomic, report};

/// Whether this looks like `owner/model`, rather than a mistyped path.
pub fn is_name(name: &str) -> bool {
    let is_part = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric())
            && part
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    name.split_once('/')
        .is_some_and(|(owner, model)| is_part(owner) && is_part(model))
}

/// The model's folder in the cache, with whatever was missing downloaded.
///
/// The cached revision is kept, so a rerun needs no network and gets the same weights.
pub fn download(name: &str) -> Result<PathBuf> {
    let snapshot = Snapshot::open(name)
        .with_context(|| format!("{name} is not a folder, and cannot be downloaded"))?;
    snapshot.require(CONFIG)?;
    // An unsupported model is refused before its weights are downloaded.
    folder::config(&snapshot.folder)?;
    snapshot.require(TOKENIZER)?;
    if snapshot.folder.join(INDEX).exists() || !snapshot.get(SINGLE)? {
        snapshot.get(INDEX)?;
    }
    for shard in folder::shard_names(&snapshot.folder)? {
        snapshot.require(&shard)?;
    }
    for extra in EXTRAS {
        if let Err(error) = snapshot.get(extra) {
            report::warn(format_args!("{error:#}; the output will lack it"));
        }
    }
    Ok(snapshot.folder)
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// The path in the variable `name`, or else `default` under `HF_HOME`.
fn configured_path(name: &str, default: &str) -> Option<PathBuf> {
    let path = |name| variable(name).map(PathBuf::from);
    let caches = || path("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    let home = || path("HF_HOME").or_else(|| Some(caches()?.join("huggingface")));
    path(name).or_else(|| Some(home()?.join(default)))
}

fn token() -> Option<String> {
    let saved = || fs::read_to_string(configured_path("HF_TOKEN_PATH", "token")?).ok();
    let token = variable("HF_TOKEN").or_else(saved)?;
    Some(token.trim().to_owned()).filter(|token| !token.is_empty())
}

/// Tries `request` up to five times, over about four seconds, while its error is temporary.
fn with_retries<T>(request: impl FnMut() -> Result<T>) -> Result<T> {
    let backoff = ExponentialBuilder::new().with_min_delay(Duration::from_millis(250));
    let retry = request.retry(backoff.with_max_times(4));
    retry.when(is_temporary).call()
}

/// Whether the hub was busy, or the connection broke. A timeout has waited long enough already.
fn is_temporary(error: &anyhow::Error) -> bool {
    use io::ErrorKind::{ConnectionAborted, ConnectionRefused, ConnectionReset, UnexpectedEof};
    let cause = match error.downcast_ref() {
        Some(ureq::Error::StatusCode(code)) => return matches!(code, 408 | 429 | 500..),
        Some(ureq::Error::Io(cause)) => Some(cause),
        _ => error.downcast_ref(),
    };
    let broken = [
        ConnectionAborted,
        ConnectionRefused,
        ConnectionReset,
        UnexpectedEof,
    ];
    cause.is_some_and(|cause| broken.contains(&cause.kind()))
}

struct Client {
    agent: Agent,
    endpoint: String,
    token: Option<String>,
}

impl Client {
    fn new() -> Self {
        // Deprecated for its lack of post-quantum key exchange. The default provider, AWS-LC, is a
        // large C library that everyone would have to build.
        #[allow(deprecated)]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(provider);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .http_status_as_error(false)
            // The token follows a redirect within the hub, and never one to another host.
            .redirect_auth_headers(ureq::config::RedirectAuthHeaders::SameHost)
            .timeout_connect(Some(Duration::from_secs(30)));
        let endpoint = variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        let (agent, endpoint) = (config.build().into(), endpoint.trim_end_matches('/').into());
        Self {
            agent,
            endpoint,
            token: token(),
        }
    }

    /// Sends a request with the token. Every error status but 404 is an error.
    fn call(&self, request: RequestBuilder<WithoutBody>) -> Result<Response<Body>> {
        let endpoint = &self.endpoint;
        ensure!(
            !variable("HF_HUB_OFFLINE")
                .is_some_and(|v| ["1", "true", "yes", "on"].contains(&&*v.to_lowercase())),
            "it is not in the cache, and HF_HUB_OFFLINE is set; unset that to download it"
        );
        let request = match &self.token {
            Some(token) => request.header("Authorization", format!("Bearer {token}")),
            None => request,
        };
        let response = request
            .call()
            .with_context(|| format!("no answer from {endpoint}"))?;
        match response.status().as_u16() {
            200..=399 | 404 => Ok(response),
            code @ (401 | 403) => bail!(
                "{endpoint} answered {code}; check the name, and set HF_TOKEN if the model is gated or private"
            ),
            code => Err(ureq::Error::StatusCode(code)).context(format!("{endpoint} failed")),
        }
    }

    /// The commit that `main` points to. The hub puts it in a header, even of a redirect to
    /// another host, so only a redirect within the hub is followed, as for a renamed model.
    fn commit(&self, name: &str) -> Result<String> {
        let mut path = format!("/{name}/resolve/main/{CONFIG}");
        for _ in 0..5 {
            let request = self.agent.head(format!("{}{path}", self.endpoint));
            let response = self.call(request.config().max_redirects(0).build())?;
            ensure!(
                response.status() != 404,
                "{} has no such model",
                self.endpoint
            );
            let header = |name| response.headers().get(name)?.to_str().ok();
            match (header("x-repo-commit"), header("location")) {
                (Some(commit), _) if is_commit(commit) => return Ok(commit.into()),
                (_, Some(location)) if location.starts_with('/') => path = location.into(),
                _ => break,
            }
        }
        bail!("{} did not name a revision", self.endpoint)
    }
}

fn is_commit(text: &str) -> bool {
    text.len() >= 40 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// One revision of a model in the cache.
struct Snapshot {
    client: Client,
    url: String,
    folder: PathBuf,
    /// The cache's empty markers for files that the revision does not have.
    no_exist: PathBuf,
}

impl Snapshot {
    fn open(name: &str) -> Result<Self> {
        let client = Client::new();
        let cache = configured_path("HF_HUB_CACHE", "hub");
        let cache = cache.context("there is no home folder; set HF_HOME")?;
        let repo = cache.join(format!("models--{}", name.replace('/', "--")));
        let commit = match fs::read_to_string(repo.join("refs/main")) {
            Ok(commit) if is_commit(commit.trim()) => commit.trim().to_owned(),
            _ => {
                let commit = with_retries(|| client.commit(name))?;
                fs::create_dir_all(repo.join("refs"))
                    .and_then(|()| fs::write(repo.join("refs/main"), &commit))
                    .with_context(|| format!("cannot write in {}", repo.display()))?;
                commit
            }
        };
        Ok(Self {
            url: format!("{}/{name}/resolve/{commit}", client.endpoint),
            client,
            folder: repo.join("snapshots").join(&commit),
            no_exist: repo.join(".no_exist").join(&commit),
        })
    }

    fn require(&self, file: &str) -> Result<()> {
        ensure!(self.get(file)?, "{}/{file} does not exist", self.url);
        Ok(())
    }

    /// Whether the revision has the file. If it does, the file is now in the folder.
    fn get(&self, file: &str) -> Result<bool> {
        let (path, url) = (self.folder.join(file), format!("{}/{file}", self.url));
        if path.exists() || self.no_exist.join(file).exists() {
            return Ok(path.exists());
        }
        with_retries(|| self.fetch(&url, file)).with_context(|| format!("cannot download {url}"))
    }

    fn fetch(&self, url: &str, file: &str) -> Result<bool> {
        let response = self.client.call(self.client.agent.get(url))?;
        if response.status() == 404 {
            // Other tools trust a marker for good, and a 404 may come from a proxy, or mean that
            // the whole model is gone. Without the marker, the next run only asks again.
            let code = response.headers().get("x-error-code");
            if code.is_some_and(|code| code == "EntryNotFound") {
                let _ = fs::create_dir_all(&self.no_exist)
                    .and_then(|()| fs::write(self.no_exist.join(file), ""));
            }
            return Ok(false);
        }
        let folder = atomic::Folder::lock(&self.folder)?;
        let bar = report::download(file, response.body().content_length());
        folder.write(file, bar.wrap_read(response.into_body().into_reader()))?;
        Ok(true)
    }
}
