//! An open object: its size, its space and its durability.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use rustix_futex_sync::Mutex;
use tutti_drives::{Extent, File, Layout, OpeningSize};
use tutti_sdk::{Code, Direction, ParcelType, Result, Target};

use crate::descriptor::Descriptor;
use crate::shards::{RESIZE_LOCK, Shards};
use crate::site::intent_beside;
use tutti_drives::stripe::{RECORD_ALIGN_BYTES, Record};
use tutti_drives::{for_each_drive, on_drive};

/// What the open targets of each object share, by the address of the first file that they share.
#[derive(Default)]
pub(crate) struct Registry(Mutex<HashMap<usize, Weak<State>>>);

struct State {
    /// The shards are padded, so only this keeps one target from reading past another's shrink.
    known_size: AtomicU64,
    /// Of the first descriptor when a queue last read the size from it, or above every CRC.
    descriptor_crc: AtomicU64,
    /// Held while the size is read or changed, so that an older one never replaces a newer.
    sizing: Mutex<()>,
    /// Whether this runtime has made padding that it has not written.
    has_new_padding: AtomicBool,
    /// Keeps the key from being reused.
    file: Arc<File>,
    registry: Arc<Registry>,
}

impl Drop for State {
    fn drop(&mut self) {
        let (mut states, key) = (self.registry.0.lock(), Arc::as_ptr(&self.file) as usize);
        if states.get(&key).is_some_and(|state| std::ptr::eq(state.as_ptr(), self)) {
            states.remove(&key);
        }
    }
}

pub(crate) struct Object {
    shards: Shards,
    state: Arc<State>,
    opening_size: OpeningSize,
}

impl ParcelType for Object {
    const TYPE_ID: &'static str = "striped-local-nvme-payload";
    const VERSION: u32 = 1;
}

impl Object {
    pub(crate) fn new(shards: Shards, registry: &Arc<Registry>, is_new: bool) -> Self {
        let file = shards.descriptors.first().unwrap_or(&shards.data[0]);
        let mut states = registry.0.lock();
        let entry = states.entry(Arc::as_ptr(file) as usize).or_default();
        let state = entry.upgrade().unwrap_or_else(|| {
            Arc::new(State {
                known_size: AtomicU64::new(shards.size),
                descriptor_crc: AtomicU64::new(u64::MAX),
                sizing: Mutex::default(),
                has_new_padding: AtomicBool::new(is_new),
                file: file.clone(),
                registry: registry.clone(),
            })
        });
        *entry = Arc::downgrade(&state);
        drop(states);
        let opening_size = OpeningSize::new(shards.size);
        // Either size may be the older. Too small a one costs only a fresh look.
        state.known_size.fetch_min(shards.size, Relaxed);
        Self { shards, state, opening_size }
    }

    fn stored_size(&self) -> Result<u64> {
        let Shards { geometry, data, descriptors, .. } = &self.shards;
        let Some(first) = descriptors.first() else {
            let shortest = data
                .iter()
                .try_fold(u64::MAX, |least, file| file.size().map(|size| size.min(least)));
            return Ok(geometry.size_of_whole_stripes(shortest?));
        };
        let read = Descriptor::read(first).or_else(|_| {
            // Another process may have been halfway through writing it.
            let _lock = first.lock(RESIZE_LOCK).ok();
            Descriptor::read(first)
        });
        Ok(read.map_err(on_drive(0))?.size)
    }

    /// Updates the known size if the first descriptor has changed. Padding hides another runtime's
    /// shrink from the shards.
    fn follow_resize(&self) -> Result<()> {
        let Some(first) = self.shards.descriptors.first() else { return Ok(()) };
        let crc =
            u64::from(crc_fast::crc32_iscsi(first.read_record(&mut [0; RECORD_ALIGN_BYTES])?));
        // A resize that has the lock sets the size itself, and may be waiting for this very queue.
        if self.state.descriptor_crc.load(Relaxed) != crc
            && let Some(_sizing) = self.state.sizing.try_lock()
        {
            self.state.known_size.store(Descriptor::read(first)?.size, Relaxed);
            self.state.descriptor_crc.store(crc, Relaxed);
        }
        Ok(())
    }

    /// Fails if a drive is away, or if the object has lost some of its shards or of `records`. One
    /// that has lost them all was removed, and like an open file it works until it is closed.
    fn expect_files(&self, records: &[Arc<File>]) -> Result<()> {
        let data = &self.shards.data;
        let mut drives = data.iter().enumerate();
        drives.try_for_each(|(drive, file)| file.expect_mounted().map_err(on_drive(drive)))?;
        let files = || data.iter().enumerate().chain(records.iter().enumerate());
        let lost = || {
            let lost = files().find(|(_, file)| file.is_unlinked());
            lost.filter(|_| !files().all(|(_, file)| file.is_unlinked()))
        };
        // A removal takes the files one by one, and has its intent there until it has them all.
        if lost().is_none() || intent_beside(&data[0].place()).exists()? {
            return Ok(());
        }
        lost().map_or(Ok(()), |(drive, file)| {
            Err(on_drive(drive)(Code::DataLoss.error(format!(
                "{} was deleted while in use, so the object is lost; remove it and store it again",
                file.place()
            ))))
        })
    }

    /// Gives every drive the size in `wanted`, durably. The first `kept` bytes stay as they are.
    fn reshape(&self, wanted: &Descriptor, kept: u64) -> Result<()> {
        let Shards { geometry, data, descriptors, .. } = &self.shards;
        for_each_drive(data.len(), |drive| {
            let (file, padding) = (&data[drive], geometry.padding(drive, kept));
            file.set_length(padding.end)?;
            file.discard(padding.clone())?;
            file.reserve(padding)?;
            file.resize(geometry.shard_bytes(wanted.size))?;
            file.flush()?;
            if drive == 0 {
                return Ok(());
            }
            wanted.for_shard(drive).store(&descriptors[drive])?;
            descriptors[drive].flush()
        })?;
        wanted.store(&descriptors[0]).map_err(on_drive(0))
    }

    /// Tutti C++ refuses files with space that is reserved but was never written.
    fn write_padding(&self) -> Result<()> {
        let Shards { geometry, data, descriptors, .. } = &self.shards;
        let _lock = descriptors[0].lock(RESIZE_LOCK)?;
        let size = Descriptor::read(&descriptors[0])?.size;
        let write = |(drive, file): (usize, &Arc<File>)| {
            file.write_zero_pages(geometry.padding(drive, size)).map_err(on_drive(drive))
        };
        data.iter().enumerate().try_for_each(write)
    }
}

impl Target for Object {
    fn size(&self) -> Result<u64> {
        if let Some(size) = self.opening_size.take() {
            return Ok(size);
        }
        let _sizing = self.state.sizing.lock();
        let size = self.stored_size()?;
        self.state.known_size.store(size, Relaxed);
        Ok(size)
    }

    /// The first descriptor has the size that counts. It durably takes the smaller size before any
    /// shard changes, and the new one after all have, so the shards are never too short for it.
    fn resize(&self, size: u64) -> Result<()> {
        let Some(first) = self.shards.descriptors.first() else {
            return Err(Code::Unsupported.error(
                "shards with no descriptors keep no exact size; copy the bytes to a new object",
            ));
        };
        self.shards.data.iter().try_for_each(|file| file.expect_writable())?;
        self.expect_files(&self.shards.descriptors)?;
        let _sizing = self.state.sizing.lock();
        let _lock = first.lock(RESIZE_LOCK)?;
        let old = Descriptor::read(first)?;
        if old.size != size || old.resizing {
            let kept = old.size.min(size);
            let sized = |size, resizing| Descriptor { size, resizing, ..old.clone() };
            sized(kept, true).store(first)?;
            self.state.known_size.store(kept, Relaxed);
            self.state.has_new_padding.store(true, Relaxed);
            first.flush()?;
            // If one drive cannot grow, the others give their new space back.
            self.reshape(&sized(size, false), kept)
                .inspect_err(|_| drop(self.reshape(&sized(kept, false), kept)))?;
        }
        self.state.known_size.store(size, Relaxed);
        Ok(())
    }

    fn discard(&self, offset: u64, length: u64) -> Result<()> {
        let Shards { geometry, data, descriptors, .. } = &self.shards;
        self.expect_files(descriptors)?;
        data.iter().enumerate().try_for_each(|(drive, file)| {
            let bytes = geometry.bytes_in_shard(drive, offset)
                ..geometry.bytes_in_shard(drive, offset + length);
            file.discard(bytes).map_err(on_drive(drive))
        })
    }

    fn flush(&self) -> Result<()> {
        let Shards { data, descriptors, .. } = &self.shards;
        self.expect_files(descriptors)?;
        if self.state.has_new_padding.swap(false, Relaxed) {
            self.write_padding()
                .inspect_err(|_| self.state.has_new_padding.store(true, Relaxed))?;
        }
        for_each_drive(data.len(), |drive| {
            data[drive].flush()?;
            descriptors.get(drive).map_or(Ok(()), File::flush)
        })?;
        self.expect_files(descriptors)
    }
}

impl Layout for Object {
    const DATAPATH: &'static str = "striped-local-nvme";
    const CAN_GO_STALE: bool = true;

    fn files(&self) -> &[Arc<File>] {
        &self.shards.data
    }

    fn locate(&self, offset: u64) -> Extent {
        self.shards.geometry.locate(offset)
    }

    fn known_size(&self) -> u64 {
        self.state.known_size.load(Relaxed)
    }

    fn revalidate(&self, direction: Direction) -> Result<()> {
        // A request needs only its shards, so it goes on if the descriptor cannot be read.
        let _ = self.follow_resize();
        if direction == Direction::Write { self.expect_files(&[]) } else { Ok(()) }
    }
}
