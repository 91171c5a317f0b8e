//! The settings of the `s3` resource. None is a secret, because `tutti check` prints them all.

use std::time::Duration;

use reqwest::Url;
use serde::{Deserialize, Serialize};
use tutti_sdk::Result;
use tutti_sdk::config::{ByteSize, Check};

use crate::name::{check_bucket, parse_key};

#[derive(Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Config {
    /// If set, names are keys of this bucket. Otherwise each name starts with its bucket.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) bucket: Option<String>,
    /// What every key starts with. After the check it is empty or ends with `/`.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(crate) prefix: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) endpoint: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) region: Option<String>,
    pub(crate) read_only: bool,
    timeout_seconds: f64,
    pub(crate) min_bytes_per_second: ByteSize,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            bucket: None,
            prefix: String::new(),
            endpoint: None,
            region: None,
            read_only: false,
            timeout_seconds: 5.0,
            min_bytes_per_second: ByteSize(128 << 10),
        }
    }
}

impl Config {
    pub(crate) fn check(&mut self, check: &Check) -> Result<()> {
        let at = |key| move |cause| check.invalid(key, cause);
        self.bucket.as_deref().map(check_bucket).transpose().map_err(at("bucket"))?;
        self.endpoint.as_deref().map(parse_endpoint).transpose().map_err(at("endpoint"))?;
        self.region.as_deref().map(check_region).transpose().map_err(at("region"))?;
        if !self.prefix.is_empty() {
            if self.bucket.is_none() {
                return Err(check.invalid("prefix", "has no bucket to apply to; set `bucket` too"));
            }
            let folder = self.prefix.strip_suffix('/').unwrap_or(&self.prefix);
            self.prefix = format!("{}/", parse_key(folder).map_err(at("prefix"))?);
        }
        if !(0.01..=3600.0).contains(&self.timeout_seconds) {
            return Err(check.invalid("timeout_seconds", "write a number from 0.01 to 3600"));
        }
        if self.min_bytes_per_second.0 == 0 {
            let remedy = "must be above 0; write a size such as `128KiB`";
            return Err(check.invalid("min_bytes_per_second", remedy));
        }
        Ok(())
    }

    pub(crate) fn timeout(&self) -> Duration {
        Duration::from_secs_f64(self.timeout_seconds)
    }
}

/// The error never quotes `text`, which may hold a password.
pub(crate) fn parse_endpoint(text: &str) -> Result<Url, &'static str> {
    let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    let url = url.ok_or("is not an HTTP URL; write one such as `https://s3.example.com:9000`")?;
    if text.contains(['@', '?', '#']) {
        return Err("has a user, a password, a query or a fragment; leave that out, and put the \
                    keys in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY");
    }
    Ok(url)
}

pub(crate) fn check_region(text: &str) -> Result<(), &'static str> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    let is_valid = (1..=64).contains(&text.len()) && text.bytes().all(is_allowed);
    is_valid.then_some(()).ok_or("is not the name of a region; write one such as `us-east-1`")
}
