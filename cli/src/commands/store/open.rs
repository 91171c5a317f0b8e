//! The arguments that say which store a command is for, and opening that store.

use std::path::PathBuf;

use tutti::{Code, Result};
use tutti_store::{Location, Options, Status, Store};

use super::discovery::{self, FoundStore};
use crate::failure::{CommandResult, Failure};
use crate::output::plural;

#[derive(clap::Args)]
pub(super) struct StoreArgs {
    /// The store's directory, one directory for each of its drives, or a YAML config
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// The store's name, such as vllm, lmcache or kv [default: the only store that is there]
    #[arg(long)]
    name: Option<String>,
    /// The scheme of the store's backend in the config; repeat it for a store on several
    #[arg(long)]
    scheme: Vec<String>,
}

/// The arguments of a command that may change the store.
#[derive(clap::Args)]
pub(super) struct WritableStoreArgs {
    #[command(flatten)]
    store: StoreArgs,
    /// Go on without drives that are absent or left out of PATH, whose values are then lost
    #[arg(long)]
    force: bool,
}

/// A store that is open for maintenance, and its status at that time.
pub(super) struct OpenStore {
    pub(super) name: String,
    pub(super) store: Store,
    pub(super) status: Status,
}

impl StoreArgs {
    /// Opens the store without writing to its drives.
    pub(super) fn open_read_only(&self) -> CommandResult<OpenStore> {
        let open = self.open_with(Options::existing().for_maintenance().read_only(true))?;
        if let Some(omission) = open.omission() {
            tracing::warn!("{omission}, so this is only a part of it");
        }
        Ok(open)
    }

    fn open_with(&self, options: Options) -> CommandResult<OpenStore> {
        let location = Location::parse(&self.paths);
        let location = location.map_err(|error| Failure::Usage(error.message().into()))?;
        if matches!(location, Location::Directories(_)) && !self.scheme.is_empty() {
            let cause = "--scheme picks a backend of a config, and PATH is no config; leave it out";
            return Err(Failure::Usage(cause.into()));
        }
        let FoundStore { name, scheme } = self.choose(&location)?;
        let options = options.name(&name).drives(scheme.iter().chain(&self.scheme));
        let store = Store::open_at(&location, &options)?;
        Ok(OpenStore { name, status: store.status()?, store })
    }

    fn choose(&self, location: &Location) -> CommandResult<FoundStore> {
        let is_wanted =
            |store: &FoundStore| self.name.as_ref().is_none_or(|name| *name == store.name);
        let (mut wanted, others): (Vec<_>, Vec<_>) =
            discovery::stores_at(location, &self.scheme)?.into_iter().partition(is_wanted);
        let paths: Vec<_> = self.paths.iter().map(|path| path.display().to_string()).collect();
        let (place, asked) = (paths.join(", "), self.name.as_deref().unwrap_or_default());
        let cause = match (wanted.len(), others.len()) {
            (1, _) => return Ok(wanted.remove(0)),
            (0, 0) => format!(
                "there is no store in {place}; name the directories or the config that its server \
                 was given, and check that the drives are mounted"
            ),
            (0, _) => format!("there is no store `{asked}` in {place}; use {}", flags(&others)),
            _ => {
                let cause = format!("there are several stores in {place}; add {}", flags(&wanted));
                return Err(Failure::Usage(cause));
            }
        };
        Err(Code::NotFound.error(cause).into())
    }
}

impl WritableStoreArgs {
    /// Attaches to the store's owner or, if there is none, becomes it.
    pub(super) fn open(&self) -> CommandResult<OpenStore> {
        let options = Options::existing().for_maintenance().give_up_drives(self.force);
        let open = self.store.open_with(options)?;
        // The open itself costs an absent drive nothing, but the first change expels it.
        match open.omission().filter(|_| !self.force) {
            None => Ok(open),
            Some(omission) => Err(Failure::Usage(format!(
                "{omission}; name all its drives, or add --force to give up the values on the rest"
            ))),
        }
    }
}

/// The flags that pick each of `stores`.
fn flags(stores: &[FoundStore]) -> String {
    let needs_scheme = stores.iter().any(|store| store.scheme != stores[0].scheme);
    let one = |store: &FoundStore| match store.scheme.as_ref().filter(|_| needs_scheme) {
        Some(scheme) => format!("`--name {} --scheme {scheme}`", store.name),
        None => format!("`--name {}`", store.name),
    };
    stores.iter().map(one).collect::<Vec<_>>().join(" or ")
}

impl OpenStore {
    /// Whether another process owns the store.
    pub(super) fn is_live(&self) -> bool {
        self.status.processes.first().is_some_and(|owner| owner.pid != std::process::id())
    }

    /// Says how many drives the arguments leave out. A live store's owner has its own list.
    fn omission(&self) -> Option<String> {
        let drives = self.status.unlisted_drives as usize;
        let text = || format!("the store also has {} not named here", plural(drives, "drive"));
        (drives > 0 && !self.is_live()).then(text)
    }

    /// Closes the store, and returns its last status.
    pub(super) fn finish(&self) -> Result<Status> {
        let status = self.store.status()?;
        self.store.close().map(|()| status)
    }
}
