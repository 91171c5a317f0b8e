//! Implements the raw traits of `interface` on a plugin's components, and catches their panics.
//!
//! Generic code is compiled again in every plugin. So only what the I/O path calls is generic here,
//! and resources and resolvers are adapted as trait objects.
#![allow(unsafe_code)]

use std::sync::{Arc, atomic::AtomicBool};
use std::time::Duration;

use abi_stable::sabi_trait::TD_Opaque;
use abi_stable::std_types::{RArc, ROption, RSlice, RSliceMut, RStr, RString, RVec};

use super::interface::*;
use super::message::{Description, decode, encode};
use super::panic::{Guarded, catch_panic};
use crate::capability::{Capability, Limits};
use crate::datapath::{DataPath, Diagnostics, Target};
use crate::device::{DeviceBatch, Enqueued, Mapping};
use crate::error::{Code, Result};
use crate::parcel::Parcel;
use crate::queue::{Queue, Wait};
use crate::request::{Completions, Request};
use crate::resolver::{ObjectSource, Resolved, Resolver};
use crate::resource::{Consumer, Resource, Revoker};

/// As [`catch_panic`], but returns the form of result that crosses the ABI.
pub(crate) fn guarded<T>(call: impl FnOnce() -> Result<T>) -> RawResult<T> {
    catch_panic(call).map_err(Into::into).into()
}

pub(crate) fn raw_resource(resource: Box<dyn Resource>, revoker: Revoker) -> ResourceBox {
    let resource = Guarded::new(resource);
    ResourceBox::from_value(ResourceAdapter { resource, revoker }, TD_Opaque)
}

pub(crate) fn raw_resolver(resolver: Box<dyn Resolver>) -> ResolverBox {
    ResolverBox::from_value(Adapter(Guarded::new(resolver)), TD_Opaque)
}

pub(crate) fn raw_datapath(datapath: impl DataPath) -> DataPathBox {
    DataPathBox::from_value(Adapter(Guarded::new(datapath)), TD_Opaque)
}

fn raw_enqueued(enqueued: Box<dyn Enqueued>) -> EnqueuedBox {
    EnqueuedBox::from_value(Adapter(Guarded::new(enqueued)), TD_Opaque)
}

fn raw_mapping(mapping: Mapping) -> MappingBox {
    MappingBox::from_value(Adapter(Guarded::new(mapping)), TD_Opaque)
}

fn raw_resolved(Resolved { payload, long_name }: Resolved) -> RawResolved {
    RawResolved { payload: payload.0, long_name: long_name.map(Into::into).into() }
}

fn encode_description(capabilities: &[Capability], limits: Limits) -> Result<RString> {
    let capabilities = capabilities.iter().map(|capability| capability.name().into()).collect();
    encode(&Description { capabilities, limits })
}

/// Not generic, so that the encoder is compiled here and not in every plugin.
fn encode_diagnostics(diagnostics: &Diagnostics) -> Result<RString> {
    encode(diagnostics)
}

/// Lends the host's `source` to a plugin during `call`. A panic in it becomes an error.
pub fn with_raw_source<T>(
    source: &mut ObjectSource<'_>,
    call: impl FnOnce(SourceRef<'_>) -> T,
) -> T {
    call(SourceRef::from_ptr(&mut SourceAdapter(source), TD_Opaque))
}

struct SourceAdapter<'a, 'b>(&'a mut ObjectSource<'b>);

impl RawSource for SourceAdapter<'_, '_> {
    fn fill(&mut self, into: RSliceMut<'_, u8>) -> RawResult<usize> {
        guarded(|| (self.0)(into.into_mut_slice()))
    }
}

struct Adapter<T>(Guarded<T>);

struct ResourceAdapter {
    resource: Guarded<Box<dyn Resource>>,
    revoker: Revoker,
}

impl RawResource for ResourceAdapter {
    fn resolver_view(&self) -> RawResult<RawParcel> {
        guarded(|| Ok(self.resource.view(Consumer::Resolver)?.0))
    }

    fn datapath_view(&self) -> RawResult<RawParcel> {
        guarded(|| Ok(self.resource.view(Consumer::DataPath)?.0))
    }

    fn shutdown(&mut self) -> RawResult<()> {
        guarded(|| self.resource.shutdown())
    }

    fn revoked(&self) -> RArc<AtomicBool> {
        self.revoker.flag.clone()
    }

    fn check_grant(&self) -> RawResult<()> {
        guarded(|| self.revoker.check())
    }
}

impl RawResolver for Adapter<Box<dyn Resolver>> {
    fn describe(&self) -> RawResult<RString> {
        guarded(|| encode_description(self.0.capabilities(), Limits::default()))
    }

    fn resolve(&self, name: RStr<'_>) -> RawResult<RawResolved> {
        guarded(|| self.0.resolve(&name).map(raw_resolved))
    }

    fn create(&self, name: RStr<'_>, size: u64) -> RawResult<RawResolved> {
        guarded(|| self.0.create(&name, size).map(raw_resolved))
    }

    fn remove(&self, name: RStr<'_>) -> RawResult<()> {
        guarded(|| self.0.remove(&name))
    }

    fn remove_unsynced(&self, name: RStr<'_>) -> RawResult<()> {
        guarded(|| self.0.remove_unsynced(&name))
    }

    fn read_object(&self, name: RStr<'_>, offset: u64, into: RSliceMut<'_, u8>) -> RawResult<u64> {
        guarded(|| self.0.read_object(&name, offset, into.into_mut_slice()))
    }

    fn write_object(&self, name: RStr<'_>, bytes: RSlice<'_, u8>) -> RawResult<()> {
        guarded(|| self.0.write_object(&name, &bytes))
    }

    fn write_object_from(
        &self,
        name: RStr<'_>,
        size: ROption<u64>,
        mut source: SourceRef<'_>,
    ) -> RawResult<()> {
        let mut source =
            |into: &mut [u8]| source.fill(into.into()).into_result().map_err(Into::into);
        guarded(|| self.0.write_object_from(&name, size.into(), &mut source))
    }

    fn rename(&self, from: RStr<'_>, to: RStr<'_>) -> RawResult<()> {
        guarded(|| self.0.rename(&from, &to))
    }

    fn list(&self, prefix: RStr<'_>) -> RawResult<RString> {
        guarded(|| encode(&self.0.list(&prefix)?))
    }

    fn footprint(&self, size: u64) -> RawResult<u64> {
        guarded(|| Ok(self.0.footprint(size)))
    }

    fn health(&self) -> RawResult<RString> {
        guarded(|| encode(&self.0.health()?))
    }

    fn maintain(&self, task: RStr<'_>, progress: RStr<'_>) -> RawResult<RString> {
        guarded(|| {
            let mut progress = decode(&progress)?;
            self.0.maintain(&decode(&task)?, &mut progress)?;
            encode(&progress)
        })
    }
}

impl<T: DataPath> RawDataPath for Adapter<T> {
    fn describe(&self) -> RawResult<RString> {
        guarded(|| encode_description(self.0.capabilities(), self.0.limits()))
    }

    fn open(&self, payload: RawParcel) -> RawResult<TargetBox> {
        guarded(|| {
            let target = Guarded::new(self.0.open(Parcel(payload))?);
            Ok(TargetBox::from_value(Adapter(target), TD_Opaque))
        })
    }

    fn queue(&self) -> RawResult<QueueBox> {
        guarded(|| {
            let queue = Some(Guarded::new(self.0.queue()?));
            Ok(QueueBox::from_value(QueueAdapter { queue, completions: Arc::default() }, TD_Opaque))
        })
    }

    fn forget_region(&self, id: u64) -> RawResult<()> {
        guarded(|| {
            self.0.forget_region(id);
            Ok(())
        })
    }

    fn diagnostics(&self) -> RawResult<RString> {
        guarded(|| encode_diagnostics(&self.0.diagnostics()))
    }

    unsafe fn enqueue(
        &self,
        stream: usize,
        requests: RSlice<'_, RawRequest>,
    ) -> RawResult<EnqueuedBox> {
        // SAFETY: the caller guarantees the stream, and keeps this datapath's targets alive.
        let batch = unsafe { DeviceBatch::new(stream, requests.as_slice()) };
        guarded(|| self.0.enqueue(batch).map(raw_enqueued))
    }
}

impl RawEnqueued for Adapter<Box<dyn Enqueued>> {
    fn result(&self, index: usize) -> RawResult<()> {
        guarded(|| self.0.result(index))
    }
}

impl RawMapping for Adapter<Mapping> {
    fn address(&self) -> usize {
        self.0.address
    }

    fn length(&self) -> usize {
        self.0.length
    }
}

impl<T: Target> RawTarget for Adapter<T> {
    fn token(&self) -> usize {
        // The adapter lives in a box that never moves, so this address stays valid.
        std::ptr::from_ref::<T>(&self.0) as usize
    }

    fn size(&self) -> RawResult<u64> {
        guarded(|| self.0.size())
    }

    fn resize(&self, size: u64) -> RawResult<()> {
        guarded(|| self.0.resize(size))
    }

    fn discard(&self, offset: u64, length: u64) -> RawResult<()> {
        guarded(|| self.0.discard(offset, length))
    }

    fn flush(&self) -> RawResult<()> {
        guarded(|| self.0.flush())
    }

    fn map(&self) -> RawResult<MappingBox> {
        guarded(|| self.0.map().map(raw_mapping))
    }
}

struct QueueAdapter<T> {
    /// `None` after the queue has panicked or failed.
    queue: Option<Guarded<Box<dyn Queue<T>>>>,
    completions: Arc<Completions>,
}

impl<T> RawQueue for QueueAdapter<T> {
    unsafe fn progress(
        &mut self,
        requests: RSlice<'_, RawRequest>,
        wait_ns: u64,
        done: &mut RVec<RawCompletion>,
    ) -> RawResult<()> {
        let mut unsubmitted = requests.iter();
        let result = catch_panic(|| {
            let queue = self.queue.as_mut().ok_or_else(|| Code::Internal.error("broken queue"))?;
            for &raw in unsubmitted.by_ref() {
                // SAFETY: the caller promises that the target is one of this datapath's, so a `T`,
                // and keeps it and the memory valid as `Request::new` requires.
                queue.submit(unsafe { Request::new(raw, self.completions.clone()) });
            }
            let wait_ns = if self.completions.is_empty() { wait_ns } else { 0 };
            let timeout = (wait_ns != u64::MAX).then(|| Duration::from_nanos(wait_ns));
            queue.poll(Wait { timeout, completions: &self.completions })
        });
        if let Err(error) = &result {
            // Dropping the queue waits for its transfers, and completes the requests it still owns.
            self.queue = None;
            let fail = |raw: &RawRequest| RawCompletion::new(raw.tag, Err(error.clone()), false);
            done.extend(unsubmitted.map(fail));
        }
        self.completions.drain_into(done);
        result.map_err(Into::into).into()
    }
}
