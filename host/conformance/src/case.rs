//! How a module declares its checks, and the capabilities that each needs.

use tutti::{BackendInfo, Capability};

use crate::assert::Result;
use crate::fixture::Fixture;

/// The capabilities needed to create an object, write it and read it back.
pub(crate) const IO: &[Capability] = &[Capability::CREATE, Capability::READ, Capability::WRITE];

pub(crate) struct Case {
    pub(crate) module: &'static str,
    pub(crate) function: &'static str,
    /// What all the checks of its module need, and what this one needs besides.
    pub(crate) needs: [&'static [Capability]; 2],
    pub(crate) body: fn(&Fixture) -> Result,
}

/// Declares a module's `CASES`: the capabilities that all need, then each function with any others.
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
    pub(crate) fn name(&self) -> String {
        let group = if self.needs_gpu() { Some("gpu") } else { self.module.rsplit("::").next() };
        format!("{}::{}", group.unwrap_or_default(), self.function)
    }

    pub(crate) fn needs_gpu(&self) -> bool {
        self.module.contains("::gpu::")
    }

    pub(crate) fn missing_capability(&self, backend: &BackendInfo) -> Option<Capability> {
        self.needs.into_iter().flatten().copied().find(|&needed| !backend.supports(needed))
    }
}
