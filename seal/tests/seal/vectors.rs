//! The reference's known answers, as jobs and as checks of files.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use data_encoding::HEXLOWER;
use serde_json::{Value, json};
use tutti_porep::{Proof, sha256};

use crate::sandbox::Sandbox;

pub(crate) static ALL: LazyLock<Value> =
    LazyLock::new(|| serde_json::from_str(include_str!("vectors.json")).unwrap());

pub(crate) fn bytes(hex: &Value) -> [u8; 32] {
    HEXLOWER.decode(hex.as_str().unwrap().as_bytes()).unwrap().try_into().unwrap()
}

pub(crate) fn digest(bytes: &[u8]) -> String {
    HEXLOWER.encode(&sha256(&[bytes]))
}

/// One batch of the vectors. Its last sector has data.
#[derive(Clone, Copy)]
pub(crate) struct Vector(pub(crate) &'static Value);

impl Vector {
    pub(crate) fn named(name: &str) -> Self {
        Self(ALL["batches"].as_array().unwrap().iter().find(|it| it["name"] == name).unwrap())
    }

    pub(crate) fn proof(self) -> Proof {
        let (size, layers) = (self.0["sector_size"].as_u64(), self.0["layers"].as_u64());
        let version = self.0["api_version"].as_str().unwrap().parse().unwrap();
        Proof::new(size.unwrap(), layers.unwrap() as u32, bytes(&self.0["porep_id"]), version)
            .unwrap()
    }

    pub(crate) fn sectors(self) -> &'static [Value] {
        self.0["sectors"].as_array().unwrap()
    }

    pub(crate) fn data(self) -> Vec<u8> {
        let seed = bytes(&self.sectors().last().unwrap()["data_seed"]);
        let stream = (0_u64..).flat_map(|counter| sha256(&[&seed, &counter.to_le_bytes()]));
        stream.take(self.proof().sector_bytes() as usize / 128 * 127).collect()
    }

    /// Writes the file `data`, and returns a job of at least `count` sectors. The vector's own are
    /// spread from the first to the last, so that they fall in different lanes.
    pub(crate) fn job(self, sandbox: &Sandbox, count: usize) -> Value {
        sandbox.write("data", self.data());
        let (known, count) = (self.sectors(), count.max(self.sectors().len()));
        let filler = |id| json!({"prover_id": "f099", "sector_id": id, "ticket": "07".repeat(32)});
        let mut sectors: Vec<_> = (0..count).map(filler).collect();
        for (index, sector) in known.iter().enumerate() {
            sectors[index * (count - 1) / (known.len() - 1)] = json!({
                "prover_id": sector["prover_id"],
                "sector_id": sector["sector_id"],
                "ticket": sector["ticket"],
                "data": sector["data_seed"].is_string().then_some("data"),
            });
        }
        let mut job = json!({"sectors": sectors});
        for key in ["sector_size", "layers", "porep_id", "api_version"] {
            job[key] = self.0[key].clone();
        }
        job
    }

    /// Checks that `report` has each of the vector's sectors, with exactly the reference's files.
    #[track_caller]
    pub(crate) fn check(self, report: &Value) {
        let mut reported = report.as_array().unwrap().iter();
        for sector in self.sectors() {
            let found = reported.find(|it| it["comm_r"] == sector["comm_r"]);
            let found = found.expect("a comm_r is wrong, or out of order");
            assert_eq!(found["comm_d"], sector["comm_d"]);
            let path = |key: &str| Path::new(found[key].as_str().unwrap());
            check_sealed(sector, path("sealed"));
            check_cache(sector, path("cache"));
        }
    }
}

#[track_caller]
pub(crate) fn check_sealed(sector: &Value, path: &Path) {
    assert_eq!(digest(&fs::read(path).unwrap()), sector["sealed_sha256"], "{path:?}");
}

#[track_caller]
pub(crate) fn check_cache(sector: &Value, path: &Path) {
    let entries = fs::read_dir(path).unwrap().map(Result::unwrap);
    let file = |entry: fs::DirEntry| {
        (entry.file_name().into_string().unwrap(), digest(&fs::read(entry.path()).unwrap()).into())
    };
    let mut found: BTreeMap<String, Value> = entries.map(file).collect();
    // It holds the directory's name, so it has no fixed digest.
    assert!(found.remove("t_aux").is_some());
    let layers = (1..).zip(sector["layer_sha256"].as_array().unwrap());
    let layers = layers.map(|(layer, it)| (format!("sc-02-data-layer-{layer}.dat"), it.clone()));
    let others = sector["cache_files"].as_object().unwrap().iter();
    let others = others.map(|(name, file)| (name.clone(), file["sha256"].clone()));
    assert_eq!(found, layers.chain(others).collect(), "{path:?}");
}
