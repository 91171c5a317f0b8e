//! Plugins that are built apart from the host: the example, and those of other SDK versions.

mod boundary;
mod cargo;
mod example;
mod versions;
