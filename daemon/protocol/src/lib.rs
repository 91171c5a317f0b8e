//! The lease daemon's wire protocol, and a blocking client for it.
//!
//! ```no_run
//! use tutti_daemon_protocol::{Client, Endpoint, wire::AcquireNvmeSlicesRequest};
//!
//! let client = Client::new(&"unix:/run/tutti/daemon.sock".parse::<Endpoint>()?)?;
//! let request = AcquireNvmeSlicesRequest { accel_id: -1, ..Default::default() };
//! let lease = client.lease(request, |cause| eprintln!("{cause}"))?;
//! println!("{}", lease.slices()[0].view_path);
//! lease.release()?;
//! # Ok::<(), tutti_sdk::Error>(())
//! ```

mod client;
mod endpoint;
mod grant;
mod lease;
mod reactor;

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
