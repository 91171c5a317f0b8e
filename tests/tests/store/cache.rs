//! A store with plain bytes for values.

use std::collections::BTreeMap;
use std::ops::{Deref, Range};
use std::sync::Arc;

use tutti::{Memory, Result, StorageRuntime};
use tutti_store::{Location, Options, Span, Store, Value};
use tutti_tests::scripted::Script;

pub(crate) const KIB: usize = 1 << 10;
pub(crate) const MIB: u64 = 1 << 20;

pub(crate) type Objects = BTreeMap<String, Vec<u8>>;

pub(crate) struct Cache {
    store: Store,
    pub(crate) runtime: Arc<StorageRuntime>,
}

/// Bytes that differ for every seed, and are quick to make unoptimized.
pub(crate) fn bytes(seed: u64, length: usize) -> Vec<u8> {
    let mut period = [0; 251];
    fastrand::Rng::with_seed(seed).fill(&mut period);
    let mut bytes = period.repeat(length.div_ceil(period.len()));
    bytes.truncate(length);
    bytes
}

pub(crate) fn key(number: u64) -> String {
    format!("key {number}")
}

/// A new scripted backend, and a new store on it.
pub(crate) fn scripted(capacity_bytes: u64) -> (&'static Script, Cache) {
    let script = Script::new();
    (script, Cache::on(script, capacity_bytes))
}

/// Replaces all of a scripted backend's objects.
pub(crate) fn restore(script: &Script, objects: &Objects) {
    script.wipe();
    objects.iter().for_each(|(name, bytes)| script.put(name, bytes));
}

impl Cache {
    pub(crate) fn open(runtime: &Arc<StorageRuntime>, options: &Options) -> Result<Self> {
        Ok(Self { store: Store::open(runtime.clone(), options)?, runtime: runtime.clone() })
    }

    /// Opens the store of a standard backend, with a runtime of its own.
    pub(crate) fn at(backend: &tutti_tests::Store, options: &Options) -> Result<Self> {
        Self::open(&backend.start().into(), options)
    }

    pub(crate) fn at_location(location: &Location, options: &Options) -> Result<Self> {
        Store::open_at(location, options)
            .map(|store| Self { runtime: store.runtime().clone(), store })
    }

    pub(crate) fn on(script: &Script, capacity_bytes: u64) -> Self {
        Self::open(&script.start().into(), &Options::new(capacity_bytes)).unwrap()
    }

    /// A byte longer than `bytes`, as memory is never empty.
    pub(crate) fn memory(&self, bytes: &[u8]) -> Arc<Memory> {
        self.runtime.register([bytes, &[0]].concat()).unwrap().into()
    }

    pub(crate) fn value(&self, bytes: &[u8]) -> Value {
        Span::new(&self.memory(bytes), 0..bytes.len()).into()
    }

    pub(crate) fn set(&self, key: &str, bytes: &[u8]) -> Result<()> {
        self.put(&[key], vec![self.value(bytes)])?.remove(0)
    }

    /// Stores `bytes(n, length)` at `key(n)`, in one batch.
    pub(crate) fn fill(&self, numbers: Range<u64>, length: usize) {
        let keys: Vec<_> = numbers.clone().map(key).collect();
        let values = numbers.map(|number| self.value(&bytes(number, length))).collect();
        assert_eq!(self.put(&keys, values).unwrap(), vec![Ok(()); keys.len()]);
    }

    pub(crate) fn try_fetch(&self, key: &str, length: usize) -> Result<Option<Vec<u8>>> {
        let memory = self.memory(&vec![0xee; length]);
        let hit = self.get(&[key], vec![Span::new(&memory, 0..length).into()], ..)?.remove(0)?;
        Ok(hit.then(|| memory.bytes().unwrap()[..length].to_vec()))
    }

    /// Gets a key's value, whatever its size.
    pub(crate) fn fetch(&self, key: &str) -> Option<Vec<u8>> {
        let sizes = self.part_sizes(&[key]).unwrap().remove(0)?;
        self.try_fetch(key, sizes.iter().sum::<u64>() as usize).unwrap()
    }

    /// Which of the keys that [`fill`](Self::fill) stored hit. Any wrong bytes are a panic.
    pub(crate) fn hits(&self, numbers: Range<u64>, length: usize) -> Vec<u64> {
        let is_hit = |&number: &u64| {
            let found = self.try_fetch(&key(number), length).unwrap();
            found.inspect(|found| assert!(*found == bytes(number, length), "{number}")).is_some()
        };
        numbers.filter(is_hit).collect()
    }
}

impl Deref for Cache {
    type Target = Store;

    fn deref(&self) -> &Store {
        &self.store
    }
}
