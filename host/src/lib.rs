//! The Tutti storage runtime.

pub use tutti_sdk::{Capability, Code, Direction, Error, Result};
