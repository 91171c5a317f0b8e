//! Turns an object's name into a bucket and a key, and back.

use object_store::path::Path;
use tutti_sdk::{Code, Result};

use crate::config::Config;

/// S3's own limit.
const KEY_BYTES_MAX: usize = 1024;

/// The bucket that a name, or the start of one, refers to, and the rest of it as a key.
pub(crate) fn split<'a>(config: &'a Config, name: &'a str) -> Result<(&'a str, String)> {
    if let Some(bucket) = &config.bucket {
        return Ok((bucket, format!("{}{name}", config.prefix)));
    }
    let (bucket, key) = name.split_once('/').unwrap_or((name, ""));
    check_bucket(bucket).map_err(|cause| Code::InvalidArgument.error(cause))?;
    Ok((bucket, key.into()))
}

/// The inverse of [`split`], for a key that starts with the config's prefix.
pub(crate) fn join(config: &Config, bucket: &str, key: &str) -> String {
    match config.bucket {
        Some(_) => key[config.prefix.len()..].into(),
        None => format!("{bucket}/{key}"),
    }
}

/// Allows what any S3 server does, and nothing that has a meaning in a URL.
pub(crate) fn check_bucket(bucket: &str) -> Result<(), &'static str> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    let starts_well = bucket.starts_with(|first: char| first.is_ascii_alphanumeric());
    (starts_well && bucket.len() <= 255 && bucket.bytes().all(is_allowed)).then_some(()).ok_or(
        "the bucket's name is missing or invalid; write one of letters, digits, `-` and `.`, as in \
         `s3://my-bucket/key`",
    )
}

/// Refuses a key that a URL or `object_store` would turn into another key.
pub(crate) fn parse_key(key: &str) -> Result<Path, &'static str> {
    if key.is_empty() {
        return Err("this names a bucket and no object; add a key, as in `s3://my-bucket/key`");
    }
    if key.ends_with('/') {
        return Err("this names a folder and no object; add the object's name after the slash");
    }
    if key.len() > KEY_BYTES_MAX {
        return Err("the key has over 1024 bytes; shorten it");
    }
    Path::parse(key).ok().filter(|path| path.as_ref() == key).ok_or(
        "the key has a control character, or a part between slashes that is empty, `.` or `..`; \
         remove it",
    )
}
