//! A store that several processes have open, by way of the [protocol](crate::protocol).

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use tutti::{ByteSize, Code, Error, Result, StorageRuntime};

use crate::paged::Pools;
use crate::protocol::{Channel, Connection, Keys, Link, Reply, Request, Server, Welcome};
use crate::shared::{check_process, lock, spawn};
use crate::site::Site;
use crate::store::Mode;
use crate::{Layer, Options, PagedCache, Statistics, Store};

/// How long an open waits for a process that has the lock and does not listen, as it may be reading
/// the journals or flushing.
const OPEN_PATIENCE: Duration = Duration::from_secs(30);
/// Making room for a reservation can take a drive this long.
const REPLY_TIMEOUT: Duration = Duration::from_secs(30);
const RETRY: Duration = Duration::from_millis(50);

/// A store for paged caches that any number of processes open at once. When the owner ends, one of
/// the others takes over, and their transfers fail meanwhile.
///
/// A read-only process never owns the store. While nobody does, it serves itself from an index of
/// its own, which is safe for keys that name their content.
pub struct SharedStore {
    member: Arc<Member>,
    pools: Pools,
    id: String,
    process: u32,
    /// It ends with the store that this process owns, if it has come to own it.
    watcher: Mutex<Option<JoinHandle<Option<Owned>>>>,
}

struct Member {
    site: Site,
    link: Arc<Link>,
    /// The socket of the store's owner.
    address: PathBuf,
    /// For a read-only process, a socket of its own, or else a link to the owner's.
    private_address: Option<PathBuf>,
    is_closing: AtomicBool,
}

/// Sessions end first, as closing waits for what they hold.
struct Owned {
    server: Server,
    store: Store,
}

enum Role {
    Owner(Box<Owned>),
    Attached(Connection),
    /// Read-only, with no owner to attach to.
    Alone(Box<Owned>),
}

impl SharedStore {
    /// Whether more than one process can open a store on this backend.
    pub fn can_share(runtime: Arc<StorageRuntime>, options: &Options) -> Result<bool> {
        Ok(Site::new(runtime, options)?.is_shareable)
    }

    /// Opens a store, or attaches to the process that has. A store that is open keeps its capacity.
    /// Unless it `may_resize`, so does any store that exists.
    pub fn open(runtime: Arc<StorageRuntime>, options: &Options, may_resize: bool) -> Result<Self> {
        let site = Site::new(runtime, options)?;
        let unnamed = |error| Error::io("cannot name the socket", &error);
        let private = || match getrandom::u64() {
            Ok(number) => Ok(PathBuf::from(format!("/dev/shm/tutti-store-{number:016x}.sock"))),
            Err(error) => Err(unnamed(std::io::Error::other(error))),
        };
        let address = site.directories.first().map_or_else(private, |directory| {
            std::path::absolute(directory.join(format!("{}.sock", options.name))).map_err(unnamed)
        })?;
        let member = Arc::new(Member {
            site: site.clone(),
            link: Link::at(address.clone(), REPLY_TIMEOUT).read_only(options.is_read_only).into(),
            address,
            private_address: options.is_read_only.then(private).transpose()?,
            is_closing: false.into(),
        });
        let start = Instant::now();
        let (role, welcome) = loop {
            match member.join(options, may_resize) {
                Err(error) if error.code() == Code::Busy && site.is_shareable => {
                    (start.elapsed() < OPEN_PATIENCE).then(|| thread::sleep(RETRY)).ok_or(error)?;
                }
                joined => break joined?,
            }
        };
        if let Some(asked) = options.capacity_bytes.filter(|_| may_resize && !options.is_read_only)
            && asked != welcome.capacity_bytes
        {
            let (live, asked) = (ByteSize(welcome.capacity_bytes), ByteSize(asked));
            tracing::warn!(
                "{}: another process has the store open with a capacity of {live}, so {asked} is \
                 ignored; to change it, stop all of them first",
                site.stem
            );
        }
        let watching = member.clone();
        let options = Options { capacity_bytes: Some(welcome.capacity_bytes), ..options.clone() };
        let watcher = spawn("tutti-store-own", move || watching.watch(role, &options))?;
        Ok(Self {
            pools: Pools::new(site, member.link.clone()),
            member,
            id: name_of(welcome),
            process: std::process::id(),
            watcher: Mutex::new(Some(watcher)),
        })
    }

    /// Text that no other store has.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// What [`Lookups::attach`] takes.
    pub fn address(&self) -> &Path {
        self.member.private_address.as_ref().unwrap_or(&self.member.address)
    }

    /// As [`Store::register_pages`]. Choose a namespace with [`PagedCache::in_namespace`].
    pub fn register_pages(&self, layers: Vec<Layer>) -> Result<PagedCache> {
        check_process(self.process)?;
        self.pools.register(layers, "")
    }

    /// Makes keys absent.
    pub fn delete(&self, namespace: String, keys: Vec<Vec<u8>>) -> Result<()> {
        check_process(self.process)?;
        self.member.link.tell(Request::Delete(Keys { namespace, keys }))
    }

    /// Makes every key of a namespace absent, those that are being written too, and flushes.
    pub fn clear(&self, namespace: String) -> Result<()> {
        check_process(self.process)?;
        let link = &self.member.link;
        link.tell(Request::Clear(namespace)).and_then(|()| link.tell(Request::Flush))
    }

    /// Waits for this process's transfers. If it is the owner, it closes the store.
    pub fn close(&self) -> Result<()> {
        check_process(self.process)?;
        let Some(watcher) = lock(&self.watcher).take() else { return Ok(()) };
        self.pools.close();
        self.member.is_closing.store(true, Relaxed);
        let owned = watcher.join();
        self.member.private_address.iter().for_each(|path| _ = fs::remove_file(path));
        let Ok(Some(Owned { server, store })) = owned else { return Ok(()) };
        drop(server);
        store.close()
    }
}

impl Member {
    /// Takes the lock, or else attaches. [`Code::Busy`] is neither.
    fn join(&self, options: &Options, may_resize: bool) -> Result<(Role, Welcome)> {
        if let Some(private) = &self.private_address {
            return match self.attach() {
                Ok(attached) => Ok(attached),
                Err(_) => self.serve(options, private, Role::Alone),
            };
        }
        let existing = Options { capacity_bytes: None, ..options.clone() };
        let serve = |options| self.serve(options, &self.address, Role::Owner);
        let served = match serve(if may_resize { options } else { &existing }) {
            Err(error) if error.code() == Code::NotFound && !may_resize => serve(options),
            served => served,
        };
        match served {
            Err(busy) if busy.code() == Code::Busy && self.site.is_shareable => self
                .attach()
                .map_err(|error| if error.code() == Code::NotReady { busy } else { error }),
            served => served,
        }
    }

    /// Opens the store in this process, and answers others at `address`.
    fn serve(
        &self,
        options: &Options,
        address: &Path,
        role: fn(Box<Owned>) -> Role,
    ) -> Result<(Role, Welcome)> {
        let store = Store::open_at(self.site.clone(), options, Mode::Shared)?;
        let (owner, capacity_bytes) = (store.owner(), store.statistics()?.capacity_bytes);
        let welcome = Welcome { id: owner.shared.id, capacity_bytes };
        let server = Server::start(address, owner.clone())?;
        self.link.set_owner(Some(owner));
        Ok((role(Box::new(Owned { server, store })), welcome))
    }

    fn attach(&self) -> Result<(Role, Welcome)> {
        if !self.site.is_shareable {
            return Err(Code::Unsupported.error("one process at a time can use this backend"));
        }
        let (connection, welcome) = self.link.attach()?;
        if let Some(private) = &self.private_address {
            let _ = fs::remove_file(private);
            std::os::unix::fs::symlink(&self.address, private)
                .map_err(|error| Error::io(format!("cannot make {}", private.display()), &error))?;
        }
        self.link.set_owner(None);
        Ok((Role::Attached(connection), welcome))
    }

    /// Joins again each time that the owner ends, until this process owns the store or closes it.
    fn watch(&self, role: Role, options: &Options) -> Option<Owned> {
        let (mut role, mut is_reported) = (Some(role), false);
        loop {
            role = match role {
                Some(Role::Owner(owned)) => return Some(*owned),
                _ if self.is_closing.load(Relaxed) => return None,
                Some(Role::Attached(owner)) if !owner.wait(RETRY) => Some(Role::Attached(owner)),
                Some(Role::Alone(own)) => {
                    thread::sleep(RETRY);
                    Some(self.attach().map_or(Role::Alone(own), |(attached, _)| attached))
                }
                _ => match self.join(options, false) {
                    Ok((role, _)) => Some(role),
                    Err(error) => {
                        let is_passing = error.code() == Code::Busy;
                        if !is_passing && !std::mem::replace(&mut is_reported, true) {
                            tracing::warn!(
                                "{}: cannot take over the store: {error}",
                                self.site.stem
                            );
                        }
                        thread::sleep(if is_passing { RETRY } else { 20 * RETRY });
                        None
                    }
                },
            };
        }
    }
}

impl Drop for SharedStore {
    fn drop(&mut self) {
        if check_process(self.process).is_err() {
            // The threads and the socket are the parent's.
            std::mem::forget((self.watcher.get_mut().ok().map(Option::take), self.member.clone()));
        } else if let Err(error) = self.close() {
            tracing::warn!("while closing {}: {error}", self.member.site.stem);
        }
    }
}

fn name_of(welcome: Welcome) -> String {
    format!("{:032x}", u128::from_be_bytes(welcome.id.0))
}

/// The index of a [`SharedStore`], for a process that moves no bytes and so needs no runtime.
pub struct Lookups {
    link: Arc<Link>,
    id: String,
}

/// Keeps keys from being evicted, until it is dropped or for a minute.
pub struct Pin {
    _channel: Channel,
}

impl Lookups {
    /// This fails after `start_timeout`, and each later call after `timeout`.
    pub fn attach(address: PathBuf, timeout: Duration, start_timeout: Duration) -> Result<Self> {
        let id = name_of(Link::at(address.clone(), start_timeout).attach()?.1);
        Ok(Self { link: Link::at(address, timeout).into(), id })
    }

    /// As [`SharedStore::id`].
    pub fn id(&self) -> &str {
        &self.id
    }

    /// Whether each key is present.
    pub fn contains(&self, namespace: String, keys: Vec<Vec<u8>>) -> Result<Vec<bool>> {
        Ok(self.present(Request::Contains(Keys { namespace, keys }))?.0)
    }

    /// As [`contains`](Self::contains), but the keys count as hit, and with `pin` they are pinned.
    pub fn touch(
        &self,
        namespace: String,
        keys: Vec<Vec<u8>>,
        pin: bool,
    ) -> Result<(Vec<bool>, Option<Pin>)> {
        let (present, held) =
            self.present(Request::Touch { keys: Keys { namespace, keys }, pin })?;
        Ok((present, pin.then_some(held)))
    }

    /// The store's state, and its counts since its owner opened it.
    pub fn statistics(&self) -> Result<Statistics> {
        match self.link.start(Request::Statistics)?.1 {
            Reply::Statistics(statistics) => Ok(statistics),
            other => Err(other.unexpected()),
        }
    }

    fn present(&self, request: Request) -> Result<(Vec<bool>, Pin)> {
        match self.link.start(request)? {
            (_channel, Reply::Present(present)) => Ok((present, Pin { _channel })),
            (_, other) => Err(other.unexpected()),
        }
    }
}
