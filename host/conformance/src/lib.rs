//! The behaviour suite that every Tutti backend must pass. `docs/conformance.md` lists what it
//! covers.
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

mod case;
mod fault;
mod fixture;
mod gpu;
mod host;
mod model;
mod random;
mod report;
mod suite;

pub use report::{Check, Report, Verdict};
pub use suite::Suite;
