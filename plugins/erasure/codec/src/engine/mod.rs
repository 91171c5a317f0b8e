//! The engines that multiply blocks in host memory. Read `kernel.rs` first: it is the loop that the
//! vector engines in `x86.rs` and `neon.rs` share.

pub(crate) mod job;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod kernel;
pub(crate) mod kind;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
pub(crate) mod tables;
#[cfg(target_arch = "x86_64")]
mod x86;

use job::{Job, Mode};
use kind::Engine;

/// Runs `job` on the engine that its tables were made for.
#[allow(unsafe_code)]
pub(crate) fn run(mut job: Job, mode: Mode) {
    // SAFETY: `Tables::new` refuses an engine that this processor lacks.
    unsafe {
        match job.tables.engine() {
            #[cfg(target_arch = "x86_64")]
            Engine::Avx512Gfni => x86::run_avx512_gfni(&mut job, mode),
            #[cfg(target_arch = "x86_64")]
            Engine::Avx512 => x86::run_avx512(&mut job, mode),
            #[cfg(target_arch = "x86_64")]
            Engine::Avx2 => x86::run_avx2(&mut job, mode),
            #[cfg(target_arch = "aarch64")]
            Engine::Neon => neon::run(&mut job, mode),
            _ => portable::run(&mut job, mode),
        }
    }
}
