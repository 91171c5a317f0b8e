//! The behaviour suite that every Tutti backend must pass. `docs/reference/conformance.md` lists what it
//! covers.
//!
//! `suite` runs the checks, which are the functions in `host` and `gpu`. Most of them do I/O on a
//! `model`, which compares the backend with plain byte vectors. `host/bytes.rs` shows how.
//!
//! ```no_run
//! use tutti_conformance::{Suite, Verdict};
//!
//! let suite = Suite::new(&tutti::Spec::from_file("tutti.yaml")?)?;
//! for check in suite.checks() {
//!     if let Verdict::Failed(reason) = suite.run(check).verdict {
//!         println!("{} fails {}: {reason}", check.backend, check.name);
//!     }
//! }
//! # Ok::<(), tutti::Error>(())
//! ```

mod assert;
mod case;
mod fixture;
mod gpu;
mod host;
mod model;
mod random;
mod suite;

pub use suite::{Check, Report, Suite, Verdict};
