//! An object in a bucket, and then each way of fetching it. A stand-in for the S3 plugin gives that
//! object for every name.
#![no_main]

use std::sync::{Arc, LazyLock, Mutex};

use tutti::{Code, MemoryKind, Result};
use tutti_fuzz::{Sandbox, write_seeds};
use tutti_sdk::config::Empty;
use tutti_sdk::{
    BackendContext, Capability, Consumer, Contract, DataPath, DataPathFactory, Parcel, ParcelType,
    Plugin, Resolved, Resolver, ResolverFactory, Resource, ResourceContext, ResourceFactory,
    Target,
};
use tutti_store::fuzzing::remote::{VALUE_BYTE, VALUE_BYTES_MAX, forge, seeds};
use tutti_store::{Options, Span, Store};

const KEYS: [[u8; 1]; 4] = [[0], [1], [2], [3]];

static SANDBOX: LazyLock<Sandbox> = LazyLock::new(Sandbox::default);
static OBJECT: Mutex<Vec<u8>> = Mutex::new(Vec::new());

#[derive(serde::Serialize, serde::Deserialize)]
struct Bucket;

fn plugin() -> Plugin {
    let plugin = Plugin::new("s3", "1.0.0").contract::<Bucket>().resource::<Bucket>();
    plugin.resolver::<Bucket>().datapath::<Bucket>()
}

tutti_sdk::link_plugin!(plugin);

impl Contract for Bucket {
    const NAME: &'static str = "s3";
    const RESOURCE: &'static str = "s3";
    const RESOLVER: &'static str = "s3";
    const SCHEME: &'static str = "s3";
    const DATAPATH: &'static str = "s3";
    type Config = Empty;
}

impl ParcelType for Bucket {
    const TYPE_ID: &'static str = "fuzzed-bucket";
    const VERSION: u32 = 1;
}

impl ResourceFactory for Bucket {
    const TYPE: &'static str = "s3";
    type Config = Empty;

    fn build(_: Empty, _: &ResourceContext) -> Result<Self> {
        Ok(Self)
    }
}

impl Resource for Bucket {
    fn view(&self, _: Consumer) -> Result<Parcel> {
        Ok(Parcel::private(Self))
    }
}

impl ResolverFactory for Bucket {
    const TYPE: &'static str = "s3";
    type Config = Empty;

    fn build(_: Empty, _: Parcel, _: &BackendContext) -> Result<Self> {
        Ok(Self)
    }
}

impl Resolver for Bucket {
    fn capabilities(&self) -> &[Capability] {
        &[Capability::WHOLE_OBJECTS]
    }

    fn resolve(&self, _: &str) -> Result<Resolved> {
        Err(Code::Unsupported.error("a store opens no object of a bucket"))
    }

    fn read_object(&self, _: &str, offset: u64, into: &mut [u8]) -> Result<u64> {
        let object = OBJECT.lock().unwrap();
        let rest = object.get(offset as usize..).unwrap_or_default();
        let length = rest.len().min(into.len());
        into[..length].copy_from_slice(&rest[..length]);
        Ok(object.len() as u64)
    }
}

impl DataPathFactory for Bucket {
    const TYPE: &'static str = "s3";
    type Config = Empty;

    fn build(_: Empty, _: Parcel, _: &BackendContext) -> Result<Self> {
        Ok(Self)
    }
}

impl DataPath for Bucket {
    type Target = Self;

    fn capabilities(&self) -> &[Capability] {
        &[Capability::READ]
    }

    fn open(&self, payload: Parcel) -> Result<Self> {
        payload.take()
    }
}

impl Target for Bucket {
    fn size(&self) -> Result<u64> {
        Ok(0)
    }
}

/// Gets each key into a buffer of the size that the store gives, and into one of another size.
fn get_all(store: &Store) {
    for (key, sizes) in KEYS.iter().zip(store.part_sizes(&KEYS).unwrap()) {
        let stated: u64 = sizes.into_iter().flatten().sum();
        assert!(stated <= VALUE_BYTES_MAX, "a value is larger than its object");
        for bytes in [30_000, stated as usize] {
            let memory = Arc::new(SANDBOX.runtime.allocate(bytes + 1, MemoryKind::Host).unwrap());
            let hits = store.get(&[key], vec![Span::new(&memory, 0..bytes).into()], ..);
            if hits.is_ok_and(|hits| hits == [Ok(true)]) {
                assert!(memory.bytes().unwrap()[..bytes] == vec![VALUE_BYTE; bytes], "wrong bytes");
            }
        }
    }
}

libfuzzer_sys::fuzz_target!(init: write_seeds(seeds()), |index: &[u8]| {
    *OBJECT.lock().unwrap() = forge(index);
    for as_chain in [false, true] {
        SANDBOX.reset_memfs();
        let options = Options::new(1 << 20).scheme("memfs").remote("s3://bucket");
        let store = Store::open(SANDBOX.runtime.clone(), &options).unwrap();
        if as_chain {
            store.submit_download("", &KEYS, Some(1)).unwrap().wait();
        }
        get_all(&store);
        store.close().unwrap();
    }
});
