//! What is particular to the local-nvme backend. The conformance suite covers the rest.

mod cache;
mod config;
mod io;
mod names;
#[path = "../faults/sandbox.rs"]
#[allow(dead_code)]
mod sandbox;
#[path = "../local_support/mod.rs"]
mod support;
