//! The client's errors: whether waiting may mend them, in few words and with no credential.

use std::error::Error;
use std::io::{self, ErrorKind};

use object_store::client::{HttpError, HttpErrorKind};

use crate::error::Outage;

/// A server's refusal. Its body may repeat the request with its token, also a token that the client
/// got by itself, so nothing else of it is kept.
#[derive(Debug, thiserror::Error)]
#[error("{} ({})", self.meaning().1, format!("{status} {code}").trim_end())]
pub(super) struct Refusal {
    status: u16,
    code: String,
}

impl Refusal {
    /// All three clouds give their code in the same element.
    pub(super) fn new(status: u16, body: &[u8]) -> Self {
        let body = String::from_utf8_lossy(body);
        let code = body
            .split_once("<Code>")
            .and_then(|(_, rest)| rest.split_once('<'));
        let code = code.map_or("", |(code, _)| code);
        let is_word = code.chars().all(char::is_alphanumeric);
        let code = if is_word { code } else { "" }.into();
        Self { status, code }
    }

    pub(super) fn may_pass(&self) -> bool {
        let codes = [
            "RequestTimeout",
            "ConditionalRequestConflict",
            "OperationAborted",
            "Throttling",
        ];
        // 501 and 505 are for good, and 507 is a full disk.
        matches!(self.status, 408 | 429 | 500 | 502..=504 | 508..) || codes.contains(&&*self.code)
    }

    fn meaning(&self) -> (ErrorKind, &'static str) {
        match (self.status, &*self.code) {
            (_, "NoSuchBucket" | "ContainerNotFound") => (
                ErrorKind::NotFound,
                "there is no such bucket; check its name, or create it",
            ),
            (401 | 403, _) | (_, "ExpiredToken" | "InvalidToken") => (
                ErrorKind::PermissionDenied,
                "the server refuses these credentials, or does not let them do this; they must \
                 be able to get, put, list and delete below the prefix",
            ),
            (301, _) | (_, "AuthorizationHeaderMalformed") => (
                ErrorKind::Other,
                "the bucket is in another region; name it in AWS_REGION",
            ),
            (501, _) => (ErrorKind::Unsupported, "the server does not implement this"),
            (429, _) | (_, "SlowDown" | "ServerBusy" | "Throttling") => {
                (ErrorKind::Other, "the server throttles its requests")
            }
            _ if self.may_pass() => (ErrorKind::Other, "the server is unavailable"),
            _ => (ErrorKind::Other, "the server refuses the request"),
        }
    }
}

/// An error and its causes. `io::Error::source` skips the error that it wraps, and this does not.
fn chain<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&error| {
        match error
            .downcast_ref::<io::Error>()
            .and_then(io::Error::get_ref)
        {
            Some(wrapped) => Some(wrapped as _),
            None => error.source(),
        }
    })
}

fn find<'a, T: Error + 'static>(error: &'a (dyn Error + 'static)) -> Option<&'a T> {
    chain(error).find_map(|error| error.downcast_ref())
}

/// Whether a request failed for a reason that no second try changes, such as a wrong certificate.
pub(super) fn is_lasting(error: &reqwest::Error) -> bool {
    error.is_builder() || error.is_redirect() || find::<rustls::Error>(error).is_some()
}

pub(super) fn is_from_server(error: &object_store::Error) -> bool {
    find::<HttpError>(error).is_some()
}

/// Whether the key, or that range of it, is not there. A plain 404 proves nothing: it may come from
/// a proxy whose server is away.
pub(super) fn is_absence(error: &object_store::Error) -> bool {
    match find::<Refusal>(error) {
        Some(Refusal { status: 404, code }) => matches!(&**code, "NoSuchKey" | "BlobNotFound"),
        Some(refusal) => refusal.status == 416,
        None => matches!(error, object_store::Error::NotFound { .. }),
    }
}

pub(super) fn is_unmet_condition(error: &object_store::Error) -> bool {
    let is_unmet = |r: &Refusal| matches!(r.status, 304 | 409 | 412) && !r.may_pass();
    is_absence(error) || find(error).is_some_and(is_unmet)
}

/// Text that must never be shown.
#[derive(Default)]
pub(super) struct Secrets(pub(super) Vec<String>);

impl Secrets {
    /// Why a client cannot be built. The words of a credential's parser may quote it, so only those
    /// of the system are kept, and those about a plain setting such as a time.
    pub(super) fn explain_setup(&self, error: &object_store::Error) -> String {
        let text = self.explain(error).to_string();
        let is_from_system = find::<io::Error>(error).is_some_and(|e| e.raw_os_error().is_some());
        match is_from_system || text.starts_with("failed to parse") {
            true => text,
            false => "a key or another setting is malformed".into(),
        }
    }

    /// The error is an [`Outage`] if waiting may mend it.
    pub(super) fn explain(&self, error: &object_store::Error) -> io::Error {
        let innermost = chain(error).last().map(ToString::to_string);
        let mut text = innermost.unwrap_or_default();
        // Only credentials come as JSON or from STS, and a parser quotes what it does not expect.
        if find::<serde_json::Error>(error).is_some() || text.starts_with("Invalid AssumeRole") {
            text = "the credentials that were received are malformed".into();
        }
        for secret in &self.0 {
            text = text.replace(secret, "…");
        }
        let plain = text.chars().take_while(|c| !matches!(c, '<' | '\n'));
        let text: String = plain.take(400).collect();

        let system = find::<io::Error>(error);
        // Only our own hang-up may read as an interruption, which ends the uploads.
        let kind = (find(error).map(|refusal: &Refusal| refusal.meaning().0))
            .or(system.map(io::Error::kind))
            .filter(|kind| *kind != ErrorKind::Interrupted)
            .unwrap_or(ErrorKind::Other);
        let may_pass = match find::<HttpError>(error) {
            Some(http) => http.kind() == HttpErrorKind::Request,
            None => system.is_some_and(|e| Outage::caused(e) || is_lost_mount(e)),
        };
        match system.and_then(io::Error::raw_os_error) {
            _ if may_pass => Outage::error(kind, text),
            Some(code) if kind != ErrorKind::Other => io::Error::from_raw_os_error(code),
            _ => io::Error::new(kind, text),
        }
    }
}

/// How a network file system says that its server is away, or that its cache was out of date.
fn is_lost_mount(error: &io::Error) -> bool {
    use libc::{EHOSTDOWN, EHOSTUNREACH, ENOTCONN, ESHUTDOWN, ESTALE, ETIMEDOUT};
    let codes = [
        EHOSTDOWN,
        EHOSTUNREACH,
        ENOTCONN,
        ESHUTDOWN,
        ESTALE,
        ETIMEDOUT,
    ];
    error.raw_os_error().is_some_and(|e| codes.contains(&e))
}

/// A failure of our own code inside a request.
pub(super) fn wrap(source: impl Into<Box<dyn Error + Send + Sync>>) -> object_store::Error {
    let (store, source) = ("mirror", source.into());
    object_store::Error::Generic { store, source }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mirror::stores::http::refused;

    fn answer(status: u16, body: &str) -> object_store::Error {
        wrap(refused(Refusal::new(status, body.as_bytes())))
    }

    #[test]
    fn nothing_of_an_answer_is_kept_but_its_status_and_code() {
        let error = answer(
            403,
            "<Error><Code>SignatureDoesNotMatch</Code>\
             <CanonicalRequest>x-amz-security-token:hunter2</CanonicalRequest></Error>",
        );
        let explained = Secrets::default().explain(&error);
        assert_eq!(explained.kind(), ErrorKind::PermissionDenied);
        assert!(
            explained
                .to_string()
                .ends_with("below the prefix (403 SignatureDoesNotMatch)")
        );
    }

    #[test]
    fn only_the_server_itself_can_say_that_a_key_is_absent() {
        let is_absent = |body| is_absence(&answer(404, body));
        assert!(is_absent("<Error><Code>NoSuchKey</Code></Error>"));
        assert!(!is_absent("<Error><Code>NoSuchBucket</Code></Error>"));
        assert!(!is_absent("404 page not found"));
    }

    #[test]
    fn only_what_waiting_may_mend_is_an_outage() {
        let is_outage = |error| Outage::caused(&Secrets::default().explain(&error));
        for status in [408, 429, 500, 502, 503, 504] {
            assert!(is_outage(answer(status, "")), "{status}");
        }
        for status in [301, 400, 401, 403, 404, 412, 501, 507] {
            assert!(!is_outage(answer(status, "")), "{status}");
        }
        assert!(is_outage(answer(400, "<Code>RequestTimeout</Code>")));
        assert!(is_outage(wrap(io::Error::from_raw_os_error(
            libc::ENOTCONN
        ))));
        assert!(!is_outage(wrap(io::Error::from_raw_os_error(libc::ENOSPC))));
    }

    #[test]
    fn parser_of_credentials_is_not_quoted() {
        let error = wrap(serde_json::from_str::<u8>(r#""hunter2""#).unwrap_err());
        assert!(error.to_string().contains("hunter2"));
        let explained = Secrets::default().explain(&error).to_string();
        assert!(explained.ends_with("are malformed"), "{explained}");
    }

    #[test]
    fn known_secrets_are_cut_from_any_other_message() {
        let explained = Secrets(vec!["hunter2".into()]).explain(&wrap("no hunter2 here <b>x"));
        assert_eq!(explained.to_string(), "no … here ");
    }
}
