//! Every type that crosses the boundary. Changing or reordering anything here breaks the ABI.
//!
//! Each `Raw` trait mirrors a safe trait, which documents its methods. Where a method's comment
//! names a message type, its string holds that type as JSON. For a plugin whose SDK predates a
//! method, the host runs the default body.
#![allow(missing_docs, non_local_definitions, unsafe_code, clippy::undocumented_unsafe_blocks)]

use std::sync::atomic::AtomicBool;

use abi_stable::library::RootModule;
use abi_stable::sabi_types::{RMut, VersionStrings};
use abi_stable::std_types::{RArc, RBox, ROption, RResult, RSlice, RSliceMut, RStr, RString, RVec};
use abi_stable::{StableAbi, declare_root_module_statics, package_version_strings, sabi_trait};

use super::private::PrivateValue;
use crate::error::{Code, Error, Result};
use crate::{buffer::Direction, capability::file_footprint};

pub type RawResult<T> = RResult<T, RawError>;
pub type PluginBox = RawPlugin_TO<'static, RBox<()>>;
pub type ResourceBox = RawResource_TO<'static, RBox<()>>;
pub type ResolverBox = RawResolver_TO<'static, RBox<()>>;
pub type DataPathBox = RawDataPath_TO<'static, RBox<()>>;
pub type TargetBox = RawTarget_TO<'static, RBox<()>>;
pub type MappingBox = RawMapping_TO<'static, RBox<()>>;
pub type EnqueuedBox = RawEnqueued_TO<'static, RBox<()>>;
pub type SourceRef<'a> = RawSource_TO<'a, RMut<'a, ()>>;
pub type QueueBox = RawQueue_TO<'static, RBox<()>>;

/// What a plugin file exports.
#[repr(C)]
#[derive(StableAbi)]
#[sabi(kind(Prefix(prefix_ref = RootRef)))]
#[sabi(missing_field(option))]
pub struct Root {
    #[sabi(last_prefix_field)]
    pub plugin: extern "C" fn(Logger) -> RawResult<PluginBox>,
}

impl RootModule for RootRef {
    declare_root_module_statics! {RootRef}
    const BASE_NAME: &'static str = "tutti_plugin";
    const NAME: &'static str = "tutti_plugin";
    const VERSION_STRINGS: VersionStrings = package_version_strings!();
}

/// The host's log sink. Levels run from 1 (error) to 5 (trace).
#[repr(C)]
#[derive(StableAbi, Clone, Copy)]
pub struct Logger {
    pub enabled: extern "C" fn(level: u8) -> bool,
    pub log: extern "C" fn(level: u8, target: RStr<'_>, message: RStr<'_>),
}

#[sabi_trait]
pub trait RawPlugin: Send + Sync {
    /// Returns a [`Manifest`](crate::abi::message::Manifest).
    fn manifest(&self) -> RawResult<RString>;
    /// Takes a [`Component`](crate::abi::message::Component), and returns
    /// [`Checked`](crate::abi::message::Checked).
    fn check(&self, component: RStr<'_>) -> RawResult<RString>;
    /// Each `create_` takes an [`Order`](crate::abi::message::Order).
    fn create_resource(&self, order: RStr<'_>) -> RawResult<ResourceBox>;
    fn create_resolver(&self, order: RStr<'_>, view: RawParcel) -> RawResult<ResolverBox>;
    #[sabi(last_prefix_field)]
    fn create_datapath(&self, order: RStr<'_>, view: RawParcel) -> RawResult<DataPathBox>;
}

#[sabi_trait]
pub trait RawResource: Send + Sync {
    fn resolver_view(&self) -> RawResult<RawParcel>;
    fn datapath_view(&self) -> RawResult<RawParcel>;
    #[sabi(last_prefix_field)]
    fn shutdown(&mut self) -> RawResult<()>;
    /// A flag that is set permanently once the grant is lost.
    fn revoked(&self) -> RArc<AtomicBool> {
        RArc::default()
    }
    /// Fails with the cause once `revoked` is set.
    fn check_grant(&self) -> RawResult<()> {
        RResult::ROk(())
    }
}

#[sabi_trait]
pub trait RawResolver: Send + Sync {
    /// Returns a [`Description`](crate::abi::message::Description).
    fn describe(&self) -> RawResult<RString>;
    fn resolve(&self, name: RStr<'_>) -> RawResult<RawResolved>;
    fn create(&self, name: RStr<'_>, size: u64) -> RawResult<RawResolved>;
    fn remove(&self, name: RStr<'_>) -> RawResult<()>;
    fn rename(&self, from: RStr<'_>, to: RStr<'_>) -> RawResult<()>;
    /// Returns a list of [`Entry`](crate::Entry).
    #[sabi(last_prefix_field)]
    fn list(&self, prefix: RStr<'_>) -> RawResult<RString>;
    /// Returns a [`Health`](crate::Health).
    fn health(&self) -> RawResult<RString> {
        RResult::RErr(Code::Unsupported.error("the plugin has no `health`").into())
    }
    /// Takes a [`Maintenance`](crate::Maintenance), and updates a [`Progress`](crate::Progress).
    fn maintain(&self, _task: RStr<'_>, _progress: RStr<'_>) -> RawResult<RString> {
        RResult::RErr(Code::Unsupported.error("the plugin has no `maintain`").into())
    }
    fn footprint(&self, size: u64) -> RawResult<u64> {
        RResult::ROk(file_footprint(size))
    }
    /// Since SDK 1.1.
    fn remove_unsynced(&self, name: RStr<'_>) -> RawResult<()> {
        self.remove(name)
    }
    /// Since SDK 1.1.
    fn read_object(
        &self,
        _name: RStr<'_>,
        _offset: u64,
        _into: RSliceMut<'_, u8>,
    ) -> RawResult<u64> {
        RResult::RErr(Code::Unsupported.error("the plugin has no `read_object`").into())
    }
    /// Since SDK 1.1.
    fn write_object(&self, _name: RStr<'_>, _bytes: RSlice<'_, u8>) -> RawResult<()> {
        RResult::RErr(Code::Unsupported.error("the plugin has no `write_object`").into())
    }
    /// Since SDK 1.1.
    fn write_object_from(
        &self,
        _name: RStr<'_>,
        _size: ROption<u64>,
        _source: SourceRef<'_>,
    ) -> RawResult<()> {
        RResult::RErr(Code::Unsupported.error("the plugin has no `write_object_from`").into())
    }
}

/// An [`ObjectSource`](crate::ObjectSource). The host implements this trait, and plugins call it.
#[sabi_trait]
pub trait RawSource {
    #[sabi(last_prefix_field)]
    fn fill(&mut self, into: RSliceMut<'_, u8>) -> RawResult<usize>;
}

#[sabi_trait]
pub trait RawDataPath: Send + Sync {
    /// Returns a [`Description`](crate::abi::message::Description).
    fn describe(&self) -> RawResult<RString>;
    fn open(&self, payload: RawParcel) -> RawResult<TargetBox>;
    fn queue(&self) -> RawResult<QueueBox>;
    #[sabi(last_prefix_field)]
    fn forget_region(&self, id: u64) -> RawResult<()>;
    /// Returns a [`Diagnostics`](crate::Diagnostics).
    fn diagnostics(&self) -> RawResult<RString> {
        RResult::ROk("{}".into())
    }
    /// # Safety
    ///
    /// Each target must come from this datapath. The stream and its context must last as long as the
    /// process. The context must be current, and no other thread may use the stream during the call.
    /// Targets, memory and the result must stay until the stream has passed what was put on it.
    unsafe fn enqueue(
        &self,
        _stream: usize,
        _requests: RSlice<'_, RawRequest>,
    ) -> RawResult<EnqueuedBox> {
        RResult::RErr(Code::Unsupported.error("the plugin has no `enqueue`").into())
    }
}

#[sabi_trait]
pub trait RawTarget: Send + Sync {
    /// The value for [`RawRequest::target`], valid until this object is dropped.
    fn token(&self) -> usize;
    fn size(&self) -> RawResult<u64>;
    fn resize(&self, size: u64) -> RawResult<()>;
    fn discard(&self, offset: u64, length: u64) -> RawResult<()>;
    #[sabi(last_prefix_field)]
    fn flush(&self) -> RawResult<()>;
    fn map(&self) -> RawResult<MappingBox> {
        RResult::RErr(Code::Unsupported.error("the plugin has no `map`").into())
    }
}

#[sabi_trait]
pub trait RawMapping: Send + Sync {
    fn address(&self) -> usize;
    #[sabi(last_prefix_field)]
    fn length(&self) -> usize;
}

#[sabi_trait]
pub trait RawEnqueued: Send {
    #[sabi(last_prefix_field)]
    fn result(&self, index: usize) -> RawResult<()>;
}

#[sabi_trait]
pub trait RawQueue: Send {
    /// Hands over `requests`, waits up to `wait_ns` (`u64::MAX`: no limit) for a completion, and
    /// appends completions to `done`.
    ///
    /// After an error the queue is unusable. Each request that has no completion in `done` by then
    /// counts as [abandoned](RawCompletion::abandoned).
    ///
    /// # Safety
    ///
    /// Each target must come from this queue's datapath. Targets and memory must stay valid until
    /// their completion, and for ever if the request is abandoned.
    #[sabi(last_prefix_field)]
    unsafe fn progress(
        &mut self,
        requests: RSlice<'_, RawRequest>,
        wait_ns: u64,
        done: &mut RVec<RawCompletion>,
    ) -> RawResult<()>;
}

#[repr(C)]
#[derive(StableAbi, Clone, Copy, Debug)]
pub struct RawRequest {
    /// The host's id for the request, which its completion repeats.
    pub tag: u64,
    pub target: usize,
    pub offset: u64,
    pub address: usize,
    pub length: usize,
    pub region_id: u64,
    pub region_address: usize,
    pub region_length: usize,
    /// Bits other than `WRITE` are hints, which a plugin may ignore.
    pub flags: u64,
}

impl RawRequest {
    pub const WRITE: u64 = 1;
    /// See [`Region::may_pin`](crate::Region::may_pin).
    pub const MAY_PIN: u64 = 2;

    pub fn direction(&self) -> Direction {
        if self.flags & Self::WRITE == 0 { Direction::Read } else { Direction::Write }
    }
}

#[repr(C)]
#[derive(StableAbi)]
pub struct RawCompletion {
    pub tag: u64,
    pub error: ROption<RBox<RawError>>,
    /// The plugin may still touch the memory and the target, so both must be leaked.
    pub abandoned: bool,
}

impl RawCompletion {
    #[inline]
    pub(crate) fn new(tag: u64, result: Result<()>, abandoned: bool) -> Self {
        Self { tag, error: result.err().map(|error| RBox::new(error.into())).into(), abandoned }
    }
}

#[repr(C)]
#[derive(StableAbi)]
pub struct RawError {
    code: u32,
    message: RString,
}

impl From<Error> for RawError {
    fn from(error: Error) -> Self {
        Self { code: error.code() as u32, message: error.message().into() }
    }
}

impl From<RawError> for Error {
    fn from(raw: RawError) -> Self {
        Code::from_number(raw.code).unwrap_or(Code::Internal).error(raw.message.as_str())
    }
}

#[repr(C)]
#[derive(StableAbi)]
pub struct RawParcel {
    pub(crate) type_id: RStr<'static>,
    pub(crate) version: u32,
    pub(crate) json: RString,
    pub(crate) private: ROption<PrivateValue>,
}

#[repr(C)]
#[derive(StableAbi)]
pub struct RawResolved {
    pub payload: RawParcel,
    pub long_name: ROption<RString>,
}
