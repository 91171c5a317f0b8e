//! The `erasure-nvme` datapath.

use std::sync::{Arc, OnceLock};

use tutti_drives::{DataPathConfig, QueueFactory};
use tutti_sdk::config::Check;
use tutti_sdk::{
    BackendContext, Capability, DataPath, DataPathFactory, Diagnostics, Limits, Parcel, Queue,
    Result,
};

use super::config::ErasureContract;
use super::directories::Directories;
use super::queue::{CodingPool, ErasureQueue};
use super::resolver::ErasureTarget;
use crate::array::Array;
use crate::geometry::Geometry;

pub(super) struct ErasureNvme {
    pool: Arc<CodingPool>,
    geometry: Geometry,
    /// Kept for its counters. The resolver owns it, so it arrives with the first opened object.
    array: OnceLock<Arc<Array<Directories>>>,
}

impl DataPathFactory for ErasureNvme {
    const TYPE: &'static str = "erasure-nvme";
    type Config = DataPathConfig;

    fn check(config: &mut DataPathConfig, check: &mut Check) -> Result<()> {
        let problem = if config.uses_cufile() {
            "is `cufile`, which would pass bytes that nothing has verified; write `auto`"
        } else if config.uses_passthrough() {
            "is `passthrough`, which cannot write this backend's sparse files; write `auto`"
        } else {
            return config.check(check);
        };
        Err(check.invalid("io_engine", problem))
    }

    fn build(config: DataPathConfig, view: Parcel, backend: &BackendContext) -> Result<Self> {
        let geometry = backend.config::<ErasureContract>()?.geometry();
        let pool = Arc::new(CodingPool::new(QueueFactory::new(&config, &view)?));
        Ok(Self { pool, geometry, array: OnceLock::new() })
    }
}

impl DataPath for ErasureNvme {
    type Target = ErasureTarget;

    fn capabilities(&self) -> &[Capability] {
        // A write survives a crash only after the next commit, which a flush makes.
        use Capability as C;
        &[C::READ, C::WRITE, C::RESIZE, C::DISCARD, C::DURABLE]
    }

    fn limits(&self) -> Limits {
        let mut limits = self.pool.io.limits;
        // The pool spreads the work over threads, and a single queue sees more neighbours to join.
        limits.queues_per_batch = 1;
        limits.background_bytes = self.geometry.band_bytes();
        limits.write_unit_bytes = self.geometry.stripe_bytes();
        limits
    }

    fn open(&self, payload: Parcel) -> Result<ErasureTarget> {
        let object: ErasureTarget = payload.take()?;
        self.array.get_or_init(|| object.0.array.clone());
        object.0.visit_files(|file| self.pool.io.watch(file));
        Ok(object)
    }

    fn queue(&self) -> Result<Box<dyn Queue<ErasureTarget>>> {
        Ok(Box::new(ErasureQueue::new(self.pool.clone())))
    }

    fn diagnostics(&self) -> Diagnostics {
        let mut diagnostics = self.pool.io.diagnostics();
        self.array.get().inspect(|array| array.report(&mut diagnostics));
        diagnostics
    }
}
