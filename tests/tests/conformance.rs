//! The behaviour suite on every standard backend, each loaded from its `.so` file.
//!
//! `TUTTI_TEST_SEED` sets the seed, and `TUTTI_TEST_GPU` the GPU (default 0).

use std::process::{Command, ExitCode};
use std::sync::{Arc, Mutex, PoisonError};

use libtest_mimic::{Arguments, Completion, Failed, Trial};
use tutti::{Code, Profile, Spec};
use tutti_conformance::{Check, Suite, Verdict};
use tutti_tests::Store;

/// GPU checks run one at a time: freeing GPU memory would wait for another check's stall kernel.
static GPU_LOCK: Mutex<()> = Mutex::new(());

type Body = Box<dyn FnOnce(&Suite) -> Result<Completion, Failed> + Send>;

fn main() -> ExitCode {
    let arguments = Arguments::from_args();
    let stores: Vec<_> = Store::STANDARD.iter().map(|&(name, make)| (name, make())).collect();
    let gpu = gpu();
    let cufile = gpu.is_ok().then(|| {
        [
            ("local_cufile", Store::local("cufile")),
            ("striped_cufile", Store::striped_with("cufile")),
        ]
    });
    let stores = stores.iter().chain(cufile.iter().flatten());
    let mut trials: Vec<_> =
        stores.flat_map(|(name, store)| trials(name, &store.spec, &gpu)).collect();
    trials.extend(gpu.err().map(|reason| ignored("cufile".into(), reason)));
    libtest_mimic::run(&arguments, trials).exit_code()
}

fn variable<T: std::str::FromStr>(name: &str) -> Option<T> {
    let text = std::env::var(name).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{name} is `{text}`; set it to a number")))
}

/// The GPU to use, or why there is none.
fn gpu() -> Result<i32, String> {
    match tutti::accelerators() {
        Ok(gpus) if !gpus.is_empty() => Ok(variable("TUTTI_TEST_GPU").unwrap_or(0)),
        Ok(_) => Err("this machine has no GPU".into()),
        Err(error) => Err(format!("no GPU: {error}")),
    }
}

fn suite(spec: &Spec) -> tutti::Result<Arc<Suite>> {
    Ok(Arc::new(Suite::new(spec)?.seed(variable("TUTTI_TEST_SEED").unwrap_or(1))))
}

fn ignored(name: String, reason: String) -> Trial {
    Trial::ignorable_test(name, || Ok(Completion::ignored_with(reason)))
}

fn trials(backend: &'static str, spec: &Spec, gpu: &Result<i32, String>) -> Vec<Trial> {
    let host = match suite(spec) {
        Ok(suite) => suite,
        // A machine may lack io_uring or cuFile, and a pinned engine never falls back.
        Err(error)
            if error.code() == Code::Unsupported && error.message().contains("io_engine") =>
        {
            return vec![ignored(backend.into(), error.to_string())];
        }
        Err(error) => return vec![Trial::test(backend, || Err(error.into()))],
    };
    let cuda = gpu.clone().map(|id| suite(&spec.clone().profile(Profile::Cuda).accel_id(id)));
    let on_gpu = |name: &str, body: Body| {
        let name = format!("{backend}::{name}");
        match cuda.clone() {
            Err(reason) => ignored(name, reason),
            Ok(suite) => Trial::ignorable_test(name, move || {
                let _guard = GPU_LOCK.lock().unwrap_or_else(PoisonError::into_inner);
                body(&*suite?)
            }),
        }
    };
    let trial = |check: &Check| {
        let (host, mine) = (host.clone(), check.clone());
        if check.needs_gpu {
            return on_gpu(&check.name, Box::new(move |suite| run(suite, &mine)));
        }
        Trial::ignorable_test(format!("{backend}::{}", check.name), move || run(&host, &mine))
    };
    let mut trials: Vec<_> = host.checks().iter().map(trial).collect();
    trials.push(on_gpu("host_checks_with_the_cuda_profile", Box::new(host_checks)));
    trials.push(on_gpu("gpu_checks_with_blocking_launches", Box::new(|_| in_child(backend))));
    trials
}

fn run(suite: &Suite, check: &Check) -> Result<Completion, Failed> {
    match suite.run(check).verdict {
        Verdict::Passed => Ok(Completion::Completed),
        Verdict::Skipped(reason) => Ok(Completion::ignored_with(reason)),
        failed => Err(format!("{}: {failed:?}", check.name).into()),
    }
}

fn host_checks(suite: &Suite) -> Result<Completion, Failed> {
    for check in suite.checks().iter().filter(|check| !check.needs_gpu) {
        run(suite, check)?;
    }
    Ok(Completion::Completed)
}

/// Runs the GPU checks in a child process, as the driver reads `CUDA_LAUNCH_BLOCKING` only once.
fn in_child(backend: &str) -> Result<Completion, Failed> {
    let output = Command::new(std::env::current_exe()?)
        .args([&format!("{backend}::gpu::"), "--color=never"])
        .env("CUDA_LAUNCH_BLOCKING", "1")
        .output()?;
    let [stdout, stderr] =
        [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    if output.status.success() && !stdout.contains(" 0 passed") {
        return Ok(Completion::Completed);
    }
    Err(format!("{}\n{stdout}{stderr}", output.status).into())
}
