//! One random run: processes that put, get, delete and flush, while owners are killed or close, the
//! power fails, clients are stopped, and drives leave, return and join.

use std::sync::Arc;

use fastrand::Rng;
use rustix_futex_sync::Mutex;
use tutti::{Code, StorageRuntime};

use super::client::Process;
use super::disk::Disk;
use super::hooks::IS_STEPPED;
use super::model::{KEYS, Model};
use super::plugin::{self, DISK, SharedDisk};
use crate::backend::StoreBackend;
use crate::client::link::Link;
use crate::drives::ListedDrive;
use crate::format::StoreId;
use crate::log::{Log, Writer, closed};
use crate::options::Options;
use crate::owner::Owner;
use crate::owner::session::Session;
use crate::owner::witness::Witness;
use crate::protocol::message::{ClientDrives, Hello, Json, Request};

const STEPS: usize = 150;
const PROCESSES_MAX: usize = 4;

/// What the processes of a history share.
pub(super) struct World {
    pub(super) random: Rng,
    pub(super) disk: SharedDisk,
    pub(super) runtime: Arc<StorageRuntime>,
    pub(super) drives: Vec<ListedDrive>,
    pub(super) model: Model,
    /// How many keys of each namespace it uses.
    pub(super) keys: u8,
    /// Whether the store is so small that any value may be evicted.
    pub(super) evicts: bool,
    /// Whether a process has attached to the present owner.
    pub(super) is_shared: bool,
}

pub(super) struct History {
    world: World,
    capacity_bytes: u64,
    owner: Option<Arc<Owner>>,
    /// Those of earlier owners stay until they have finished what they had in flight.
    processes: Vec<Process>,
    /// How many of the drives the next owner lists.
    listed: usize,
    /// How many drives the store was made on, once it has been.
    founders: usize,
    /// If not set, every owner starts on a machine that knows nothing of the store, as a new pod does.
    has_witness: bool,
    has_lost_a_drive: bool,
    ids: Vec<StoreId>,
}

impl World {
    pub(super) fn is_killed(&self) -> bool {
        self.disk.lock().is_killed
    }

    fn away(&self) -> Vec<usize> {
        (0..self.drives.len()).filter(|&drive| self.disk.lock().is_away(drive)).collect()
    }

    pub(super) fn has_fault(&self) -> bool {
        self.is_killed() || !self.away().is_empty()
    }

    pub(super) fn value_bytes(&mut self) -> usize {
        match self.random.u8(..4) {
            0 => self.random.usize(3..300),
            1 => 4096,
            _ if self.evicts => self.random.usize(30_000..100_000),
            _ => self.random.usize(3..20_000),
        }
    }
}

impl History {
    pub(super) fn run(seed: u64) {
        let mut history = Self::new(Rng::with_seed(seed));
        for _ in 0..STEPS {
            history.step();
        }
        history
            .world
            .away()
            .into_iter()
            .for_each(|drive| history.world.disk.lock().set_away(drive, false));
        history.world.disk.lock().changes_left = None;
        history.end_owner(true);
        history.open();
        assert!(history.owner.is_some());
    }

    fn new(mut random: Rng) -> Self {
        let count = [1, 1, 2, 3, 4][random.usize(..5)];
        let disk = Arc::new(Mutex::new(Disk::new(count, random.fork())));
        IS_STEPPED.set(true);
        DISK.set(Some(disk.clone()));
        let runtime = plugin::start(count);
        let drive = |drive| {
            let scheme = plugin::scheme(drive);
            let backend =
                StoreBackend::new(runtime.clone(), &Options::existing(), Some(&scheme), count > 1);
            // It has no directory for a socket, but here every process calls the owner directly.
            ListedDrive::new(StoreBackend { is_shareable: true, ..backend.unwrap() })
        };
        let (drives, evicts) = ((0..count).map(drive).collect(), random.bool());
        Self {
            capacity_bytes: count as u64 * if evicts { 600 << 10 } else { 8 << 20 },
            owner: None,
            processes: Vec::new(),
            listed: count - usize::from(count > 1 && random.bool()),
            founders: 0,
            has_witness: random.bool(),
            has_lost_a_drive: false,
            ids: Vec::new(),
            world: World {
                keys: random.u8(3..=KEYS as u8),
                random,
                disk,
                runtime,
                drives,
                model: Model::default(),
                evicts,
                is_shared: false,
            },
        }
    }

    fn step(&mut self) {
        match (self.owner.clone(), self.world.random.u8(..100)) {
            (_, 0..4) => self.world.disk.lock().changes_left = Some(self.world.random.u32(..12)),
            (_, 4..8) => self.move_a_drive(),
            (None, _) => self.open(),
            (Some(_), 8..10) => self.end_owner(false),
            (Some(_), 10) => self.end_owner(true),
            (Some(owner), 11) => self.close(&owner),
            (Some(owner), 12..17) => self.attach(&owner),
            (Some(owner), 17..23) => self.run_background_work(&owner),
            (Some(_), _) => self.step_a_process(),
        }
        // The moment after an eviction is brief, and so gets more than its share of kills.
        let is_evicting = |log: Arc<Log>| !log.state().index.evicted.is_empty();
        let is_ripe = self.owner.iter().flat_map(|owner| owner.each_log()).any(is_evicting);
        if is_ripe && self.world.random.u8(..8) == 0 {
            self.end_owner(false);
        }
        if self.world.is_killed() {
            let is_power_cut = self.world.random.bool();
            self.end_owner(is_power_cut);
        }
        if !self.has_witness {
            self.clear_witnesses();
        }
        let used_bytes = self.world.disk.lock().used_bytes();
        assert!(
            self.has_lost_a_drive || self.owner.is_none() || used_bytes <= self.capacity_bytes,
            "over capacity"
        );
    }

    fn step_a_process(&mut self) {
        let (world, count) = (&mut self.world, self.processes.len());
        let index = world.random.usize(..count);
        let process = &mut self.processes[index];
        let is_linked = process.link.breakage().is_none();
        match world.random.u8(..100) {
            0..60 if !process.is_idle() => {
                // Most work ends soon after it starts, and some is left for much later.
                process.advance(world);
                while !process.is_idle() && !world.is_killed() && world.random.u8(..4) > 0 {
                    process.advance(world);
                }
            }
            _ if !is_linked && process.is_idle() => drop(self.processes.remove(index)),
            _ if !is_linked => {}
            0..72 => process.put(world),
            72..80 => process.delete(world),
            80..86 => process.flush(world),
            86..90 => process.start_get(world),
            90 => process.clear(world),
            // It has been stopped for too long, and will go on with what it has in flight.
            91..93 if process.is_remote => drop(process.link.break_off(closed())),
            93 if process.is_remote => {
                process.link.break_off(closed());
                self.processes.remove(index);
            }
            94 if world.evicts => {
                let bytes = world.drives.len() as u64 * world.random.u64(600 << 10..900 << 10);
                // Until a resize has ended, the store may have either capacity.
                self.capacity_bytes = self.capacity_bytes.max(bytes);
                if process.link.call(Request::Resize(bytes)).is_ok() && !world.is_killed() {
                    self.capacity_bytes = bytes;
                }
            }
            _ => process.check_all(world),
        }
    }

    fn open(&mut self) {
        let world = &mut self.world;
        if self.founders > 0 && world.random.bool() {
            self.listed = world.drives.len();
        }
        let list = |drive: &ListedDrive| {
            let backend =
                drive.backend.clone().map(|it| StoreBackend { is_in_set: self.listed > 1, ..it });
            ListedDrive { backend, ..drive.clone() }
        };
        let listed: Vec<_> = world.drives[..self.listed].iter().map(list).collect();
        let options = Options::new(self.capacity_bytes).keep_capacity(true);
        let owner = match Owner::open(&listed, &options, || false) {
            Ok(owner) => owner,
            Err(error) => {
                let away = world.away();
                let has_no_drive = (0..self.listed).all(|drive| away.contains(&drive));
                let lacks_quorum = error.code() == Code::NotReady && !away.is_empty();
                return assert!(
                    world.is_killed()
                        || has_no_drive && error.code() == Code::DeviceError
                        || lacks_quorum && !self.has_witness,
                    "{error}"
                );
            }
        };
        self.ids.push(owner.common.id);
        (world.is_shared, self.owner) = (false, Some(owner.clone()));
        if !world.is_killed() {
            self.founders = if self.founders == 0 { self.listed } else { self.founders };
            self.add_process(Session::local(&owner), false);
        }
    }

    fn attach(&mut self, owner: &Arc<Owner>) {
        let backends = || self.world.drives.iter().map(|drive| drive.backend.as_ref().unwrap());
        let contract = backends().next().unwrap().info.contract.clone();
        let drives = ClientDrives {
            contract,
            fingerprints: backends().map(|it| Some(it.fingerprint)).collect(),
        };
        if self.processes.len() < PROCESSES_MAX
            && let Ok(session) = Session::attach(
                owner,
                Hello { process: Json(None), drives: Some(drives), remote: None },
            )
            && !self.world.is_killed()
        {
            self.world.is_shared = true;
            self.world.model.share();
            self.add_process(session, true);
        }
    }

    fn add_process(&mut self, session: Session, is_remote: bool) {
        self.processes
            .push_mut(Process::new(Link::local(session.into(), Default::default()), is_remote))
            .check_all(&mut self.world);
    }

    fn run_background_work(&mut self, owner: &Arc<Owner>) {
        for log in owner.each_log() {
            let _ = log.as_writer(match self.world.random.u8(..4) {
                0 => |writer: &mut Writer| writer.sweep(true),
                1 => probe,
                2 => Writer::settle_tombstones,
                _ => continue,
            });
        }
        owner.tick();
    }

    /// Takes a drive away, or brings one back. One of the store's first drives stays, if it has several.
    fn move_a_drive(&mut self) {
        let (world, founders) = (&mut self.world, self.founders);
        let (drive, away) = (world.random.usize(..world.drives.len()), world.away());
        let another_stays = (0..founders).any(|other| other != drive && !away.contains(&other));
        // With no witness, nothing can tell most of the drives that the rest ran on without them.
        let half_stays = 2 * (away.len() + 1) <= founders;
        if away.contains(&drive) {
            world.disk.lock().set_away(drive, false);
        } else if founders > 0
            && (world.drives.len() == 1 || another_stays && (self.has_witness || half_stays))
        {
            world.disk.lock().set_away(drive, true);
            self.has_lost_a_drive = true;
        } else {
            return;
        }
        world.model.forfeit_drive(drive);
        // A drive that has come back counts as failed until it has been probed.
        self.owner.iter().flat_map(|it| it.each_log()).filter(|_| away.contains(&drive)).for_each(
            |log| {
                let _ = log.as_writer(probe);
            },
        );
    }

    fn close(&mut self, owner: &Arc<Owner>) {
        self.processes.iter().for_each(|process| drop(process.link.break_off(closed())));
        if owner.close().is_ok() && !self.world.is_killed() && !owner.has_unrecorded_absence() {
            self.world.model.flush();
        }
        self.end_owner(false);
    }

    /// Kills the owner, and with a power cut every other process too.
    fn end_owner(&mut self, is_power_cut: bool) {
        self.world.disk.lock().is_killed = true;
        self.processes.iter().for_each(|process| drop(process.link.break_off(closed())));
        self.processes.retain(|process| process.is_remote && !is_power_cut);
        self.owner.take().iter().for_each(|owner| owner.abandon());
        let mut disk = self.world.disk.lock();
        (disk.is_killed, disk.changes_left) = (false, None);
        if is_power_cut {
            disk.cut_power();
        }
        self.world.model.crash(is_power_cut);
    }

    fn clear_witnesses(&mut self) {
        self.ids.dedup();
        self.ids.iter().for_each(|&id| Witness::of(id).clear());
    }
}

fn probe(writer: &mut Writer) -> tutti::Result<()> {
    writer.probe();
    Ok(())
}

impl Drop for History {
    fn drop(&mut self) {
        self.end_owner(true);
        self.clear_witnesses();
        DISK.take();
        IS_STEPPED.set(false);
    }
}
