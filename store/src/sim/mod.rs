//! A seeded simulation of a store's processes and drives.

pub(crate) mod hooks;
