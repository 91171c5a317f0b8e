//! Whether time and memory per request stay flat as batches grow and targets multiply, and what an
//! idle runtime costs.
//!
//! `cargo bench -p tutti-tests --bench scale`. Its files are in `/dev/shm`, so that no drive hides
//! the runtime's own cost. With a GPU it also measures device memory.

use std::fs;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};
use tutti::{MemoryKind, Profile, Request, Result, StorageRuntime, Stream, Target};
use tutti_tests::Store;

const BLOCK: usize = 4096;
/// Requests go round these, so that the data is the same at every scale.
const BLOCKS: usize = 8192;
const REPEATS: usize = 7;

fn kib(field: &str) -> f64 {
    let status = fs::read_to_string("/proc/self/status").expect("/proc");
    let value = status.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().next());
    value.and_then(|kib| kib.parse().ok()).expect("a size")
}

/// What `work` gives, and how many bytes it adds at its peak.
fn peak<T>(work: impl FnOnce() -> T) -> (T, f64) {
    fs::write("/proc/self/clear_refs", "5").expect("/proc");
    let before = kib("VmRSS:");
    (work(), (kib("VmHWM:") - before) * 1024.0)
}

/// The median nanoseconds for each request.
fn time(runtime: &StorageRuntime, stream: Option<&Stream>, requests: &[Request]) -> Result<f64> {
    let mut times = Vec::new();
    for _ in 0..REPEATS {
        let start = Instant::now();
        let submit_on = |stream| runtime.submit_on(stream, requests);
        stream.map_or_else(|| runtime.submit(requests), submit_on)?.wait().status()?;
        times.push(start.elapsed().as_nanos() as f64 / requests.len() as f64);
    }
    times.sort_by(f64::total_cmp);
    Ok(times[REPEATS / 2])
}

fn filled(runtime: &StorageRuntime, uri: &str, blocks: usize) -> Result<Target> {
    let target = runtime.create(uri, (blocks * BLOCK) as u64)?;
    let ones = runtime.register(vec![1; blocks * BLOCK])?;
    runtime.run(&[Request::write(&target, 0, &ones, ..)])?.status().map(|()| target)
}

fn batches(runtime: &StorageRuntime, kind: MemoryKind) -> Result<()> {
    let (target, memory) =
        (filled(runtime, "file://batch", BLOCKS)?, runtime.allocate(BLOCKS * BLOCK, kind)?);
    let stream = (kind == MemoryKind::Device).then(|| runtime.create_stream()).transpose()?;
    let request = |n: usize| {
        let at = n * 77 % BLOCKS * BLOCK;
        Request::read(&target, (n % BLOCKS * BLOCK) as u64, &memory, at..at + BLOCK)
    };
    let requests: Vec<_> = (0..1_000_000).map(request).collect();
    time(runtime, stream.as_ref(), &requests[..BLOCKS])?;
    for count in [10_000, 100_000, 1_000_000] {
        let (nanoseconds, bytes) = peak(|| time(runtime, stream.as_ref(), &requests[..count]));
        let (nanoseconds, bytes) = (nanoseconds?, bytes / count as f64);
        println!(
            "{count:>7} requests on {kind:?} memory: {nanoseconds:.0} ns and {bytes:.0} bytes each"
        );
    }
    runtime.remove("file://batch")
}

fn targets(runtime: &StorageRuntime) -> Result<()> {
    let uris: Vec<_> = (0..100_000).map(|n| format!("file://{}/{n}", n % 100)).collect();
    uris.iter().try_for_each(|uri| filled(runtime, uri, 1).map(drop))?;
    let memory = runtime.allocate(BLOCKS * BLOCK, MemoryKind::Host)?;
    let mut open = Vec::new();
    for count in [10_000, 100_000] {
        let (start, new) = (Instant::now(), &uris[open.len()..count]);
        let (opened, bytes) =
            peak(|| new.iter().map(|uri| runtime.open(uri)).collect::<Result<Vec<_>>>());
        let [opening, bytes] =
            [start.elapsed().as_nanos() as f64, bytes].map(|all| all / new.len() as f64);
        open.extend(opened?);
        let request = |(n, target)| {
            Request::read(target, 0, &memory, n % BLOCKS * BLOCK..(n % BLOCKS + 1) * BLOCK)
        };
        let requests: Vec<_> = open.iter().enumerate().map(request).collect();
        let (some, all) = (time(runtime, None, &requests[..256])?, time(runtime, None, &requests)?);
        println!(
            "{count:>7} open targets: {opening:.0} ns and {bytes:.0} bytes each; a request takes \
             {some:.0} ns on 256 of them, and {all:.0} ns on all"
        );
    }
    Ok(())
}

fn idle(what: &str) {
    let cpu = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap_or_default();
    let (before, time) = (cpu(), Duration::from_secs(2));
    std::thread::sleep(time);
    println!("{what}: {:.3}% of a core", 100.0 * (cpu() - before).div_duration_f64(time));
}

fn main() -> Result<()> {
    let store = Store::local_in("/dev/shm".as_ref(), "auto");
    let has_gpu = !tutti::accelerators()?.is_empty();
    let runtime = StorageRuntime::new(&store.spec.clone().profile(if has_gpu {
        Profile::Cuda
    } else {
        Profile::Host
    }))?;
    batches(&runtime, MemoryKind::Host)?;
    if has_gpu {
        batches(&runtime, MemoryKind::Device)?;
    }
    targets(&runtime)?;
    idle("Idle");
    if has_gpu {
        let _prepared = runtime.prepare(&[])?;
        idle("Idle with a prepared batch");
    }
    Ok(())
}
