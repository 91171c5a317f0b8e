//! The datapath that the file backends share. Its queues, in `queue/mod.rs`, do the I/O.

use std::marker::PhantomData;
use std::sync::Arc;

use rustix_futex_sync::RwLock;
use tutti_sdk::config::Check;
use tutti_sdk::{
    BackendContext, Capability, DataPath, DataPathFactory, DeviceBatch, Diagnostics, Enqueued,
    Limits, Parcel, ParcelType, Queue, Result,
};

use crate::blocking::BlockingQueue;
use crate::config::DataPathConfig;
use crate::cufile;
use crate::descriptor_cache::DescriptorCache;
use crate::engine::factory::EngineFactory;
use crate::file::File;
use crate::layout::Layout;
use crate::parallel::for_each_drive;
use crate::passthrough::volume::Volumes;
use crate::queue::FileQueue;
use crate::stats::{Fallback, Stats};
use crate::view::DataPathView;

/// The datapath of type [`Layout::DATAPATH`]. Its resolver passes each `L` in a private parcel.
pub struct FileDataPath<L> {
    io: QueueFactory,
    uses_cufile: bool,
    /// `Some` under passthrough.
    volumes: Option<Volumes>,
    capabilities: Vec<Capability>,
    layout: PhantomData<fn() -> L>,
}

impl<L: Layout + ParcelType> DataPathFactory for FileDataPath<L> {
    const TYPE: &'static str = L::DATAPATH;
    type Config = DataPathConfig;

    fn check(config: &mut DataPathConfig, check: &mut Check) -> Result<()> {
        config.check(check)
    }

    fn build(config: DataPathConfig, view: Parcel, _: &BackendContext) -> Result<Self> {
        let (uses_cufile, mut capabilities) = (config.uses_cufile(), L::CAPABILITIES.to_vec());
        if uses_cufile {
            cufile::probe_cufile()?;
            capabilities.push(Capability::DEVICE_MEMORY);
        }
        let io = QueueFactory::new(&config, &view)?;
        let volumes = config.uses_passthrough().then(Volumes::default);
        Ok(Self { io, uses_cufile, volumes, capabilities, layout: PhantomData })
    }
}

impl<L: Layout + ParcelType> DataPath for FileDataPath<L> {
    type Target = L;

    fn capabilities(&self) -> &[Capability] {
        &self.capabilities
    }

    fn limits(&self) -> Limits {
        self.io.limits
    }

    fn open(&self, payload: Parcel) -> Result<L> {
        let object: L = payload.take()?;
        let files = object.files();
        match (&self.volumes, files) {
            (None, _) => {}
            (Some(volumes), [file]) => file.enable_passthrough(volumes)?,
            // Passthrough first fills a new file with zeros, so work on all drives at once.
            (Some(volumes), _) => {
                for_each_drive(files.len(), &|drive| files[drive].enable_passthrough(volumes))?
            }
        }
        files.iter().for_each(|file| self.io.watch(file));
        Ok(object)
    }

    fn queue(&self) -> Result<Box<dyn Queue<L>>> {
        Ok(Box::new(FileQueue::new(self.io.engines.make()?, self.io.stats.clone())?))
    }

    fn enqueue(&self, batch: DeviceBatch<'_, L>) -> Result<Box<dyn Enqueued>> {
        cufile::enqueue(&batch)
    }

    fn forget_region(&self, id: u64) {
        self.io.engines.forget_region(id);
    }

    fn diagnostics(&self) -> Diagnostics {
        let mut diagnostics = self.io.diagnostics();
        if self.uses_cufile {
            diagnostics.engine.insert_str(0, "cufile and ");
        }
        diagnostics
    }
}

/// Makes a datapath's queues and keeps their statistics.
pub struct QueueFactory {
    /// How the host should spread work.
    pub limits: Limits,
    descriptors_max: u32,
    engines: EngineFactory,
    stats: Arc<Stats>,
    /// The descriptor cache of each resolver that has sent an object to this datapath.
    caches: RwLock<Vec<Arc<DescriptorCache>>>,
}

impl QueueFactory {
    /// Chooses the engine. `view` holds a [`DataPathView`].
    pub fn new(config: &DataPathConfig, view: &Parcel) -> Result<Self> {
        let view: DataPathView = view.decode()?;
        let stats = Arc::new(Stats::new(&view));
        Ok(Self {
            limits: config.limits(&view)?,
            descriptors_max: config.handle_cache_capacity,
            engines: EngineFactory::new(config, &stats)?,
            stats,
            caches: RwLock::default(),
        })
    }

    /// Uses the thread engine. This is for a resolver's own I/O, which is granted no rings.
    pub fn on_threads() -> Result<Self> {
        let stats = Arc::default();
        let engines = EngineFactory::new(&DataPathConfig::on_threads(), &stats)?;
        let (limits, descriptors_max, caches) = Default::default();
        Ok(Self { limits, descriptors_max, engines, stats, caches })
    }

    /// Applies the config to a file that a resolver has opened, and counts it in the statistics.
    pub fn watch(&self, file: &File) {
        self.adopt(&file.cache);
        if file.was_refused_direct() {
            self.stats.fall_back(Fallback::Direct, || {
                format!(
                    "{}: its filesystem refuses O_DIRECT, so I/O goes through the page cache; use \
                     ext4 or XFS on a local drive",
                    file.path()
                )
            });
        }
    }

    fn adopt(&self, cache: &Arc<DescriptorCache>) {
        let is_among =
            |known: &[Arc<DescriptorCache>]| known.iter().any(|known| Arc::ptr_eq(known, cache));
        if is_among(&self.caches.read()) {
            return;
        }
        if self.descriptors_max != 0 {
            cache.set_capacity(self.descriptors_max as usize);
        }
        let mut caches = self.caches.write();
        if !is_among(&caches) {
            caches.push(cache.clone());
        }
    }

    /// Makes a queue for blocking batches.
    pub fn blocking_queue(&self) -> Result<BlockingQueue> {
        Ok(BlockingQueue::new(self.engines.make()?, self.stats.clone()))
    }

    /// The engine, the fallbacks and the counters.
    pub fn diagnostics(&self) -> Diagnostics {
        let mut diagnostics = Diagnostics::default();
        self.stats.report(&mut diagnostics);
        self.engines.report(&mut diagnostics);
        DescriptorCache::report(&self.caches.read(), &mut diagnostics);
        diagnostics
    }
}
