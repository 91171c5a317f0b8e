//! Wrappers for the objects of the CUDA driver, which is loaded on first use. They know nothing of
//! batches. Start with `device`, whose context every call runs in.

pub(crate) mod capture;
pub(crate) mod device;
pub(crate) mod driver;
pub(crate) mod pins;
pub(crate) mod side_stream;
pub(crate) mod stream;
