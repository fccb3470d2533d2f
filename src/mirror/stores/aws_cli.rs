//! A profile's credentials, from `aws configure export-credentials`. The AWS CLI knows SSO, roles and
//! credential processes, and is asked again before what it gave expires.

use std::io::{self, ErrorKind};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use object_store::CredentialProvider;
use object_store::aws::AwsCredential;
use serde::Deserialize;

use super::failure::wrap;
use super::variables::check_printable;
use crate::error::Outage;
use crate::sys::subprocess::{self, Output};
use crate::sys::sync::lock;

const COMMAND: &str = "`aws configure export-credentials`";
/// How long before their end credentials are renewed. Those with no end are read again this often,
/// since another tool may replace them.
const MARGIN: Duration = Duration::from_secs(300);
const TIME_LIMIT: Duration = Duration::from_secs(45);

#[derive(Debug, Clone)]
pub(super) struct ExportedCredentials {
    allows_metadata: bool,
    cache: Arc<Mutex<Option<Cached>>>,
}

/// On the wall clock, which goes on while a machine sleeps.
#[derive(Debug)]
struct Cached {
    credential: Arc<AwsCredential>,
    expiry: Option<SystemTime>,
    renewal: SystemTime,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Exported {
    access_key_id: String,
    secret_access_key: String,
    session_token: Option<String>,
    expiration: Option<chrono::DateTime<chrono::Utc>>,
}

#[async_trait::async_trait]
impl CredentialProvider for ExportedCredentials {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let shared = self.clone();
        let current = tokio::task::spawn_blocking(move || shared.current());
        current.await?.map_err(wrap)
    }
}

impl ExportedCredentials {
    pub(super) fn new(allows_metadata: bool) -> Self {
        let cache = Arc::default();
        Self {
            allows_metadata,
            cache,
        }
    }

    fn current(&self) -> io::Result<Arc<AwsCredential>> {
        // Locked throughout, so that all transfers share one call of the command.
        let mut cache = lock(&self.cache);
        if let Some(cached) = cache.as_ref().filter(|c| SystemTime::now() < c.renewal) {
            return Ok(cached.credential.clone());
        }
        let (credential, expiry) = match (self.export(), cache.take()) {
            (Ok(fresh), _) => fresh,
            // Those in hand serve for as long as they last.
            (Err(_), Some(old)) if old.expiry.is_none_or(|end| SystemTime::now() < end) => {
                (old.credential, old.expiry)
            }
            (Err(error), _) => return Err(error),
        };
        let now = SystemTime::now();
        let left = expiry.map(|end| end.duration_since(now).unwrap_or_default());
        let wait = left.map_or(MARGIN, |left| left.saturating_sub(MARGIN).max(left / 2));
        *cache = Some(Cached {
            credential: credential.clone(),
            expiry,
            renewal: now + wait,
        });
        Ok(credential)
    }

    fn export(&self) -> io::Result<(Arc<AwsCredential>, Option<SystemTime>)> {
        let output = self.run()?;
        if !output.is_success() {
            return Err(explain(&output.stderr));
        }
        let exported: Exported = serde_json::from_str(&output.stdout)
            .map_err(|_| io::Error::other(format!("{COMMAND} printed no credentials")))?;
        let credential = AwsCredential {
            key_id: exported.access_key_id,
            secret_key: exported.secret_access_key,
            token: exported.session_token,
        };
        for value in credential.token.iter().chain([&credential.key_id]) {
            check_printable("the profile's key or token", value).map_err(io::Error::other)?;
        }
        Ok((Arc::new(credential), exported.expiration.map(Into::into)))
    }

    fn run(&self) -> io::Result<Output> {
        let mut command = Command::new("aws");
        command.args(["configure", "export-credentials", "--format", "process"]);
        command.envs([("AWS_CLI_AUTO_PROMPT", "off"), ("AWS_PAGER", "")]);
        if !self.allows_metadata {
            command.env("AWS_EC2_METADATA_DISABLED", "true");
        }
        let command = command.stdin(Stdio::null());
        let child = command.stdout(Stdio::piped()).stderr(Stdio::piped());
        let child = child.spawn().map_err(|error| {
            let why = format!("a profile needs the AWS CLI 2.9 or later as `aws`: {error}");
            io::Error::new(error.kind(), why)
        })?;
        subprocess::wait_within(child, TIME_LIMIT)?.ok_or_else(|| {
            let silence = format!("{COMMAND} gave no answer in {} s", TIME_LIMIT.as_secs());
            Outage::error(ErrorKind::TimedOut, silence)
        })
    }
}

/// The command's own words are not repeated: they may quote a credential process.
fn explain(errors: &str) -> io::Error {
    let errors = errors.to_lowercase();
    let says = |signs: &[&str]| signs.iter().any(|sign| errors.contains(sign));
    let away = [
        "could not connect",
        "timeout on endpoint",
        "connection was closed",
        "max retries",
    ];
    if says(&away) {
        let why = format!("{COMMAND} cannot reach the server that gives the credentials");
        return Outage::error(ErrorKind::Other, why);
    }
    let advice = if says(&["invalid choice"]) {
        "it needs the AWS CLI 2.9 or later"
    } else if says(&["sso"]) {
        "run `aws sso login`"
    } else {
        "run it to see why"
    };
    let why = format!("{COMMAND} gives no credentials; {advice}");
    io::Error::new(ErrorKind::PermissionDenied, why)
}
