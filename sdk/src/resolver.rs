//! Resolvers find, create, list, rename and remove objects by name.

use std::time::SystemTime;

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::capability::{Capability, file_footprint, unimplemented};
use crate::maintenance::{Health, Maintenance, Progress};
use crate::{config::Check, contract::BackendContext, error::Result, parcel::Parcel};

/// Manages a backend's names. A *name* is the text after `://`, exactly as the user wrote it.
///
/// Every hook is called from the user's threads, several at once, and may block. The host puts the
/// URI in front of error messages. Names are untrusted: none may reach outside the resource.
pub trait Resolver: Send + Sync + 'static {
    /// The resolver's capabilities, out of [`Capability::CREATE`], [`Capability::WHOLE_OBJECTS`],
    /// [`Capability::RENAME`], [`Capability::LIST`], [`Capability::HEALTH`], [`Capability::SCRUB`]
    /// and [`Capability::REBUILD`]. Called once.
    fn capabilities(&self) -> &[Capability] {
        &[]
    }

    /// Finds an object. An unknown name is [`Code::NotFound`](crate::Code::NotFound).
    fn resolve(&self, name: &str) -> Result<Resolved>;

    /// Makes an object of `size` bytes, all zero. If the name is taken, fails with
    /// [`Code::AlreadyExists`](crate::Code::AlreadyExists). A failure must leave nothing behind.
    fn create(&self, name: &str, size: u64) -> Result<Resolved> {
        let _ = (name, size);
        Err(unimplemented("create"))
    }

    /// Reads from `offset` until `into` is full or the object ends, and returns the object's whole
    /// size. The size and the bytes must all be those of one version of the object.
    ///
    /// Only an unknown name is [`Code::NotFound`](crate::Code::NotFound). A host built with SDK 1.0
    /// never calls this.
    fn read_object(&self, name: &str, offset: u64, into: &mut [u8]) -> Result<u64> {
        let _ = (name, offset, into);
        Err(unimplemented("read_object"))
    }

    /// Durably stores `bytes` as the object `name`, atomically replacing any object there.
    ///
    /// After a failure the name has its old object or the new one. Targets that are open on the old
    /// one give its bytes or fail. A host built with SDK 1.0 never calls this.
    fn write_object(&self, name: &str, bytes: &[u8]) -> Result<()> {
        let _ = (name, bytes);
        Err(unimplemented("write_object"))
    }

    /// Like [`write_object`](Self::write_object), with the bytes that `source` gives until it ends.
    /// `size` is how many the caller expects. If `source` fails, return its error and store nothing.
    ///
    /// The default gathers all the bytes in memory, so implement this if objects can be large.
    fn write_object_from(
        &self,
        name: &str,
        size: Option<u64>,
        source: &mut ObjectSource<'_>,
    ) -> Result<()> {
        let _ = size;
        let (mut bytes, mut piece) = (Vec::new(), vec![0; 1 << 20]);
        loop {
            match source(&mut piece)? {
                0 => return self.write_object(name, &bytes),
                length => bytes.extend_from_slice(&piece[..length]),
            }
        }
    }

    /// Removes a name. Targets that are open on the object keep working.
    ///
    /// Without [`Capability::CREATE`], those targets may fail, and an unknown name need not.
    fn remove(&self, name: &str) -> Result<()> {
        let _ = name;
        Err(unimplemented("remove"))
    }

    /// Like [`remove`](Self::remove), with the same errors, but a power cut may bring the object
    /// back, whole or empty. The default calls `remove`.
    ///
    /// Implement this if `remove` waits for a sync, because a full store calls it for each segment
    /// that it evicts. A host built with SDK 1.0 never calls it.
    fn remove_unsynced(&self, name: &str) -> Result<()> {
        self.remove(name)
    }

    /// Moves an object to the name `to`, atomically replacing any object there.
    fn rename(&self, from: &str, to: &str) -> Result<()> {
        let _ = (from, to);
        Err(unimplemented("rename"))
    }

    /// The objects whose names start with `prefix`, in any order. List an unreadable object with
    /// size 0, because callers assume that a name which is not listed is free.
    fn list(&self, prefix: &str) -> Result<Vec<Entry>> {
        let _ = prefix;
        Err(unimplemented("list"))
    }

    /// The most drive space that an object of `size` bytes can take, including copies, parity and
    /// metadata, however it is written. A store relies on this to stay within its capacity. It must
    /// do no I/O, and must not decrease as `size` grows. The default suits one plain file.
    fn footprint(&self, size: u64) -> u64 {
        file_footprint(size)
    }

    /// Examines the drives and objects, and changes nothing.
    fn health(&self) -> Result<Health> {
        Err(unimplemented("health"))
    }

    /// Does about one second's work on `task`, and updates `progress`.
    ///
    /// The host calls this until `progress.finished` is set, but may stop after any call. Other I/O
    /// continues meanwhile. Persist enough state for a later run to resume.
    fn maintain(&self, task: &Maintenance, progress: &mut Progress) -> Result<()> {
        let _ = (task, progress);
        Err(unimplemented("maintain"))
    }
}

/// Gives an object's bytes in order. Each call fills the start of a buffer that is not empty, and
/// returns how many bytes that was, or 0 at the end. It may block.
pub type ObjectSource<'a> = dyn FnMut(&mut [u8]) -> Result<usize> + 'a;

/// Makes a [`Resolver`] from an entry of `storage.resolvers`.
pub trait ResolverFactory: Resolver + Sized {
    /// The entry's `type`.
    const TYPE: &'static str;

    /// The entry's `config`. See [`config`](crate::config).
    type Config: Serialize + DeserializeOwned;

    /// Validates the config and fills in derived values. Must touch no hardware.
    ///
    /// Called on any thread, any number of times, and always before [`build`](Self::build).
    fn check(config: &mut Self::Config, check: &mut Check) -> Result<()> {
        let _ = (config, check);
        Ok(())
    }

    /// Builds the resolver. `view` comes from [`Resource::view`](crate::Resource::view).
    ///
    /// Called on the thread that builds the runtime, before the backend's datapath is made.
    /// May block.
    fn build(config: Self::Config, view: Parcel, backend: &BackendContext) -> Result<Self>;
}

/// An object that was found or made, on its way to [`DataPath::open`](crate::DataPath::open).
pub struct Resolved {
    pub(crate) payload: Parcel,
    pub(crate) long_name: Option<String>,
}

impl Resolved {
    /// The datapath receives only `payload`, so put any lock or lease on the object in it.
    pub fn new(payload: Parcel) -> Self {
        Self { payload, long_name: None }
    }

    /// Adds the object's long name, which includes its location, if the backend has two forms.
    #[must_use]
    pub fn with_long_name(mut self, name: impl Into<String>) -> Self {
        self.long_name = Some(name.into());
        self
    }
}

/// One object in a listing.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Entry {
    /// A name that [`Resolver::resolve`] accepts.
    pub name: String,
    /// The size in bytes.
    pub size: u64,
    /// When the object was last written, by the storage's clock, if the backend knows.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub modified: Option<SystemTime>,
}

impl Entry {
    /// An entry for the object `name` of `size` bytes.
    pub fn new(name: impl Into<String>, size: u64) -> Self {
        Self { name: name.into(), size, modified: None }
    }

    /// Adds when the object was last written. A time before 1970 counts as 1970. Since SDK 1.1.
    #[must_use]
    pub fn with_modified(mut self, time: SystemTime) -> Self {
        self.modified = Some(time.max(SystemTime::UNIX_EPOCH));
        self
    }
}

#[test]
fn a_stream_is_gathered_for_a_resolver_that_writes_only_slices() {
    struct Slices(std::sync::Mutex<Vec<Vec<u8>>>);
    impl Resolver for Slices {
        fn resolve(&self, _: &str) -> Result<Resolved> {
            Err(unimplemented("resolve"))
        }
        fn write_object(&self, _: &str, bytes: &[u8]) -> Result<()> {
            self.0.lock().unwrap().push(bytes.into());
            Ok(())
        }
    }
    let resolver = Slices(Default::default());
    for end in [Ok(0), Err(unimplemented("source"))] {
        let mut bytes = b"abc".iter();
        let mut source = |into: &mut [u8]| {
            let Some(&byte) = bytes.next() else { return end.clone() };
            into[0] = byte;
            Ok(1)
        };
        assert_eq!(resolver.write_object_from("a", None, &mut source), end.map(drop));
    }
    assert_eq!(*resolver.0.lock().unwrap(), [b"abc"]);
}
