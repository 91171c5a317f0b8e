//! Sends `object_store`'s requests over one pool of connections, and tells the watchdog what moves.

use std::collections::BTreeMap;
use std::error::Error;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use http::Method;
use http_body::{Body, Frame, SizeHint};
use object_store::ClientOptions;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpRequestBody,
    HttpResponse, HttpResponseBody, HttpService,
};
use rustls::pki_types::{CertificateDer, pem::PemObject};
use rustls::{ClientConfig, RootCertStore};
use tutti_sdk::{Code, Result};

use crate::dns::RoundRobin;
use crate::environment::variable;
use crate::fault::{Fault, Refusal};
use crate::watchdog::Progress;

const IDLE_CONNECTIONS_MAX: usize = 256;
/// Amazon closes a connection that has been idle for about 20 seconds.
const IDLE_TIMEOUT: Duration = Duration::from_secs(15);
/// A server that refuses this many connections is down, and the caller had better know soon.
const FAILED_CONNECTIONS_MAX: u32 = 3;
/// An upload goes to the socket in frames of this size, each of which counts as progress.
const FRAME_BYTES: usize = 128 << 10;
const ERROR_BODY_BYTES_MAX: usize = 16 << 10;

#[derive(Clone, Debug)]
pub(crate) struct Transport {
    client: reqwest::Client,
    counters: Arc<Counters>,
}

#[derive(Debug, Default)]
struct Counters {
    requests: AtomicU64,
    retries: AtomicU64,
}

impl Transport {
    pub(crate) fn new(connect_timeout: Duration) -> Result<Self> {
        let client = reqwest::Client::builder()
            .user_agent(concat!("tutti-s3/", env!("CARGO_PKG_VERSION")))
            .tls_backend_preconfigured(tls_config()?)
            .connect_timeout(connect_timeout)
            .dns_resolver(RoundRobin::default())
            .pool_max_idle_per_host(IDLE_CONNECTIONS_MAX)
            .pool_idle_timeout(IDLE_TIMEOUT)
            // Following a redirect would give the session token to another host.
            .redirect(reqwest::redirect::Policy::none())
            .build()
            .map_err(|error| {
                Code::Internal.error(format!("cannot make an HTTP client: {error}"))
            })?;
        Ok(Self { client, counters: Arc::default() })
    }

    pub(crate) fn counters(&self) -> BTreeMap<String, u64> {
        let Counters { requests, retries } = &*self.counters;
        let counters = [("http_requests", requests), ("http_retries", retries)];
        counters.map(|(name, counter)| (name.into(), counter.load(Relaxed))).into()
    }
}

/// Trusts the authorities in `AWS_CA_BUNDLE`, or else the system's. Plain HTTP needs neither.
fn tls_config() -> Result<ClientConfig> {
    let mut roots = RootCertStore::empty();
    if let Some(path) = variable("AWS_CA_BUNDLE") {
        roots.add_parsable_certificates(
            CertificateDer::pem_file_iter(&path).into_iter().flatten().map_while(Result::ok),
        );
        if roots.is_empty() {
            return Err(Code::InvalidArgument.error(format!(
                "AWS_CA_BUNDLE is {path}, from which no certificate can be read; name a PEM file"
            )));
        }
    } else {
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    }
    #[allow(deprecated, reason = "it lacks post-quantum key exchange, but builds much faster")]
    let provider = rustls::crypto::ring::default_provider();
    let builder = ClientConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()
        .map_err(|error| Code::Internal.error(format!("cannot set up TLS: {error}")))?;
    Ok(builder.with_root_certificates(roots).with_no_client_auth())
}

impl HttpConnector for Transport {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.clone()))
    }
}

#[async_trait]
impl HttpService for Transport {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let progress = Progress::current();
        self.counters.requests.fetch_add(1, Relaxed);
        self.counters.retries.fetch_add(progress.start_attempt().into(), Relaxed);
        let query = request.uri().query().unwrap_or_default();
        let is_listing = query.contains("list-type=");
        let is_completion = request.method() == Method::POST && query.contains("uploadId=");
        let request = request.map(|body| {
            reqwest::Body::wrap(Outgoing { body, rest: Bytes::new(), progress: progress.clone() })
        });
        let sent = async { self.client.execute(request.try_into()?).await };
        let mut response = sent.await.map_err(|error| network_error(&progress, &error))?;
        if response.status().is_success() {
            let response = http::Response::from(response);
            let incoming = |body| Incoming { body, progress: progress.clone() };
            let response = response.map(|body| HttpResponseBody::new(incoming(body)));
            return match is_listing || is_completion {
                true => checked_document(response, is_listing, &progress).await,
                false => Ok(response),
            };
        }
        let mut body = Vec::new();
        while body.len() < ERROR_BODY_BYTES_MAX
            && let Some(chunk) =
                response.chunk().await.map_err(|error| network_error(&progress, &error))?
        {
            body.extend_from_slice(&chunk);
        }
        let refusal = Refusal::new(response.status(), response.headers(), &body);
        let is_final = refusal.is_out_of_space();
        progress.set_fault(Fault::Refused(refusal));
        if is_final {
            return Err(HttpError::new_boxed(HttpErrorKind::Unknown, "the bucket is full".into()));
        }
        // The body may quote the request's signature and token, so it goes no further.
        Ok(http::Response::from(response).map(|_| Bytes::new().into()))
    }
}

/// Reads all of a reply in XML, which may be an error despite its status. The library would take any
/// XML for an empty listing, and would not retry a listing that is cut short.
async fn checked_document(
    response: HttpResponse,
    is_listing: bool,
    progress: &Progress,
) -> Result<HttpResponse, HttpError> {
    let (head, body) = response.into_parts();
    let body = body.bytes().await?;
    let text = String::from_utf8_lossy(&body);
    if text.contains("<Error>") {
        progress.set_fault(Fault::Refused(Refusal::new(head.status, &head.headers, &body)));
    }
    if is_listing && !text.contains("<ListBucketResult") {
        return Err(HttpError::new_boxed(HttpErrorKind::Unknown, "it is not a listing".into()));
    }
    Ok(HttpResponse::from_parts(head, body.into()))
}

/// Records the innermost cause, which has no URL. The error's kind decides whether it is retried.
fn network_error(progress: &Progress, error: &reqwest::Error) -> HttpError {
    let causes = std::iter::successors(Some(error as &dyn Error), |&error| error.source());
    let cause = causes.skip(1).last().map_or("the request failed".into(), ToString::to_string);
    progress.set_fault(Fault::Network(cause.clone()));
    let is_final = error.is_builder()
        || error.is_connect() && progress.add_failed_connection() >= FAILED_CONNECTIONS_MAX;
    // Repeating a request does no harm, even if the server has acted on it.
    let kind = if is_final { HttpErrorKind::Unknown } else { HttpErrorKind::Request };
    HttpError::new_boxed(kind, cause.into())
}

type Polled = Poll<Option<Result<Frame<Bytes>, HttpError>>>;

struct Outgoing {
    body: HttpRequestBody,
    /// What is left of the body's latest frame.
    rest: Bytes,
    progress: Progress,
}

impl Body for Outgoing {
    type Data = Bytes;
    type Error = HttpError;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Polled {
        while self.rest.is_empty() {
            match ready!(Pin::new(&mut self.body).poll_frame(context)) {
                Some(Ok(frame)) => self.rest = frame.into_data().unwrap_or_default(),
                end => return Poll::Ready(end),
            }
        }
        let length = self.rest.len().min(FRAME_BYTES);
        self.progress.add_sent_bytes(length);
        Poll::Ready(Some(Ok(Frame::data(self.rest.split_to(length)))))
    }

    fn is_end_stream(&self) -> bool {
        self.rest.is_empty() && self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.rest.len() as u64 + self.body.size_hint().lower())
    }
}

struct Incoming {
    body: reqwest::Body,
    progress: Progress,
}

impl Body for Incoming {
    type Data = Bytes;
    type Error = HttpError;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Polled {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        Poll::Ready(frame.map(|frame| {
            let frame = frame.map_err(|error| network_error(&self.progress, &error))?;
            self.progress.add_bytes(frame.data_ref().map_or(0, Bytes::len));
            Ok(frame)
        }))
    }
}
