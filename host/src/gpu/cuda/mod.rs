//! Every call that the runtime makes to the CUDA driver, which is loaded on first use.

mod capture;
mod device;
mod driver;
mod event;
mod kernel;
mod memory;
mod side_stream;
mod stream;

pub(super) use capture::Capture;
pub(crate) use device::Device;
pub(super) use driver::check;
pub use driver::{Accelerator, accelerators};
pub use event::Event;
pub(super) use kernel::Kernel;
pub(crate) use memory::{DeviceAllocation, PinnedPages, Registration};
pub(super) use side_stream::SideStream;
pub use stream::Stream;
