//! The HTTP client. The one in `object_store` needs a TLS provider for the whole process, and
//! choosing that is the program's business, not a library's. It also gives a server's refusal only
//! as text, and limits a request's whole time where a slow link needs a limit on its silence.

use std::error::Error;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use http_body_util::BodyExt;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse,
    HttpResponseBody, HttpService,
};
use object_store::{ClientConfigKey, ClientOptions};
use rustls::pki_types::CertificateDer;
use rustls::{ClientConfig, RootCertStore};
use rustls_platform_verifier::Verifier;
use tokio::time::{Instant, timeout, timeout_at};

use super::adapter::LONG;
use super::failure::{Refusal, is_lasting, wrap};
use crate::sys::sync::lock;

/// A request's body is handed over in stretches of this size, each of which is a sign of life.
const STRETCH: usize = 256 << 10;

#[derive(Debug, Default)]
pub(super) struct Connector {
    /// Trusted beside the system's.
    pub(super) certificates: Vec<CertificateDer<'static>>,
}

impl HttpConnector for Connector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        let option = |key| options.get_config_value(&key);
        let time = |key, default| {
            let given = option(key).and_then(|text| humantime::parse_duration(&text).ok());
            given.unwrap_or(Duration::from_secs(default)).min(LONG)
        };
        let allow_http = option(ClientConfigKey::AllowHttp).is_some_and(|allow| allow == "true");
        let client = reqwest::Client::builder()
            .user_agent(concat!("stepkeep/", env!("CARGO_PKG_VERSION")))
            .tls_backend_preconfigured(self.tls(allow_http).map_err(wrap)?)
            .https_only(!allow_http)
            .connect_timeout(time(ClientConfigKey::ConnectTimeout, 5))
            // A connection for each piece: they would share one over HTTP/2.
            .http1_only();
        // Another crate may have turned these on, and they would change the lengths.
        let client = client.no_gzip().no_brotli().no_zstd().no_deflate();
        Ok(HttpClient::new(Service {
            client: client.build().map_err(wrap)?,
            silence: time(ClientConfigKey::Timeout, 30),
        }))
    }
}

impl Connector {
    fn tls(&self, allow_http: bool) -> Result<ClientConfig, rustls::Error> {
        // It has no post-quantum key exchange. The provider that has is a large C library, which
        // everyone would have to build.
        #[allow(deprecated)]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls = ClientConfig::builder_with_provider(provider.clone());
        let tls = tls.with_safe_default_protocol_versions()?;
        let tls = match Verifier::new_with_extra_roots(self.certificates.clone(), provider) {
            // A machine with no certificates can still reach a plain server, and trusts no other.
            Err(_) if allow_http => tls.with_root_certificates(RootCertStore::empty()),
            verifier => (tls.dangerous()).with_custom_certificate_verifier(Arc::new(verifier?)),
        };
        Ok(tls.with_no_client_auth())
    }
}

#[derive(Debug)]
struct Service {
    client: reqwest::Client,
    /// How long a server may neither take nor give a byte.
    silence: Duration,
}

#[async_trait::async_trait]
impl HttpService for Service {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        // `object_store` has to see this status itself, to fall back to the first metadata service.
        let is_handshake = (request.headers()).contains_key("x-aws-ec2-metadata-token-ttl-seconds");
        let query = request.uri().query().unwrap_or_default();
        let joins_parts = request.method() == "POST" && query.contains("uploadId");
        let silence = if joins_parts { LONG } else { self.silence };

        let answer = self.send(request, silence).await?;
        let mut response = HttpResponse::new(Vec::new().into());
        *response.status_mut() = answer.status();
        *response.headers_mut() = answer.headers().clone();
        let chunks = stream::try_unfold(answer, move |mut answer| async move {
            let chunk = timeout(silence, answer.chunk()).await;
            let chunk = chunk.map_err(|_| silent(silence))?.map_err(failed)?;
            Ok::<_, HttpError>(chunk.map(|chunk| (chunk, answer)))
        });
        let body = reqwest::Body::wrap_stream(chunks);
        *response.body_mut() = HttpResponseBody::new(body.map_err(failed));
        if response.status().is_success() || is_handshake {
            return Ok(response);
        }
        let status = response.status().as_u16();
        let body = response.into_body().bytes().await?;
        Err(refused(Refusal::new(status, &body)))
    }
}

impl Service {
    async fn send(
        &self,
        request: HttpRequest,
        silence: Duration,
    ) -> Result<reqwest::Response, HttpError> {
        let (head, body) = request.into_parts();
        let alive = Arc::new(Mutex::new(Instant::now()));
        let body = match body.as_bytes() {
            Some(small) => small.clone().into(),
            None => {
                let alive = alive.clone();
                let stretches = body.into_data_stream().map_ok(|bytes| {
                    let starts = stream::iter((0..bytes.len()).step_by(STRETCH));
                    starts.map(move |at| Ok(bytes.slice(at..bytes.len().min(at + STRETCH))))
                });
                let note = move |_: &Result<_, HttpError>| *lock(&alive) = Instant::now();
                reqwest::Body::wrap_stream(stretches.try_flatten().inspect(note))
            }
        };
        let request = self.client.request(head.method, head.uri.to_string());
        let mut answer = std::pin::pin!(request.headers(head.headers).body(body).send());
        loop {
            let since = *lock(&alive);
            match timeout_at(since + silence, &mut answer).await {
                Ok(answer) => return answer.map_err(failed),
                Err(_) if *lock(&alive) == since => return Err(silent(silence)),
                Err(_) => {}
            }
        }
    }
}

/// `object_store` repeats any request after an error of the kind `Request`. That is safe for all of
/// ours, since the protocol allows for a put that lands twice.
fn error(may_pass: bool, cause: impl Error + Send + Sync + 'static) -> HttpError {
    match may_pass {
        true => HttpError::new(HttpErrorKind::Request, cause),
        false => HttpError::new(HttpErrorKind::Unknown, cause),
    }
}

pub(super) fn refused(refusal: Refusal) -> HttpError {
    error(refusal.may_pass(), refusal)
}

fn failed(cause: reqwest::Error) -> HttpError {
    // The URL may hold a signature.
    error(!is_lasting(&cause), cause.without_url())
}

fn silent(time: Duration) -> HttpError {
    let silence = format!("no answer in {}", humantime::format_duration(time));
    error(true, io::Error::new(io::ErrorKind::TimedOut, silence))
}
