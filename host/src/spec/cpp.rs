//! The two ways in which Tutti C++ writes a striped backend.
//!
//! Up to v0.1.1 its resolver is `striped-file`, with the scheme `striped`. Later it is `local-file`,
//! with the scheme `file`. The second is read as the first, and keeps its scheme.

use super::relations::has_scheme;
use super::schema::Entries;

const CONTRACT: &str = "striped-local-nvme";
const RESOLVER: &str = "striped-file";
const LATER_RESOLVER: &str = "local-file";
const LATER_SCHEME: &str = "file";

/// Gives each resolver that is written in the later way the type that serves its contract.
pub(super) fn translate(entries: &mut Entries) {
    for resolver in entries.resolvers.iter_mut().map(|at| &mut at.entry) {
        let mut users = entries.backends.iter().filter(|at| at.entry.resolver.0 == resolver.id.0);
        if resolver.r#type.0 == LATER_RESOLVER
            && users.any(|at| is_later_scheme(&at.entry.contract.0, &resolver.scheme.0))
        {
            resolver.r#type.0 = RESOLVER.into();
        }
    }
}

/// Whether `contract` takes `scheme` besides its own.
pub(super) fn is_later_scheme(contract: &str, scheme: &str) -> bool {
    contract == CONTRACT && has_scheme(scheme, LATER_SCHEME)
}
