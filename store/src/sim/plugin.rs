//! A backend on one drive of the simulated [`Disk`].

use std::cell::RefCell;
use std::sync::Arc;

use rustix_futex_sync::Mutex;
use serde::{Deserialize, Serialize};
use tutti::{Spec, SpecEntry, StorageRuntime};
use tutti_sdk::config::Empty;
use tutti_sdk::{
    BackendContext, Capability, Consumer, Contract, DataPath, DataPathFactory, Destination, Entry,
    Parcel, ParcelType, Plugin, Resolved, Resolver, ResolverFactory, Resource, ResourceContext,
    ResourceFactory, Result, Source, Target,
};

use super::disk::Disk;

const NAME: &str = "simulated";

pub(super) type SharedDisk = Arc<Mutex<Disk>>;

thread_local! {
    /// The disk of the history that this thread runs.
    pub(super) static DISK: RefCell<Option<SharedDisk>> = const { RefCell::new(None) };
}

tutti_sdk::link_plugin!(plugin);

fn plugin() -> Plugin {
    let plugin = Plugin::new(NAME, "1.0.0").contract::<Grant>().resource::<Grant>();
    plugin.resolver::<Names>().datapath::<Copies>()
}

pub(super) fn scheme(drive: usize) -> String {
    format!("{NAME}+drive{drive}")
}

/// Starts a runtime with a backend for each drive of this thread's disk.
pub(super) fn start(drives: usize) -> Arc<StorageRuntime> {
    let add = |spec: Spec, drive| {
        let id = scheme(drive);
        let entry = || SpecEntry::new(&id, NAME);
        spec.resource(entry().set("drive", drive))
            .resolver(entry().set("scheme", &id))
            .datapath(entry())
            .backend(entry().set("resource", &id).set("resolver", &id).set("datapath", &id))
    };
    StorageRuntime::new(&(0..drives).fold(Spec::new(), add)).unwrap().into()
}

/// One type serves as the resource, its config, its view and the contract.
#[derive(Serialize, Deserialize)]
struct Grant {
    drive: usize,
}

impl Contract for Grant {
    const NAME: &'static str = NAME;
    const RESOURCE: &'static str = NAME;
    const RESOLVER: &'static str = NAME;
    const SCHEME: &'static str = NAME;
    const DATAPATH: &'static str = NAME;
    type Config = Empty;
}

impl ParcelType for Grant {
    const TYPE_ID: &'static str = "simulated-view";
    const VERSION: u32 = 1;
}

impl ResourceFactory for Grant {
    const TYPE: &'static str = NAME;
    type Config = Self;

    fn build(grant: Self, _: &ResourceContext) -> Result<Self> {
        Ok(grant)
    }
}

impl Resource for Grant {
    fn view(&self, _: Consumer) -> Result<Parcel> {
        Parcel::portable(self)
    }
}

struct Names(SharedDisk, usize);

impl ResolverFactory for Names {
    const TYPE: &'static str = NAME;
    type Config = Empty;

    fn build(_: Empty, view: Parcel, _: &BackendContext) -> Result<Self> {
        Ok(Self(DISK.with_borrow(Clone::clone).unwrap(), view.decode::<Grant>()?.drive))
    }
}

impl Names {
    fn resolved(&self, inode: usize) -> Resolved {
        Resolved::new(Parcel::private(File(self.0.clone(), inode)))
    }
}

impl Resolver for Names {
    fn capabilities(&self) -> &[Capability] {
        &[Capability::CREATE, Capability::LIST]
    }

    fn resolve(&self, name: &str) -> Result<Resolved> {
        self.0.lock().open(self.1, name).map(|inode| self.resolved(inode))
    }

    fn create(&self, name: &str, size: u64) -> Result<Resolved> {
        self.0.lock().create(self.1, name, size).map(|inode| self.resolved(inode))
    }

    fn remove(&self, name: &str) -> Result<()> {
        self.0.lock().remove(self.1, name, true)
    }

    fn remove_unsynced(&self, name: &str) -> Result<()> {
        self.0.lock().remove(self.1, name, false)
    }

    fn list(&self, _: &str) -> Result<Vec<Entry>> {
        Ok(self
            .0
            .lock()
            .list(self.1)?
            .into_iter()
            .map(|(name, size)| Entry::new(name, size))
            .collect())
    }
}

struct Copies;

impl DataPathFactory for Copies {
    const TYPE: &'static str = NAME;
    type Config = Empty;

    fn build(_: Empty, _: Parcel, _: &BackendContext) -> Result<Self> {
        Ok(Self)
    }
}

impl DataPath for Copies {
    type Target = File;

    fn capabilities(&self) -> &[Capability] {
        &[Capability::READ, Capability::WRITE, Capability::DISCARD]
    }

    fn open(&self, payload: Parcel) -> Result<File> {
        payload.take()
    }
}

struct File(SharedDisk, usize);

impl ParcelType for File {
    const TYPE_ID: &'static str = "simulated-file";
    const VERSION: u32 = 1;
}

impl Target for File {
    fn size(&self) -> Result<u64> {
        self.0.lock().size(self.1)
    }

    fn read(&self, offset: u64, mut into: Destination<'_>) -> Result<()> {
        let range = offset as usize..offset as usize + into.len();
        self.0.lock().read(self.1, range).map(|bytes| into.copy_from(0, bytes))
    }

    fn write(&self, offset: u64, from: Source<'_>) -> Result<()> {
        let mut bytes = vec![0; from.len()];
        from.copy_to(0, &mut bytes);
        self.0.lock().write(self.1, offset as usize, &bytes)
    }

    fn discard(&self, offset: u64, length: u64) -> Result<()> {
        self.0.lock().write(self.1, offset as usize, &vec![0; length as usize])
    }

    fn flush(&self) -> Result<()> {
        self.0.lock().flush(self.1)
    }
}
