//! Finding the stores at a location, by their labels. It changes nothing.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use tutti::{Capability, Code, Error, Result};
use tutti_os::thread::spawn;
use tutti_store::Location;

use crate::failure::cannot_read;

/// A directory that takes longer than this to list is on a drive that hangs.
const LISTING_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct FoundStore {
    pub(super) name: String,
    /// The scheme of its backend, if the location is a config.
    pub(super) scheme: Option<String>,
}

/// The stores at `location`. With `schemes`, it looks only on those backends of a config.
pub(super) fn stores_at(location: &Location, schemes: &[String]) -> Result<BTreeSet<FoundStore>> {
    match location {
        Location::Directories(paths) => in_directories(paths),
        Location::Config(_) => on_backends(location, schemes),
    }
}

fn on_backends(config: &Location, schemes: &[String]) -> Result<BTreeSet<FoundStore>> {
    let (runtime, mut found) = (config.start_runtime(true)?, BTreeSet::new());
    let listable = runtime.backends().filter(|backend| backend.supports(Capability::LIST));
    let all: Vec<_> = listable.map(|backend| backend.scheme.clone()).collect();
    for scheme in if schemes.is_empty() { &all } else { schemes } {
        for object in runtime.list(&format!("{scheme}://"))? {
            let name = object.uri.split_once("://").and_then(|(_, name)| store_of_label(name));
            let scheme = schemes.is_empty().then(|| scheme.clone());
            found.extend(name.map(|name| FoundStore { name, scheme }));
        }
    }
    Ok(found)
}

/// A drive that fails or hangs is an error only if no other has a store.
fn in_directories(paths: &[PathBuf]) -> Result<BTreeSet<FoundStore>> {
    let mut listings = Vec::new();
    for path in paths {
        let (own, (sender, receiver)) = (path.clone(), mpsc::channel());
        spawn("tutti-list", move || drop(sender.send(names_in(&own))))?;
        listings.push((path, receiver));
    }
    let (deadline, mut found) = (Instant::now() + LISTING_TIMEOUT, BTreeSet::new());
    let mut first_error = None;
    for (path, listing) in listings {
        let names = listing.recv_timeout(deadline.saturating_duration_since(Instant::now()));
        match names.unwrap_or_else(|_| Err(hangs(path))) {
            Ok(names) => {
                found.extend(names.into_iter().map(|name| FoundStore { name, scheme: None }))
            }
            Err(error) => first_error = first_error.or(Some(error)),
        }
    }
    first_error.filter(|_| found.is_empty()).map_or(Ok(found), Err)
}

fn hangs(path: &Path) -> Error {
    Code::Timeout.error(format!("{} does not answer; check its drive", path.display()))
}

fn names_in(directory: &Path) -> Result<Vec<String>> {
    let file_name = |file: std::fs::DirEntry| file.file_name().into_string().ok();
    let files = directory.read_dir().map_err(|error| cannot_read(directory, error))?;
    // The striped backend keeps an object as the files `striped/NAME.SUFFIX`.
    let shards = directory.join("striped").read_dir().into_iter().flatten().flatten();
    let striped =
        shards.filter_map(file_name).filter_map(|shard| Some(shard.rsplit_once('.')?.0.to_owned()));
    let objects = files.flatten().filter_map(file_name).chain(striped);
    Ok(objects.filter_map(|object| store_of_label(&object)).collect())
}

/// The name of the store whose label this object is.
fn store_of_label(object: &str) -> Option<String> {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
    let name = object.strip_suffix(".label")?;
    (!name.is_empty() && name.bytes().all(is_plain)).then(|| name.into())
}
