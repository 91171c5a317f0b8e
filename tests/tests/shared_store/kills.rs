//! Random kills among four workers, each of which is started again.
//!
//! `TUTTI_TEST_KILLS` sets how many kills each case makes (default 20).

use std::collections::VecDeque;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::Child;
use std::time::{Duration, Instant};

use crate::handle::{Interface, SIZES, lock_holder};
use crate::model::{Model, PROCESSES};
use crate::worker::{self, Job};
use crate::{MIB, eventually, sandbox, this_program};

/// The owner may act on a request after its sender's kill. Nobody changes its keys for this long.
const LATE_REQUEST: Duration = Duration::from_secs(1);
/// What a kill may leave unused of each drive: the space that its victim and others had reserved.
const KILL_WASTE_BYTES: u64 = MIB / 2;

#[derive(Default)]
struct Summary {
    kills: u64,
    owner_kills: u64,
    stores: u64,
    checks: u64,
    passing_misses: u64,
    longest_handover: Duration,
}

/// The life of one store.
struct Round {
    job: Job,
    model: &'static Model,
    workers: [Child; PROCESSES],
    /// Killed processes whose keys have not been released.
    killed: VecDeque<(u32, Instant)>,
}

pub(crate) fn lose_nothing_flushed(directories: &[PathBuf]) {
    run(directories, 256 * MIB, true);
}

pub(crate) fn leave_no_stale_value_in_a_store_that_evicts(directories: &[PathBuf]) {
    run(directories, 12 * MIB, false);
}

/// A store that must not evict is checked and made again whenever it is nearly full.
fn run(directories: &[PathBuf], capacity_bytes: u64, never_evicts: bool) {
    let kills = std::env::var("TUTTI_TEST_KILLS").map_or(20, |text| text.parse().unwrap());
    let mut summary = Summary::default();
    while summary.kills < kills {
        let model = std::env::temp_dir().join(format!("model{}", summary.stores));
        let job =
            Job { directories: directories.into(), capacity_bytes, never_evicts, model, slot: 0 };
        let mut round = Round::start(job);
        while summary.kills < kills && !round.job.is_spent(round.model) {
            sandbox::die_if_hung();
            round.kill_one(&mut summary);
            if summary.kills % 100 == 0 {
                println!("{} of {kills} kills", summary.kills);
            }
        }
        round.finish(&mut summary);
    }
    let Summary { kills, owner_kills, stores, checks, passing_misses, longest_handover } = summary;
    println!(
        "{kills} kills ({owner_kills} of owners) in {stores} stores of {} MiB on {} drives: {checks} \
         gets checked, {passing_misses} passing misses, longest handover {longest_handover:.0?}",
        capacity_bytes / MIB,
        directories.len()
    );
}

fn start_worker(job: &Job, slot: usize) -> Child {
    let job = serde_json::to_string(&Job { slot, ..job.clone() }).unwrap();
    this_program(worker::FLAG).arg(job).spawn().unwrap()
}

impl Round {
    fn start(job: Job) -> Self {
        let (model, workers) =
            (Model::map(&job.model), std::array::from_fn(|slot| start_worker(&job, slot)));
        let mut round = Self { job, model, workers, killed: VecDeque::new() };
        round.wait_until("every worker has opened the store", |it| it.open_workers() == PROCESSES);
        round
    }

    fn open_workers(&self) -> usize {
        let workers = self.workers.iter().zip(&self.model.opened);
        workers.filter(|(worker, opened)| opened.get() == u64::from(worker.id())).count()
    }

    fn wait_until(&mut self, what: &str, holds: impl Fn(&Self) -> bool) {
        eventually(what, || {
            for worker in &mut self.workers {
                assert_eq!(worker.try_wait().unwrap(), None, "a worker has failed");
            }
            while let Some((pid, _)) = self.killed.pop_front_if(|it| it.1.elapsed() > LATE_REQUEST)
            {
                self.model.release_keys_of(pid);
            }
            holds(self)
        });
    }

    fn kill_one(&mut self, summary: &mut Summary) {
        // Two that have the store open survive, so that it stays shared.
        self.wait_until("three workers have the store open", |it| it.open_workers() >= 3);
        let checks = self.model.checks.get() + fastrand::u64(..10).pow(2);
        self.wait_until("the workers have gone on", |it| it.model.checks.get() >= checks);
        let holder = lock_holder(&self.job.directories);
        let owner = self.workers.iter().position(|worker| Some(worker.id()) == holder);
        let slot = owner.filter(|_| fastrand::bool()).unwrap_or(fastrand::usize(..PROCESSES));
        let (victim, start) = (&mut self.workers[slot], Instant::now());
        let status = victim.kill().and_then(|()| victim.wait()).unwrap();
        assert_eq!(status.signal(), Some(libc::SIGKILL), "a worker has failed");
        self.killed.push_back((victim.id(), start));
        let kills = self.model.kills.add(1);
        self.workers[slot] = start_worker(&self.job, slot);
        summary.kills += 1;
        summary.owner_kills += u64::from(owner == Some(slot));

        // Otherwise the next kill may come during the handover.
        if fastrand::u8(..4) != 0 {
            self.wait_until("a change succeeds", |it| {
                it.model.kills_outlived.get() == kills || it.job.is_spent(it.model)
            });
            if owner == Some(slot) {
                summary.longest_handover = summary.longest_handover.max(start.elapsed());
            }
        }
        let used_bytes = disk_use(&self.job.directories);
        assert!(used_bytes <= self.job.capacity_bytes, "the store takes {used_bytes} bytes");
    }

    /// Ends the workers, checks every key from this process, and removes the store.
    fn finish(mut self, summary: &mut Summary) {
        let (model, drives) = (self.model, self.job.directories.len() as u64);
        // A store that should evict must have been filled twice.
        self.wait_until("the workers have done enough", |Self { job, .. }| {
            job.never_evicts || model.charged_bytes.get() > 2 * job.capacity_bytes
        });
        model.is_ending.set(1);
        for worker in &mut self.workers {
            assert!(worker.wait().unwrap().success(), "a worker has failed");
        }
        let (job, handle) = (&self.job, self.job.open());
        for size in 0..SIZES.len() {
            worker::check(job, model, &handle, &Model::ordered_keys(size), Interface::Plain);
        }
        let status = handle.store.status().unwrap();
        assert!(status.healthy && status.statistics.damaged == 0 && status.bytes > 0, "{status:?}");
        // The newest segment of each drive may be empty, and has a 64th of its share.
        let (charged_bytes, kills) = (model.charged_bytes.get(), model.kills.get());
        let most = charged_bytes + job.capacity_bytes / 32 + kills * drives * KILL_WASTE_BYTES;
        assert!(status.statistics.used_bytes <= most, "{kills} kills, {charged_bytes}: {status:?}");
        handle.store.close().unwrap();
        for directory in &job.directories {
            fs::remove_dir_all(directory).and_then(|()| fs::create_dir(directory)).unwrap();
        }
        summary.stores += 1;
        summary.checks += model.checks.get();
        summary.passing_misses += model.passing_misses.get();
    }
}

/// It counts only files that still exist after all were measured, as those existed at the same time.
fn disk_use(directories: &[PathBuf]) -> u64 {
    let files = directories.iter().flat_map(|directory| fs::read_dir(directory).unwrap());
    let paths = files.map(|file| file.unwrap().path());
    let measured = paths.filter_map(|path| Some((path.metadata().ok()?.blocks() * 512, path)));
    Vec::from_iter(measured).iter().filter(|(_, path)| path.exists()).map(|(bytes, _)| bytes).sum()
}
