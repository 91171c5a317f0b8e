//! Fixtures for the suites that span crates.
