//! What the runtime does when a backend is slow, full or broken.

mod backends;
mod borrows;
mod cancellation;
mod lifetimes;
mod limits;
mod panics;
mod placement;
mod priority;
mod queues;
mod shutdown;
mod suite;
mod support;

tutti_sdk::link_plugin!(tutti_tests::scripted::plugin);
