//! Specs say which backends a runtime has. They are read from YAML or built in code.
//!
//! A [`Spec`] (`builder`) holds the keys as they were written (`schema`). `validate` applies every
//! rule in order, and gives the [`EffectiveSpec`] (`effective`) from which a runtime is built.

mod builder;
mod cpp_compat;
mod cpus;
mod effective;
mod placement;
mod profile;
mod relations;
mod schema;
mod validate;

pub use builder::{Spec, SpecEntry};
pub use cpus::CpuList;
pub use effective::EffectiveSpec;
pub(crate) use effective::{BackendPlan, Plan};
pub(crate) use placement::Placement;
pub use profile::Profile;

use crate::{Code, Error};

/// The error for a rule that is broken at the YAML path `path`.
fn invalid(path: impl std::fmt::Display, cause_and_remedy: impl std::fmt::Display) -> Error {
    Code::InvalidArgument.error(format!("{path}: {cause_and_remedy}"))
}
