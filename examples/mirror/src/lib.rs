//! `mirror://name` is a plain file in each of several directories. Reads use the first one.
#![forbid(unsafe_code)]

use std::fs::{self, File};
use std::{io, ops::RangeInclusive, os::unix::fs::OpenOptionsExt, path::PathBuf};

use serde::{Deserialize, Serialize};
use tutti_sdk::config::{Check, Empty};
use tutti_sdk::*;

/// The directories. This one type serves as the resource, its config, its view and the resolver.
#[derive(Serialize, Deserialize)]
struct Dirs {
    dirs: Vec<PathBuf>,
}

impl ResourceFactory for Dirs {
    const TYPE: &'static str = "mirror-dirs";
    type Config = Self;

    fn check(config: &mut Self, check: &mut Check) -> Result<()> {
        check.set_slices(config.dirs.len() as u32);
        for (index, dir) in config.dirs.iter_mut().enumerate() {
            *dir = check.absolute(&format!("dirs[{index}]"), dir)?;
        }
        Ok(())
    }

    fn build(config: Self, _: &ResourceContext) -> Result<Self> {
        config.each(|dir| fs::read_dir(dir)).map(|_| config)
    }
}

impl Resource for Dirs {
    fn view(&self, _: Consumer) -> Result<Parcel> {
        Parcel::portable(self)
    }
}

impl ParcelType for Dirs {
    const TYPE_ID: &'static str = "mirror-dirs";
    const VERSION: u32 = 1;
}

impl Dirs {
    /// Calls `act` on each directory, last to first. Reads use the first directory, so they see a
    /// change only once every copy has it.
    fn each<T>(&self, mut act: impl FnMut(&PathBuf) -> io::Result<T>) -> Result<Vec<T>> {
        let act = |dir: &PathBuf| act(dir).map_err(|error| Error::io(dir.display(), &error));
        self.dirs.iter().rev().map(act).collect()
    }
}

/// Escaping `/` keeps every name inside its directory.
fn file_name(name: &str) -> Result<String> {
    if matches!(name, "" | "." | "..") {
        return Err(Code::InvalidArgument.error("that is not a name; write `mirror://name`"));
    }
    Ok(name.replace('%', "%25").replace('/', "%2F"))
}

impl ResolverFactory for Dirs {
    const TYPE: &'static str = "mirror";
    type Config = Empty;

    fn build(_: Empty, view: Parcel, _: &BackendContext) -> Result<Self> {
        view.decode()
    }
}

impl Resolver for Dirs {
    fn capabilities(&self) -> &[Capability] {
        &[Capability::CREATE, Capability::RENAME, Capability::LIST]
    }

    fn resolve(&self, name: &str) -> Result<Resolved> {
        let name = file_name(name)?;
        let files =
            self.each(|dir| File::options().read(true).write(true).open(dir.join(&name)))?;
        Ok(Resolved::new(Parcel::private(Copies(files))))
    }

    fn create(&self, name: &str, size: u64) -> Result<Resolved> {
        let (name, mut made) = (file_name(name)?, Vec::new());
        let mut private = File::options();
        private.read(true).write(true).create_new(true).mode(0o600);
        let files = self.each(|dir| {
            let file = private.open(dir.join(&name))?;
            made.push(dir.join(&name));
            file.set_len(size).and_then(|()| File::open(dir)?.sync_all()).map(|()| file)
        });
        let files =
            files.inspect_err(|_| made.iter().for_each(|path| _ = fs::remove_file(path)))?;
        Ok(Resolved::new(Parcel::private(Copies(files))))
    }

    fn remove(&self, name: &str) -> Result<()> {
        let name = file_name(name)?;
        let removed = self.each(|dir| match fs::remove_file(dir.join(&name)) {
            // A crash can leave an object with only some of its copies.
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
            other => other.and_then(|()| File::open(dir)?.sync_all()).map(|()| true),
        })?;
        let absent = || Code::NotFound.error("no such object; check the name");
        removed.contains(&true).then_some(()).ok_or_else(absent)
    }

    fn rename(&self, from: &str, to: &str) -> Result<()> {
        let (from, to) = (file_name(from)?, file_name(to)?);
        let rename = |dir: &PathBuf| fs::rename(dir.join(&from), dir.join(&to));
        self.each(|dir| rename(dir).and_then(|()| File::open(dir)?.sync_all())).map(drop)
    }

    fn list(&self, prefix: &str) -> Result<Vec<Entry>> {
        let entries = fs::read_dir(&self.dirs[0])?.collect::<io::Result<Vec<_>>>()?;
        let found = entries.iter().filter_map(|entry| {
            let name = entry.file_name().to_str()?.replace("%2F", "/").replace("%25", "%");
            let file = entry.metadata().ok().filter(fs::Metadata::is_file)?;
            name.starts_with(prefix).then(|| Entry::new(name, file.len()))
        });
        Ok(found.collect())
    }

    fn footprint(&self, size: u64) -> u64 {
        file_footprint(size).saturating_mul(self.dirs.len() as u64)
    }
}

/// An open object's files, in the order of `Dirs::each`. The last one is in the first directory.
struct Copies(Vec<File>);

impl ParcelType for Copies {
    const TYPE_ID: &'static str = "mirror-copies";
    const VERSION: u32 = 1;
}

impl Target for Copies {
    fn size(&self) -> Result<u64> {
        Ok(self.0[self.0.len() - 1].metadata()?.len())
    }

    fn read(&self, offset: u64, mut into: Destination<'_>) -> Result<()> {
        Ok(into.read_from(&self.0[self.0.len() - 1], offset)?)
    }

    fn write(&self, offset: u64, from: Source<'_>) -> Result<()> {
        Ok(self.0.iter().try_for_each(|file| from.write_to(file, offset))?)
    }

    fn flush(&self) -> Result<()> {
        Ok(self.0.iter().try_for_each(File::sync_data)?)
    }
}

/// This type serves as both the datapath and the contract.
struct Mirror;

impl DataPathFactory for Mirror {
    const TYPE: &'static str = "mirror";
    type Config = Empty;

    fn build(_: Empty, _: Parcel, _: &BackendContext) -> Result<Self> {
        Ok(Self)
    }
}

impl DataPath for Mirror {
    type Target = Copies;

    fn capabilities(&self) -> &[Capability] {
        &[Capability::READ, Capability::WRITE, Capability::DURABLE]
    }

    fn open(&self, payload: Parcel) -> Result<Copies> {
        payload.take()
    }
}

impl Contract for Mirror {
    const NAME: &'static str = "mirror";
    const RESOURCE: &'static str = "mirror-dirs";
    const SLICES: RangeInclusive<u32> = 2..=8;
    const RESOLVER: &'static str = "mirror";
    const SCHEME: &'static str = "mirror";
    const DATAPATH: &'static str = "mirror";
    type Config = Empty;
}

fn plugin() -> Plugin {
    let plugin = Plugin::new("mirror", env!("CARGO_PKG_VERSION")).contract::<Mirror>();
    plugin.resource::<Dirs>().resolver::<Dirs>().datapath::<Mirror>()
}

export_plugin!(plugin);
