//! The ways in which a request fails, and their messages. None can hold a secret.

use std::fmt;
use std::time::Duration;

use http::{HeaderMap, StatusCode};
use tutti_sdk::{Code, Error};

use crate::config::check_region;

#[derive(Clone, Debug)]
pub(crate) enum Fault {
    Refused(Refusal),
    /// A connection could not be made, or it broke, for this cause.
    Network(String),
    Silent(Duration),
    Slow,
    /// It has the fault of the service that was asked for them, if one was.
    NoCredentials(Option<Box<Fault>>),
    /// The object is no longer the version that the read began with.
    Replaced,
    /// A listing has a key that `object_store` cannot represent.
    UnusableKey,
    /// `object_store` or we rejected a reply. The watchdog substitutes a better cause if it has one.
    BadReply,
}

/// A reply that is not a success.
#[derive(Clone, Debug)]
pub(crate) struct Refusal {
    pub(crate) status: StatusCode,
    /// S3's name for the error, such as `NoSuchKey`, or empty.
    code: String,
    /// The bucket's region, if the server says so.
    region: Option<String>,
}

impl Refusal {
    pub(crate) fn new(status: StatusCode, headers: &HeaderMap, body: &[u8]) -> Self {
        let body = String::from_utf8_lossy(body);
        let code = body.split_once("<Code>").and_then(|(_, rest)| rest.split_once("</Code>"));
        let is_allowed = |byte: u8| byte.is_ascii_alphabetic() || byte == b'.';
        let is_word = |code: &&str| code.len() <= 48 && code.bytes().all(is_allowed);
        let code = code.map(|(code, _)| code).filter(is_word).unwrap_or_default().into();
        let region = headers.get("x-amz-bucket-region").and_then(|value| value.to_str().ok());
        Self { status, code, region: region.filter(|it| check_region(it).is_ok()).map(Into::into) }
    }

    pub(crate) fn is_out_of_space(&self) -> bool {
        self.status == StatusCode::INSUFFICIENT_STORAGE
            || self.code.ends_with("QuotaExceeded")
            || self.code.ends_with("StorageFull")
    }

    fn is_throttle(&self) -> bool {
        self.status == StatusCode::TOO_MANY_REQUESTS
            || self.code.starts_with("SlowDown")
            || self.code.ends_with("ThrottlingException")
    }

    fn code_and_remedy(&self) -> (Code, String) {
        let (code, remedy) = match (self.status.as_u16(), &*self.code) {
            (_, "NoSuchKey") => (Code::NotFound, "there is no such object, so check the name"),
            (_, "NoSuchBucket") => (Code::NotReady, "create the bucket, or correct its name"),
            _ if self.is_out_of_space() => {
                (Code::ResourceExhausted, "remove objects from the bucket, or raise its quota")
            }
            (300..=399, _) | (_, "AuthorizationHeaderMalformed") => {
                let region = self.region.as_deref().unwrap_or("the bucket's region");
                return (
                    Code::InvalidArgument,
                    format!("set AWS_REGION to {region}, and check the endpoint"),
                );
            }
            (_, "RequestTimeTooSkewed") => (Code::PermissionDenied, "correct this machine's clock"),
            (401 | 403, _) | (_, "ExpiredToken" | "InvalidToken") => (
                Code::PermissionDenied,
                "check the credentials in the AWS_* variables, and that they may list, read and \
                 write this bucket",
            ),
            _ if self.is_throttle() => (Code::Busy, "retry later, or send fewer requests"),
            (_, "RequestTimeout") => (Code::Timeout, "check the network, and retry"),
            (_, "NoSuchUpload") => (
                Code::DeviceError,
                "the upload has ended or was aborted, so write the object again",
            ),
            (400 | 409 | 413, _) => {
                (Code::InvalidArgument, "check the name and the server's limits")
            }
            (404 | 405, _) => {
                (Code::DeviceError, "check that the endpoint is that of an S3 server")
            }
            _ => (Code::DeviceError, "check the server's log, and retry"),
        };
        (code, remedy.into())
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let reason = self.status.canonical_reason().filter(|_| self.code.is_empty());
        write!(f, "{} {}", self.status.as_u16(), reason.unwrap_or(&self.code))
    }
}

impl Fault {
    /// Whether the server or the way to it failed, and not just this request.
    pub(crate) fn is_outage(&self) -> bool {
        match self {
            Self::Network(_) | Self::Silent(_) | Self::Slow => true,
            Self::Refused(refusal) => {
                let is_transient = refusal.is_throttle() || refusal.code == "RequestTimeout";
                is_transient || refusal.status.is_server_error() && !refusal.is_out_of_space()
            }
            _ => false,
        }
    }

    pub(crate) fn has_status(&self, status: StatusCode) -> bool {
        matches!(self, Self::Refused(refusal) if refusal.status == status)
    }

    pub(crate) fn is_no_such_key(&self) -> bool {
        matches!(self, Self::Refused(refusal) if refusal.code == "NoSuchKey")
    }

    pub(crate) fn into_error(self, server: &str) -> Error {
        match self {
            Self::Refused(refusal) => {
                let (code, remedy) = refusal.code_and_remedy();
                code.error(format!("{server} answered {refusal}; {remedy}"))
            }
            Self::Network(cause) => {
                let remedy = if cause.contains("CaUsedAsEndEntity") {
                    "give the server a certificate that has CA:FALSE"
                } else if cause.contains("certificate") {
                    "check the endpoint, and name its authority's PEM file in AWS_CA_BUNDLE"
                } else {
                    "check the endpoint, the network and the server"
                };
                Code::DeviceError
                    .error(format!("the connection to {server} failed: {cause}; {remedy}"))
            }
            Self::Silent(time) => Code::Timeout.error(format!(
                "{server} was silent for {time:?}; check the network and the server, or if you \
                 have an `s3` config, raise its `timeout_seconds`"
            )),
            Self::Slow => Code::Timeout.error(format!(
                "{server} is too slow; check the network and the server, or if you have an `s3` \
                 config, lower its `min_bytes_per_second`"
            )),
            Self::NoCredentials(cause) => {
                let cause = match cause.as_deref() {
                    Some(Self::Refused(refusal)) => {
                        format!(", as their service answered {refusal}")
                    }
                    Some(_) => ", as their service gave no usable answer".into(),
                    None => String::new(),
                };
                Code::PermissionDenied.error(format!(
                    "found no credentials for S3{cause}; set AWS_ACCESS_KEY_ID and \
                     AWS_SECRET_ACCESS_KEY, check this machine's or pod's role, or for a public \
                     bucket set AWS_SKIP_SIGNATURE=true"
                ))
            }
            Self::Replaced => Code::Busy
                .error("the object was replaced or removed while it was being read; start again"),
            Self::UnusableKey => Code::Unsupported.error(
                "a key here has a control character, or a part between slashes that is empty, `.` \
                 or `..`; remove that object, or list a longer prefix",
            ),
            Self::BadReply => Code::DeviceError.error(format!(
                "{server} sent a reply that is incomplete or is not S3's; check the endpoint, and \
                 any proxy on the way"
            )),
        }
    }
}

/// The library's text quotes the server's reply, so it is dropped.
impl From<object_store::Error> for Fault {
    fn from(error: object_store::Error) -> Self {
        match error {
            object_store::Error::InvalidPath { .. } => Self::UnusableKey,
            _ => Self::BadReply,
        }
    }
}
