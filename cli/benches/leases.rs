//! 200 clients, each with its own connection, make 100,000 pairs of acquire and release on a real
//! `tutti daemon`. It fails if a queue leaks, or if the daemon's memory ever reaches 50 MiB.
//!
//! `cargo bench --bench leases`. `TUTTI_BENCH_BINARY` names another `tutti` to measure.

use std::error::Error;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::Barrier;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use tutti_daemon_protocol::wire::{AcquireNvmeSlicesRequest, ReleaseRequest};
use tutti_daemon_protocol::{Client, Endpoint};

const CLIENTS: usize = 200;
const PAIRS: usize = 100_000;
const DRIVES: i32 = 4;
const MEMORY_MIB_MAX: f64 = 50.0;

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

struct Daemon(Child);

impl Drop for Daemon {
    fn drop(&mut self) {
        _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

fn main() -> Result<()> {
    println!("{CLIENTS} clients, {PAIRS} pairs, on 1 to {DRIVES} drives each");
    ["unix:daemon.sock", "127.0.0.1:0"].into_iter().try_for_each(measure)
}

fn measure(listen: &str) -> Result<()> {
    let dir = tempfile::tempdir()?;
    let mut config = format!(
        "grpc: {{endpoint: '{listen}'}}\naccelerators: [{{accel_id: -1, view_root: views}}]\nnvmes:\n"
    );
    for id in 0..DRIVES {
        // Exactly enough for all clients at once, so a leak would soon cause a refusal.
        let rest = format!("create: true, queue_capacity: {}", 4 * CLIENTS);
        config += &format!("- {{device_id: {id}, backing_mount_path: d{id}, {rest}}}\n");
    }
    fs::write(dir.path().join("daemon.yaml"), config)?;
    let binary = env::var_os("TUTTI_BENCH_BINARY").unwrap_or(env!("CARGO_BIN_EXE_tutti").into());
    let mut command = Command::new(binary);
    command.args(["daemon", "-c", "daemon.yaml"]).current_dir(&dir).stdout(Stdio::piped());
    let mut daemon = Daemon(command.spawn()?);
    let ready = BufReader::new(daemon.0.stdout.take().ok_or("no pipe")?).lines().next();
    let ready = ready.ok_or("the daemon did not start")??;
    let endpoint: Endpoint = ready.split(' ').nth(3).ok_or("no endpoint")?.parse()?;

    let clients =
        (0..CLIENTS).map(|_| Client::new(&endpoint)).collect::<tutti::Result<Vec<_>>>()?;
    clients.iter().try_for_each(|client| client.accelerators().map(drop))?;
    let (gate, start) = (Barrier::new(CLIENTS), Instant::now());
    let timings = thread::scope(|scope| {
        let threads = Vec::from_iter(clients.iter().map(|c| scope.spawn(|| pairs(c, &gate))));
        threads.into_iter().map(|one| one.join().map_err(|_| "a client panicked")?).collect()
    });
    let seconds = start.elapsed().as_secs_f64();
    let timings: Result<Vec<_>> = timings;
    let (acquires, releases) = timings?.into_iter().flatten().unzip();

    let leaked: u32 = clients[0].resources()?.iter().map(|drive| drive.reserved_queues).sum();
    let status = fs::read_to_string(format!("/proc/{}/status", daemon.0.id()))?;
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).ok_or("no VmHWM")?;
    let peak_mib = peak.trim_end_matches("kB").trim().parse::<f64>()? / 1024.0;
    println!("\n{listen}: {:.0} pairs per second", PAIRS as f64 / seconds);
    print_latencies("acquire", acquires);
    print_latencies("release", releases);
    println!("  daemon's peak memory {peak_mib:.1} MiB, {leaked} queues leaked");
    if leaked > 0 || peak_mib >= MEMORY_MIB_MAX {
        return Err(format!("no queue may leak, and the limit is {MEMORY_MIB_MAX} MiB").into());
    }
    Ok(())
}

/// Runs one client's share of the pairs, and returns the latency of each acquire and release.
fn pairs(client: &Client, gate: &Barrier) -> Result<Vec<(Duration, Duration)>> {
    gate.wait();
    let pair = |number: usize| {
        let device_ids = Vec::from_iter(0..(number as i32 % (DRIVES + 1)));
        let request = AcquireNvmeSlicesRequest {
            accel_id: -1,
            selection: device_ids.len().min(2) as i32,
            device_ids,
            client_pid: std::process::id(),
            ..AcquireNvmeSlicesRequest::default()
        };
        let start = Instant::now();
        let grant =
            client.call(|mut stub| async move { stub.acquire_nvme_slices(request).await })?;
        let acquired = Instant::now();
        let request = ReleaseRequest { allocation_id: grant.allocation_id };
        let answer = client.call(|mut stub| async move { stub.release(request).await })?;
        if !answer.success || answer.already_released {
            return Err(format!("a pair failed: {} {answer:?}", grant.error_message).into());
        }
        Ok((acquired - start, acquired.elapsed()))
    };
    (0..PAIRS / CLIENTS).map(pair).collect()
}

fn print_latencies(name: &str, mut times: Vec<Duration>) {
    times.sort_unstable();
    let [p50, p99, p999] = [500, 990, 999].map(|per_mille| times[times.len() * per_mille / 1000]);
    println!("  {name} p50 {p50:.1?}, p99 {p99:.1?}, p99.9 {p999:.1?}");
}
