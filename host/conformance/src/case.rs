//! The table of checks, and what each needs of a backend.

use tutti::{BackendInfo, Capability};

use crate::fault::Checked;
use crate::fixture::Fixture;
use crate::{gpu, host};

/// What it takes to make an object, fill it and read it back.
pub(crate) const IO: &[Capability] = &[Capability::CREATE, Capability::READ, Capability::WRITE];

pub(crate) struct Case {
    pub(crate) module: &'static str,
    pub(crate) function: &'static str,
    pub(crate) needs: [&'static [Capability]; 2],
    pub(crate) body: fn(&Fixture) -> Checked,
}

/// Lists a module's checks: what they all need, then each function with what else it needs.
macro_rules! cases {
    ($all:expr; $($function:ident $([$($also:ident),+])?),+ $(,)?) => {
        pub(crate) const CASES: &[$crate::case::Case] = &[$($crate::case::Case {
            module: module_path!(),
            function: stringify!($function),
            needs: [$all, &[$($(tutti::Capability::$also),+)?]],
            body: $function,
        }),+];
    };
}
pub(crate) use cases;

impl Case {
    pub(crate) fn all() -> impl Iterator<Item = &'static Self> {
        host::GROUPS.iter().chain(gpu::GROUPS).copied().flatten()
    }

    pub(crate) fn name(&self) -> String {
        let group = if self.needs_gpu() { Some("gpu") } else { self.module.rsplit("::").next() };
        format!("{}::{}", group.unwrap_or_default(), self.function)
    }

    pub(crate) fn needs_gpu(&self) -> bool {
        self.module.contains("::gpu::")
    }

    pub(crate) fn lacking(&self, backend: &BackendInfo) -> Option<Capability> {
        self.needs.into_iter().flatten().copied().find(|&needed| !backend.supports(needed))
    }
}
