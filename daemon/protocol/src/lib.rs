//! The lease daemon's wire protocol, and a blocking client for it. Start with `lease.rs`.
//!
//! Its Rust API is internal to Tutti, and may change in any release.

mod client;
mod endpoint;
mod lease;
mod thread;
mod validate;

pub use client::Client;
pub use endpoint::Endpoint;
pub use lease::Lease;

/// The messages and stubs of `nvmeservice.proto`. Messages gain fields, so build them with
/// `..Default::default()`.
#[allow(missing_docs, unreachable_pub, clippy::all)]
pub mod wire {
    tonic::include_proto!("nvmeservice");

    /// The encoded `FileDescriptorSet`, for reflection.
    pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("descriptors");
}
