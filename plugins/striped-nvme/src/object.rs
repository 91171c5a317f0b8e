//! An open object: its size, its space and its durability.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use rustix_futex_sync::Mutex;
use tutti_drives::stripe::{RECORD_ALIGN_BYTES, Record};
use tutti_drives::{Extent, File, Layout, OpeningSize, for_each_drive, on_drive};
use tutti_sdk::{Code, Direction, ParcelType, Result, Target};

use crate::descriptor::Descriptor;
use crate::drives::map_drives;
use crate::layout::INTENT_SUFFIX;
use crate::shards::{RESIZE_LOCK, Shards};

/// The state that all of an object's open targets share, keyed by the address of its first [`File`].
#[derive(Default)]
pub(crate) struct OpenObjects(Mutex<HashMap<usize, Weak<SharedState>>>);

struct SharedState {
    /// The object's size. Shards are padded, so only this stops reads past another target's shrink.
    known_size: AtomicU64,
    /// The CRC of drive 0's descriptor when a queue last read the size from it. `u64::MAX` at first.
    descriptor_crc: AtomicU64,
    /// Held while the size is read or changed, so that an older size never replaces a newer.
    size_lock: Mutex<()>,
    /// Whether this runtime has reserved padding that the next flush must write.
    has_new_padding: AtomicBool,
    /// Held so that its address, the key in [`OpenObjects`], is not reused.
    file: Arc<File>,
    open_objects: Arc<OpenObjects>,
}

impl Drop for SharedState {
    fn drop(&mut self) {
        let (mut states, key) = (self.open_objects.0.lock(), Arc::as_ptr(&self.file) as usize);
        if states.get(&key).is_some_and(|state| std::ptr::eq(state.as_ptr(), self)) {
            states.remove(&key);
        }
    }
}

pub(crate) struct StripedObject {
    shards: Shards,
    state: Arc<SharedState>,
    opening_size: OpeningSize,
}

impl ParcelType for StripedObject {
    const TYPE_ID: &'static str = "striped-local-nvme-payload";
    const VERSION: u32 = 1;
}

impl StripedObject {
    pub(crate) fn new(shards: Shards, open_objects: &Arc<OpenObjects>, is_new: bool) -> Self {
        let file = shards.descriptors.first().unwrap_or(&shards.data[0]);
        let mut states = open_objects.0.lock();
        let entry = states.entry(Arc::as_ptr(file) as usize).or_default();
        let state = entry.upgrade().unwrap_or_else(|| {
            Arc::new(SharedState {
                known_size: AtomicU64::new(shards.size),
                descriptor_crc: AtomicU64::new(u64::MAX),
                size_lock: Mutex::default(),
                has_new_padding: AtomicBool::new(is_new),
                file: file.clone(),
                open_objects: open_objects.clone(),
            })
        });
        *entry = Arc::downgrade(&state);
        drop(states);
        let opening_size = OpeningSize::new(shards.size);
        // Either size may be stale. The smaller is safe: a request past it only rereads the size.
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

    /// Updates the known size if drive 0's descriptor has changed. The shards' lengths include
    /// padding, so they may not show another runtime's shrink.
    fn refresh_size(&self) -> Result<()> {
        let Some(first) = self.shards.descriptors.first() else { return Ok(()) };
        let crc =
            u64::from(crc_fast::crc32_iscsi(first.read_record(&mut [0; RECORD_ALIGN_BYTES])?));
        // Never wait for the lock: a resize that holds it may be waiting for this queue, and will set
        // the size itself.
        if self.state.descriptor_crc.load(Relaxed) != crc
            && let Some(_size_lock) = self.state.size_lock.try_lock()
        {
            self.state.known_size.store(Descriptor::read(first)?.size, Relaxed);
            self.state.descriptor_crc.store(crc, Relaxed);
        }
        Ok(())
    }

    /// Fails if a drive is unmounted, or if only some of the shards and `records` were deleted. If all
    /// were, the object was removed, and like an open file it works until it is closed.
    fn expect_files(&self, records: &[Arc<File>]) -> Result<()> {
        let data = &self.shards.data;
        map_drives(data.len(), |drive| data[drive].expect_mounted())?;
        let files = || data.iter().enumerate().chain(records.iter().enumerate());
        let lost = || {
            let lost = files().find(|(_, file)| file.is_unlinked());
            lost.filter(|_| !files().all(|(_, file)| file.is_unlinked()))
        };
        // A removal deletes the files one by one, and its intent exists until they are all gone.
        if lost().is_none() || data[0].path().with_extension(&INTENT_SUFFIX[1..]).exists()? {
            return Ok(());
        }
        lost().map_or(Ok(()), |(drive, file)| {
            Err(on_drive(drive)(Code::DataLoss.error(format!(
                "{} was deleted while in use, so the object is lost; remove it and store it again",
                file.path()
            ))))
        })
    }

    /// Resizes and syncs every shard, and stores `wanted` beside each. Only the object's first `kept`
    /// bytes are preserved, and the rest read as zeros.
    fn resize_shards(&self, wanted: &Descriptor, kept: u64) -> Result<()> {
        let Shards { geometry, data, descriptors, .. } = &self.shards;
        for_each_drive(data.len(), &|drive| {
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

    /// Writes zeros over the padding, as Tutti C++ refuses files with reserved but unwritten space.
    fn write_padding(&self) -> Result<()> {
        let Shards { geometry, data, descriptors, .. } = &self.shards;
        let _lock = descriptors[0].lock(RESIZE_LOCK)?;
        let size = Descriptor::read(&descriptors[0])?.size;
        let write = |drive: usize| data[drive].write_zero_pages(geometry.padding(drive, size));
        map_drives(data.len(), write).map(drop)
    }
}

impl Target for StripedObject {
    fn size(&self) -> Result<u64> {
        if let Some(size) = self.opening_size.take() {
            return Ok(size);
        }
        let _size_lock = self.state.size_lock.lock();
        let size = self.stored_size()?;
        self.state.known_size.store(size, Relaxed);
        Ok(size)
    }

    /// Drive 0's descriptor has the authoritative size. It is synced with the smaller size before any
    /// shard changes, and gets the new size last, so the shards are never too short for it.
    fn resize(&self, size: u64) -> Result<()> {
        let Some(first) = self.shards.descriptors.first() else {
            return Err(Code::Unsupported.error(
                "shards with no descriptors keep no exact size; copy the bytes to a new object",
            ));
        };
        self.shards.data.iter().try_for_each(|file| file.expect_writable())?;
        self.expect_files(&self.shards.descriptors)?;
        let _size_lock = self.state.size_lock.lock();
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
            self.resize_shards(&sized(size, false), kept)
                .inspect_err(|_| drop(self.resize_shards(&sized(kept, false), kept)))?;
        }
        self.state.known_size.store(size, Relaxed);
        Ok(())
    }

    fn discard(&self, offset: u64, length: u64) -> Result<()> {
        let Shards { geometry, data, descriptors, .. } = &self.shards;
        self.expect_files(descriptors)?;
        let in_shard = |drive, bytes| geometry.bytes_in_shard(drive, bytes);
        let range = |drive| in_shard(drive, offset)..in_shard(drive, offset + length);
        map_drives(data.len(), |drive| data[drive].discard(range(drive))).map(drop)
    }

    fn flush(&self) -> Result<()> {
        let Shards { data, descriptors, .. } = &self.shards;
        self.expect_files(descriptors)?;
        if self.state.has_new_padding.swap(false, Relaxed) {
            self.write_padding()
                .inspect_err(|_| self.state.has_new_padding.store(true, Relaxed))?;
        }
        for_each_drive(data.len(), &|drive| {
            data[drive].flush()?;
            descriptors.get(drive).map_or(Ok(()), File::flush)
        })?;
        self.expect_files(descriptors)
    }
}

impl Layout for StripedObject {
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
        let _ = self.refresh_size();
        if direction == Direction::Write { self.expect_files(&[]) } else { Ok(()) }
    }
}
