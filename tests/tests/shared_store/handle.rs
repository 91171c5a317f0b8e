//! An open store whose values say which key and version they are, so that every hit can be checked.

use std::path::PathBuf;
use std::sync::{Arc, LazyLock};

use tutti::{Memory, MemoryKind, Result};
use tutti_store::{Layer, Location, Options, PagedCache, Span, Store, Value};

/// The sizes of values. A key's upper half is an index of this.
pub(crate) const SIZES: [usize; 4] = [64 << 10, 300, 20_000, 136 << 10];
/// One more index, for values of 1.5 MB.
pub(crate) const LARGE: usize = SIZES.len();
const LAYERS: usize = 4;
const NOISE_BYTES: usize = 3 << 20;

static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut noise = vec![0; NOISE_BYTES];
    fastrand::Rng::with_seed(0).fill(&mut noise);
    noise
});

/// The key with this number among those whose values have `SIZES[size]` bytes.
pub(crate) fn key(size: usize, number: u64) -> u64 {
    (size as u64) << 32 | number
}

pub(crate) fn value_bytes(key: u64) -> usize {
    match (key >> 32) as usize {
        LARGE => 1_500_000,
        size => SIZES[size],
    }
}

/// The version, the key, and then noise that depends on both.
fn value(key: u64, version: u64) -> Vec<u8> {
    let mut rng = fastrand::Rng::with_seed(key.rotate_left(20) ^ version);
    let noise = &NOISE[rng.usize(..NOISE_BYTES / 2)..][..value_bytes(key) - 16];
    [&version.to_le_bytes(), &key.to_le_bytes(), noise].concat()
}

fn names(keys: &[u64]) -> Vec<String> {
    keys.iter().map(u64::to_string).collect()
}

/// Which of the store's interfaces moves the bytes. A paged call's values must have one size.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub(crate) enum Interface {
    Plain,
    Paged,
}

pub(crate) struct Handle {
    pub(crate) store: Store,
}

impl Handle {
    pub(crate) fn open(directories: &[PathBuf], options: &Options) -> Self {
        let location = Location::parse(directories).unwrap();
        Self { store: Store::open_at(&location, options).unwrap() }
    }

    /// Memory with the values end to end.
    pub(crate) fn fill(&self, keys: &[u64], versions: &[u64]) -> Arc<Memory> {
        let values = keys.iter().zip(versions).map(|(&key, &version)| value(key, version));
        let bytes = values.collect::<Vec<_>>().concat();
        let mut memory = self.store.runtime().allocate(bytes.len(), MemoryKind::Host).unwrap();
        memory.copy_from(0, &bytes).map(|()| memory.into()).unwrap()
    }

    /// `memory` comes from [`Self::fill`].
    pub(crate) fn put(&self, keys: &[u64], memory: &Arc<Memory>, by: Interface) -> Vec<Result<()>> {
        match by {
            Interface::Plain => self.store.put(&names(keys), values(keys, memory)).unwrap(),
            Interface::Paged => {
                let (cache, blocks) = self.pages(keys, memory);
                let results = cache.submit_put(&names(keys), &blocks, None).unwrap().wait();
                results
                    .into_iter()
                    .map(|result| result.map(|is_stored| assert!(is_stored)))
                    .collect()
            }
        }
    }

    /// The version of each key that hits. It panics at a wrong byte.
    pub(crate) fn get(&self, keys: &[u64], by: Interface) -> Vec<Result<Option<u64>>> {
        let bytes = keys.iter().copied().map(value_bytes).sum();
        let memory = Arc::new(self.store.runtime().allocate(bytes, MemoryKind::Host).unwrap());
        let hits = match by {
            Interface::Plain => self.store.get(&names(keys), values(keys, &memory), ..).unwrap(),
            Interface::Paged => {
                let (cache, blocks) = self.pages(keys, &memory);
                cache.submit_get(&names(keys), &blocks, None).unwrap().wait()
            }
        };
        let bytes = memory.bytes().unwrap();
        let mut rest = &bytes[..];
        let check = |(&key, hit): (&u64, Result<bool>)| {
            let found = rest.split_off(..value_bytes(key)).unwrap();
            let version = u64::from_le_bytes(*found.first_chunk().unwrap());
            assert!(hit != Ok(true) || found == value(key, version), "key {key} has wrong bytes");
            hit.map(|is_hit| is_hit.then_some(version))
        };
        keys.iter().zip(hits).map(check).collect()
    }

    pub(crate) fn delete(&self, keys: &[u64]) -> Result<()> {
        self.store.delete(&names(keys)).map(drop)
    }

    fn pages(&self, keys: &[u64], memory: &Arc<Memory>) -> (PagedCache, Vec<u32>) {
        let (stride, page) = (value_bytes(keys[0]), value_bytes(keys[0]) / LAYERS);
        let layer = |layer| Layer::new(memory, keys.len(), page).strided(layer * page, stride);
        let cache = self.store.register_pages((0..LAYERS).map(layer).collect()).unwrap();
        (cache, (0..).take(keys.len()).collect())
    }
}

/// Each value has a part for each layer, so that either interface can read what the other wrote.
fn values(keys: &[u64], memory: &Arc<Memory>) -> Vec<Value> {
    let mut end = 0;
    let value = |&key: &u64| {
        let page = value_bytes(key) / LAYERS;
        (0..LAYERS).fold(Value::new(), |value, _| {
            end += page;
            value.part([Span::new(memory, end - page..end)])
        })
    };
    keys.iter().map(value).collect()
}

/// The id of the last process that took the store's lock, unless one is taking it now.
pub(crate) fn lock_holder(directories: &[PathBuf]) -> Option<u32> {
    let holder = std::fs::read_to_string(directories[0].join("kv.lock")).ok()?;
    holder.split(' ').nth(1)?.parse().ok()
}
