//! Datapaths open the objects that a resolver finds, and read and write their bytes.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::abi::panic::catch_panic;
use crate::buffer::{Buffer, Destination, Source};
use crate::capability::{Capability, Limits, unimplemented};
use crate::config::Check;
use crate::device::{DeviceBatch, Enqueued, Mapping};
use crate::{contract::BackendContext, error::Result, parcel::Parcel};
use crate::{queue::Queue, request::Request};

/// Moves bytes between objects and host memory. The host copies GPU memory to and from host memory
/// for it (*staging*), so a datapath needs no GPU code.
///
/// The simplest datapath implements [`open`](Self::open) and a [`Target`] with blocking reads and
/// writes. One that keeps many transfers in flight also implements [`queue`](Self::queue).
///
/// Every hook is called from any thread, several at once.
pub trait DataPath: Send + Sync + 'static {
    /// An open object.
    type Target: Target;

    /// The datapath's capabilities, out of [`Capability::READ`], [`Capability::WRITE`],
    /// [`Capability::RESIZE`], [`Capability::DISCARD`], [`Capability::DURABLE`],
    /// [`Capability::WRITE_THROUGH`], [`Capability::MAPPED`] and [`Capability::DEVICE_MEMORY`].
    /// Called once.
    fn capabilities(&self) -> &[Capability] {
        &[Capability::READ, Capability::WRITE]
    }

    /// How the host should spread work over this datapath. Called once.
    fn limits(&self) -> Limits {
        Limits::default()
    }

    /// Opens the object that `payload` describes, which a resolver made. May block.
    fn open(&self, payload: Parcel) -> Result<Self::Target>;

    /// Makes a queue. At most [`Limits::queues`] exist at once. May block.
    ///
    /// The default queue calls [`Target::read`] and [`Target::write`], one request at a time.
    fn queue(&self) -> Result<Box<dyn Queue<Self::Target>>> {
        Ok(Box::new(BlockingQueue))
    }

    /// Puts transfers of GPU memory on a CUDA stream, without waiting for them. Called on the
    /// submitting thread, with the GPU's context current. If it fails, it must leave no part of the
    /// batch on the stream. It may block inside CUDA while the stream is full.
    ///
    /// The host still stages requests that are unaligned, checksummed, background or prepared.
    fn enqueue(&self, batch: DeviceBatch<'_, Self::Target>) -> Result<Box<dyn Enqueued>> {
        let _ = batch;
        Err(unimplemented("enqueue"))
    }

    /// Releases whatever was pinned or mapped for the [`Region`](crate::Region) `id`. No request
    /// uses that region, and it is about to be freed. This datapath may never have seen the id.
    fn forget_region(&self, id: u64) {
        let _ = id;
    }

    /// A snapshot for the runtime's statistics. Must not wait for I/O.
    fn diagnostics(&self) -> Diagnostics {
        Diagnostics::default()
    }
}

/// An open object, owned by the host, which drops it after its last request.
///
/// Every hook is called from any thread, several at once, and may block. The host checks ranges
/// against the last [`size`](Self::size) that it saw. If another handle can shrink the object,
/// check them again, and fail with [`Code::OutOfRange`](crate::Code::OutOfRange).
pub trait Target: Send + Sync + 'static {
    /// The current size in bytes.
    fn size(&self) -> Result<u64>;

    /// Fills all of `into` from `offset`, or fails. Bytes never written read as zeros.
    ///
    /// Only the default queue calls this.
    fn read(&self, offset: u64, into: Destination<'_>) -> Result<()> {
        let _ = (offset, into);
        Err(unimplemented("read"))
    }

    /// Stores all of `from` at `offset`, or fails. Concurrent writes to other bytes must survive.
    ///
    /// Only the default queue calls this.
    fn write(&self, offset: u64, from: Source<'_>) -> Result<()> {
        let _ = (offset, from);
        Err(unimplemented("write"))
    }

    /// Changes the size. Added bytes read as zeros. No request is in flight on this target.
    fn resize(&self, size: u64) -> Result<()> {
        let _ = size;
        Err(unimplemented("resize"))
    }

    /// Makes a range read as zeros, and frees its space where possible. `length` is not 0.
    fn discard(&self, offset: u64, length: u64) -> Result<()> {
        let _ = (offset, length);
        Err(unimplemented("discard"))
    }

    /// Makes the object's creation and every change completed so far durable.
    fn flush(&self) -> Result<()> {
        Ok(())
    }

    /// Maps the object's bytes, at the same address for all its handles. The host may keep the
    /// mapping indefinitely, but drops an idle one before it calls [`resize`](Self::resize).
    fn map(&self) -> Result<Mapping> {
        Err(unimplemented("map"))
    }
}

/// The default queue: each request is one blocking call on its target.
struct BlockingQueue;

impl<T: Target> Queue<T> for BlockingQueue {
    fn submit(&mut self, request: Request<T>) {
        let (target, offset) = (request.target(), request.offset());
        let result = catch_panic(|| match request.buffer() {
            Buffer::Read(into) => target.read(offset, into),
            Buffer::Write(from) => target.write(offset, from),
        });
        request.complete(result);
    }
}

/// Makes a [`DataPath`] from an entry of `storage.datapaths`.
pub trait DataPathFactory: DataPath + Sized {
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

    /// Builds the datapath, ready for use. `view` comes from
    /// [`Resource::view`](crate::Resource::view).
    ///
    /// Called on the thread that builds the runtime. May block.
    fn build(config: Self::Config, view: Parcel, backend: &BackendContext) -> Result<Self>;
}

/// What a datapath reports about itself. Start from the default.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Diagnostics {
    /// How bytes move, such as `io_uring`.
    pub engine: String,
    /// A message for each fallback to a slower method, with its cause and remedy.
    pub fallbacks: Vec<String>,
    /// Counters since the datapath was built. Put the unit in each name.
    pub counters: BTreeMap<String, u64>,
    /// The drives that the datapath uses, in the order in which its resource lists them.
    pub drives: Vec<DriveCounts>,
}

/// The I/O that one drive has done for a backend since the backend was built.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct DriveCounts {
    /// The drive's block device, or the directory that holds its objects. Stores keep their lock
    /// files in that directory, so it must be the same for every process and plugin version.
    pub path: String,
    /// How many reads and writes have completed.
    pub commands: u64,
    /// How many bytes those commands transferred.
    pub bytes: u64,
}

impl DriveCounts {
    /// The counts of the drive at `path`.
    pub fn new(path: String, commands: u64, bytes: u64) -> Self {
        Self { path, commands, bytes }
    }
}
