//! The part of a datapath that every file backend shares.

use std::sync::Arc;

use rustix_futex_sync::RwLock;
use tutti_sdk::{Capability, Diagnostics, Limits, Parcel, Queue, Result};

use crate::config::EngineChoice;
use crate::engine::Engines;
use crate::monitor::{Fallback, Monitor};
use crate::passthrough::Volumes;
use crate::queue::FileQueue;
use crate::{Batcher, DataPathConfig, DataPathView, File, Files, Layout, for_each_drive};

/// Makes queues and keeps their statistics. Each method is the body of the
/// [`DataPath`](tutti_sdk::DataPath) hook of that name.
pub struct Io {
    limits: Limits,
    descriptors_max: u32,
    engines: Engines,
    monitor: Arc<Monitor>,
    /// One for each resolver that has sent an object here.
    tables: RwLock<Vec<Arc<Files>>>,
    /// `Some` under passthrough.
    volumes: Option<Volumes>,
}

impl Io {
    /// What an object in files can do.
    pub const CAPABILITIES: &[Capability] = &[
        Capability::READ,
        Capability::WRITE,
        Capability::RESIZE,
        Capability::DISCARD,
        Capability::DURABLE,
        Capability::WRITE_THROUGH,
    ];

    /// Chooses the engine. `view` holds a [`DataPathView`].
    pub fn new(config: &DataPathConfig, view: &Parcel) -> Result<Self> {
        let view: DataPathView = view.decode()?;
        let monitor = Arc::new(Monitor::new(&view));
        Ok(Self {
            limits: config.limits(&view)?,
            descriptors_max: config.handle_cache_capacity,
            engines: Engines::new(config.io_engine, &monitor)?,
            monitor,
            tables: RwLock::default(),
            volumes: config.uses_passthrough().then(Volumes::default),
        })
    }

    /// For a resolver's own I/O, which is granted no rings.
    pub fn on_threads() -> Result<Self> {
        let monitor = Arc::default();
        let engines = Engines::new(EngineChoice::Threads, &monitor)?;
        let (limits, descriptors_max, tables) = Default::default();
        Ok(Self { limits, descriptors_max, engines, monitor, tables, volumes: None })
    }

    /// How the host should spread work.
    pub fn limits(&self) -> Limits {
        self.limits
    }

    /// Takes over an object that a resolver has opened.
    pub fn open<L: Layout>(&self, object: L) -> Result<L> {
        match (&self.volumes, object.files()) {
            (None, _) => {}
            (Some(volumes), [file]) => file.map(volumes)?,
            // New files are written out, which takes each drive a while.
            (Some(volumes), files) => {
                for_each_drive(files.len(), |drive| files[drive].map(volumes))?
            }
        }
        object.files().iter().for_each(|file| self.watch(file));
        Ok(object)
    }

    /// Applies the config to a file that a resolver has opened, and counts it in the statistics.
    pub fn watch(&self, file: &File) {
        self.adopt(file.table());
        if !file.is_direct() {
            self.monitor.fall_back(Fallback::Direct, || {
                format!(
                    "{}: its filesystem refuses O_DIRECT, so I/O goes through the page cache; use \
                     ext4 or XFS on a local drive",
                    file.place()
                )
            });
        }
    }

    fn adopt(&self, table: &Arc<Files>) {
        let is_among = |known: &[Arc<Files>]| known.iter().any(|known| Arc::ptr_eq(known, table));
        if is_among(&self.tables.read()) {
            return;
        }
        if self.descriptors_max != 0 {
            table.set_capacity(self.descriptors_max as usize);
        }
        let mut tables = self.tables.write();
        if !is_among(&tables) {
            tables.push(table.clone());
        }
    }

    /// Makes a queue.
    pub fn queue<L: Layout>(&self) -> Result<Box<dyn Queue<L>>> {
        Ok(Box::new(FileQueue::new(self.engines.make()?, self.monitor.clone())?))
    }

    /// Makes a queue for blocking batches.
    pub fn batcher(&self) -> Result<Batcher> {
        Ok(Batcher::new(self.engines.make()?, self.monitor.clone()))
    }

    /// Unpins a region's pages in every queue.
    pub fn forget_region(&self, id: u64) {
        self.engines.forget_region(id);
    }

    /// The engine, the fallbacks and the counters.
    pub fn diagnostics(&self) -> Diagnostics {
        let mut diagnostics = Diagnostics::default();
        self.monitor.report(&mut diagnostics);
        self.engines.report(&mut diagnostics);
        Files::report(&self.tables.read(), &mut diagnostics);
        diagnostics
    }
}
