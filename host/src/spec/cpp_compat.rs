//! Accepts both forms in which Tutti C++ configs write a striped backend.
//!
//! Up to v0.1.1 the resolver is `striped-file`, with the scheme `striped`. Later versions write
//! `local-file`, with the scheme `file`. That form gets the earlier type, and keeps its scheme.

use super::schema::{Entries, has_scheme};

const CONTRACT: &str = "striped-local-nvme";
const RESOLVER: &str = "striped-file";
const LATER_RESOLVER: &str = "local-file";
const LATER_SCHEME: &str = "file";

/// Changes the type of each striped backend's `local-file` resolver to `striped-file`.
pub(super) fn translate(entries: &mut Entries) {
    for (resolver, scheme) in entries.resolvers.iter_mut().zip(&entries.schemes) {
        let is_later_form =
            entries.backends.iter().zip(&entries.references).any(|(backend, [_, id, _])| {
                *id == resolver.id && is_later_scheme(&backend.type_name, scheme)
            });
        if is_later_form && resolver.type_name == LATER_RESOLVER {
            resolver.type_name = RESOLVER.into();
        }
    }
}

/// Whether `contract` and `scheme` are the later form, whose scheme is not the contract's own.
pub(super) fn is_later_scheme(contract: &str, scheme: &str) -> bool {
    contract == CONTRACT && has_scheme(scheme, LATER_SCHEME)
}
