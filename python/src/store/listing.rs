//! `KeyListing`, with which the LMCache adapter follows a store's keys.

use std::sync::Arc;

use pyo3::prelude::*;

use super::Store;
use crate::gil::{DropWithoutGil, without_gil};

/// Keys, each with the bytes of its value.
type SizedKeys = Vec<(Vec<u8>, u64)>;

/// Lists the keys that a store's namespace has on the drives, and then their changes.
#[pyclass(module = "tutti_storage._native")]
pub(crate) struct KeyListing {
    store: DropWithoutGil<Arc<tutti_store::Store>>,
    listing: tutti_store::KeyListing,
}

#[pymethods]
impl KeyListing {
    #[new]
    fn new(store: &Store) -> Self {
        Self { store: DropWithoutGil::new(Arc::clone(&store.0)), listing: Default::default() }
    }

    /// The keys that were added, those that were removed, and whether the listing has caught up.
    fn next_page(&mut self, py: Python<'_>) -> PyResult<(SizedKeys, SizedKeys, bool)> {
        let changes = without_gil(py, || self.store.list_keys(&mut self.listing))?;
        Ok((changes.added, changes.removed, changes.is_last))
    }
}
