//! Paths on the command line, which follow the rules of those in a config, and a backend on them.

use std::path::Path;

use clap::builder::{PathBufValueParser, TypedValueParser, ValueParser};
use tutti::{Spec, SpecEntry};
use tutti_sdk::config::{parse_directory, parse_path};

/// The parser of an argument that names a file.
pub fn file() -> ValueParser {
    PathBufValueParser::new().try_map(|text| parse_path(&text, Path::new(""))).into()
}

/// The parser of an argument that names a directory.
pub fn directory() -> ValueParser {
    PathBufValueParser::new().try_map(|text| parse_directory(&text, Path::new(""))).into()
}

/// A spec with one backend, `scratch`: local for one directory, and striped for several.
pub fn directory_spec(paths: &[&Path], queues: Option<usize>, stripe_unit: Option<usize>) -> Spec {
    let striped = paths.len() > 1;
    let (resolver, scheme, datapath, contract) = match striped {
        false => ("local-file", "file", "local-nvme", "ext4-local-nvme"),
        true => ("striped-file", "striped", "striped-local-nvme", "striped-local-nvme"),
    };
    let mut resource = SpecEntry::new("drives", "nvme")
        .set("provider.type", "directory")
        .set("provider.paths", paths);
    if let Some(queues) = queues {
        resource = resource.set("allocation.queues_per_controller", queues);
    }
    let mut backend = SpecEntry::new("scratch", contract)
        .set("resource", "drives")
        .set("resolver", "names")
        .set("datapath", "io");
    if let Some(unit) = stripe_unit.filter(|_| striped) {
        backend = backend.set("config.stripe_unit", unit);
    }
    Spec::new()
        .resource(resource)
        .resolver(SpecEntry::new("names", resolver).set("scheme", scheme))
        .datapath(SpecEntry::new("io", datapath))
        .backend(backend)
}
