//! [`Bucket`]: where one store's objects are, what they are called, and how they are removed.

use std::hash::Hasher;
use std::time::Duration;

use siphasher::sip128::{Hasher128, SipHasher24};
use tutti::{Code, ObjectInfo, Result, Spec, SpecEntry, StorageRuntime};
use tutti_os::parallel;

use crate::format::object::VERSION;
use crate::format::remote_record::URL_BYTES_MAX;

const REMOVAL_THREADS: usize = 32;
/// A sweep lists at least this many objects, if the bucket has them.
pub(super) const SWEEP_OBJECTS: usize = 500;
/// A sweep starts with the names that share this many digits, which are 1/1,048,576 of all.
const SWEEP_DIGITS_MAX: usize = 5;

/// The hash of a namespace and a key, which names the object that starts with that key.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct ObjectId(u128);

/// The objects that the stores of one name keep under a URL.
pub struct Bucket {
    runtime: StorageRuntime,
    url: String,
    /// What the URI of each of its objects starts with.
    root: String,
}

impl ObjectId {
    pub(super) fn of(namespace: &str, key: &[u8]) -> Self {
        let mut hasher = SipHasher24::new();
        for bytes in [&(namespace.len() as u64).to_le_bytes(), namespace.as_bytes(), key] {
            hasher.write(bytes);
        }
        Self(u128::from_le_bytes(hasher.finish128().as_bytes()))
    }
}

fn namespace_suffix(namespace: &str) -> String {
    format!(".{:016x}", ObjectId::of(namespace, &[]).0 as u64)
}

impl Bucket {
    /// Returns `text` as `s3://bucket` or `s3://bucket/prefix`. `what` names it in errors.
    pub fn parse_url(what: &str, text: &str) -> Result<String> {
        let refuse = |cause: &str| {
            // The text is not shown, as it may have a password.
            Err(Code::InvalidArgument.error(format!("{what} {cause}; write s3://bucket/prefix")))
        };
        let text = text.trim().trim_end_matches('/');
        let Some((_, path)) = text.split_once("://").filter(|it| it.0.eq_ignore_ascii_case("s3"))
        else {
            return refuse("is not the URL of a bucket");
        };
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
        if !path.bytes().take_while(|&byte| byte != b'/').all(is_plain) {
            return refuse(
                "has more than a bucket's name, and keys and endpoints go in AWS_* variables",
            );
        }
        // Some servers take a backslash for a slash.
        let is_unsafe = |it: char| it.is_control() || it == '\\';
        if path.split('/').any(|it| ["", ".", ".."].contains(&it) || it.contains(is_unsafe)) {
            return refuse(
                "has a part that is empty, `.` or `..`, or has a backslash or a control character",
            );
        }
        if text.len() > URL_BYTES_MAX {
            return refuse(&format!("is longer than {URL_BYTES_MAX} bytes"));
        }
        Ok(format!("s3://{path}"))
    }

    /// It makes no request. The credentials, region and endpoint come from the environment.
    pub fn open(url: &str, name: &str) -> Result<Self> {
        let (url, entry) = (Self::parse_url("`remote`", url)?, || SpecEntry::new("remote", "s3"));
        let backend = ["resource", "resolver", "datapath"].into_iter();
        let spec = Spec::new()
            .resource(entry())
            .resolver(entry().set("scheme", "s3"))
            .datapath(entry())
            .backend(backend.fold(entry(), |backend, key| backend.set(key, "remote")));
        let runtime = StorageRuntime::new(&spec).map_err(|error| error.context("`remote`"))?;
        Ok(Self { runtime, root: format!("{url}/{name}.v{VERSION}/"), url })
    }

    pub(crate) fn url(&self) -> &str {
        &self.url
    }

    /// The key's hash comes first, so that requests spread evenly over the bucket's partitions.
    fn uri(&self, namespace: &str, key: &[u8]) -> String {
        let ObjectId(id) = ObjectId::of(namespace, key);
        format!("{}{id:032x}{}", self.root, namespace_suffix(namespace))
    }

    /// Returns the object's whole size, or `None` if there is no such object.
    pub(super) fn read(
        &self,
        (namespace, key): (&str, &[u8]),
        offset: u64,
        into: &mut [u8],
    ) -> Result<Option<u64>> {
        match self.runtime.read_object(&self.uri(namespace, key), offset, into) {
            Err(error) if error.code() == Code::NotFound => Ok(None),
            size => size.map(Some),
        }
    }

    pub(super) fn write(&self, (namespace, key): (&str, &[u8]), bytes: &[u8]) -> Result<()> {
        self.runtime.write_object(&self.uri(namespace, key), bytes)
    }

    pub(super) fn remove_object(&self, (namespace, key): (&str, &[u8])) -> Result<()> {
        self.runtime.remove(&self.uri(namespace, key))
    }

    /// The objects whose hashes start with `digits`. Any that a store did not name is left out.
    fn list(&self, digits: &str) -> Result<Vec<ObjectInfo>> {
        let is_hex = |text: &str, digits| {
            text.len() == digits && text.bytes().all(|byte| byte.is_ascii_hexdigit())
        };
        let is_ours = |object: &ObjectInfo| {
            let name = object.uri.strip_prefix(&self.root).and_then(|name| name.split_once('.'));
            name.is_some_and(|(key, namespace)| is_hex(key, 32) && is_hex(namespace, 16))
        };
        let objects = self.runtime.list(&format!("{}{digits}", self.root))?;
        Ok(objects.into_iter().filter(is_ours).collect())
    }

    fn remove(&self, objects: &[ObjectInfo]) -> Result<()> {
        // Each round is short, so that a bucket which has gone costs one time-out.
        objects.chunks(4 * REMOVAL_THREADS).try_for_each(|round| {
            let remove = |at: usize| self.runtime.remove(&round[at].uri);
            parallel::map(round.len(), REMOVAL_THREADS, remove).into_iter().collect()
        })
    }

    /// Removes the objects of one namespace or of all, and returns their count and bytes.
    pub fn clear(&self, namespace: Option<&str>) -> Result<(u64, u64)> {
        let suffix = namespace.map(namespace_suffix).unwrap_or_default();
        let (mut count, mut bytes) = (0, 0);
        // A large bucket is listed in parts, to bound the memory.
        let digits = if self.list("000")?.len() > 100 { 3 } else { 1 };
        for part in 0..1 << (4 * digits) {
            let mut objects = self.list(&format!("{part:0digits$x}"))?;
            objects.retain(|object| object.uri.ends_with(&suffix));
            self.remove(&objects)?;
            count += objects.len() as u64;
            bytes += objects.iter().map(|object| object.size).sum::<u64>();
        }
        Ok((count, bytes))
    }

    /// Removes the objects that are older than `age`, from a random part of the bucket. It returns how
    /// long it would have had to wait for one.
    pub(super) fn sweep(&self, age: Duration) -> Result<Duration> {
        let (digits, mut objects) = (format!("{:016x}", tutti_os::random()?), Vec::new());
        for count in (0..=SWEEP_DIGITS_MAX).rev() {
            objects = self.list(&digits[..count])?;
            if objects.len() >= SWEEP_OBJECTS {
                break;
            }
        }
        let age_of = |object: &ObjectInfo| object.modified?.elapsed().ok();
        let oldest = objects.iter().filter_map(age_of).max().unwrap_or_default();
        objects.retain(|object| age_of(object).is_some_and(|own| own > age));
        self.remove(&objects).map(|()| age.saturating_sub(oldest))
    }
}

#[test]
fn a_url_is_read_as_people_type_it() {
    for text in ["s3://bucket/a b/c", " S3://bucket/a b/c/\r\n"] {
        assert_eq!(Bucket::parse_url("it", text).unwrap(), "s3://bucket/a b/c");
    }
    for text in ["", "bucket", "s3://", "s3:///a", "http://b", "s3://k:secret@b", "s3://b/../c"] {
        let error = Bucket::parse_url("it", text).unwrap_err();
        assert!(error.code() == Code::InvalidArgument && !error.message().contains("secret"));
    }
}
