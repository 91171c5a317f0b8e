//! The keyed store: its behaviour on every standard backend, and its faults on a scripted one.

mod backends;
mod cache;
mod crashes;
mod damage;
mod drives;
mod eviction;
mod expiry;
mod faults;
mod format;
mod inputs;
mod locks;
mod losses;
mod maintenance;
mod paged;
mod reopening;
mod sharing;
mod space;
#[path = "../local_support/mod.rs"]
mod support;

use std::process::ExitCode;

use libtest_mimic::{Arguments, Completion, Trial};
use tutti::{Code, StorageRuntime};
use tutti_tests::Store as Backend;

tutti_sdk::link_plugin!(tutti_tests::scripted::plugin);

fn main() -> ExitCode {
    let modules = [
        crashes::TESTS,
        damage::TESTS,
        drives::TESTS,
        eviction::TESTS,
        expiry::TESTS,
        faults::TESTS,
        format::TESTS,
        inputs::TESTS,
        locks::TESTS,
        losses::TESTS,
        maintenance::TESTS,
        paged::TESTS,
        reopening::TESTS,
        sharing::TESTS,
        space::TESTS,
    ];
    let scripted = modules.into_iter().flatten();
    let trial = |&(name, test): &(&str, fn())| {
        Trial::test(name, move || {
            test();
            Ok(())
        })
    };
    let mut trials: Vec<_> = scripted.map(trial).collect();
    for (name, make) in Backend::STANDARD {
        let tests = backends::TESTS.iter().chain(paged::BACKEND_TESTS);
        trials.extend(tests.map(|&(test_name, test)| {
            Trial::ignorable_test(format!("{name}::{test_name}"), move || {
                let backend = make();
                match StorageRuntime::new(&backend.spec) {
                    Ok(runtime) => test(&backend, runtime.into()),
                    Err(error) if error.code() == Code::Unsupported => {
                        return Ok(Completion::ignored_with(error));
                    }
                    Err(error) => return Err(error.into()),
                }
                Ok(Completion::Completed)
            })
        }));
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}

/// Lists a module's tests with their names.
#[macro_export]
macro_rules! tests {
    ($kind:ty; $($test:ident),+ $(,)?) => {
        pub(crate) const TESTS: &[(&str, $kind)] = &[$((stringify!($test), $test)),+];
    };
}
