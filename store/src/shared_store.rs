//! [`SharedStore`]: opening a store from several processes, and taking over when its owner ends.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix_futex_sync::Mutex;
use tutti::{ByteSize, Code, Error, Result, StorageRuntime};
use tutti_os::fork::ProcessLocal;
use tutti_os::thread::spawn;

use crate::backend::StoreBackend;
use crate::options::Options;
use crate::paged::{Layer, PagedCache, Pools};
use crate::protocol::client::Client;
use crate::protocol::message::{Keys, Request, Welcome};
use crate::protocol::server::Server;
use crate::protocol::socket::Connection;
use crate::store::Store;
use crate::store::open::Mode;

/// How long an open waits for a process that has the lock but does not listen. That process may be
/// reading the journals, or flushing.
const OPEN_TIMEOUT: Duration = Duration::from_secs(30);
/// Making room for a reservation can take a drive this long.
const REPLY_TIMEOUT: Duration = Duration::from_secs(30);
const RETRY: Duration = Duration::from_millis(50);

/// A store for paged caches that any number of processes open at once. When the owner ends, one of
/// the others takes over, and their transfers fail meanwhile.
///
/// A read-only process never owns the store. While nobody does, it serves itself from an index of
/// its own, which is safe for keys that name their content.
pub struct SharedStore {
    member: ProcessLocal<Arc<Member>>,
    pools: Pools,
    id: String,
    /// The thread that waits to take over. It returns the open store if this process came to own it.
    watcher: ProcessLocal<Mutex<Option<JoinHandle<Option<Owned>>>>>,
}

struct Member {
    backend: StoreBackend,
    client: Arc<Client>,
    /// The socket of the store's owner.
    address: PathBuf,
    /// Where a read-only process is reached: its own socket, or a symbolic link to the owner's.
    private_address: Option<PathBuf>,
    is_closing: AtomicBool,
}

/// The server drops first, as closing the store waits for what its sessions hold.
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
        Ok(StoreBackend::new(runtime, options)?.is_shareable)
    }

    /// Opens a store, or attaches to the process that has it open. The capacity in `options` applies
    /// to a new store, and with `may_resize` also to an existing one that nobody has open.
    pub fn open(runtime: Arc<StorageRuntime>, options: &Options, may_resize: bool) -> Result<Self> {
        let backend = StoreBackend::new(runtime, options)?;
        let unnamed = |error| Error::io("cannot name the socket", &error);
        let private =
            || Ok(PathBuf::from(format!("/dev/shm/tutti-store-{:016x}.sock", tutti_os::random()?)));
        let address = backend.directories.first().map_or_else(private, |directory| {
            std::path::absolute(directory.join(format!("{}.sock", options.name))).map_err(unnamed)
        })?;
        let member = Arc::new(Member {
            backend: backend.clone(),
            client: Client::remote(address.clone(), REPLY_TIMEOUT, options.is_read_only).into(),
            address,
            private_address: options.is_read_only.then(private).transpose()?,
            is_closing: false.into(),
        });
        let start = Instant::now();
        let (role, welcome) = loop {
            match member.join(options, may_resize) {
                Err(error) if error.code() == Code::Busy && backend.is_shareable => {
                    (start.elapsed() < OPEN_TIMEOUT).then(|| thread::sleep(RETRY)).ok_or(error)?;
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
                backend.uri_prefix
            );
        }
        let policy = options.put_policy;
        let watching = member.clone();
        let options = Options { capacity_bytes: Some(welcome.capacity_bytes), ..options.clone() };
        let watcher = spawn("tutti-store-own", move || watching.watch(role, &options))?;
        Ok(Self {
            pools: Pools::new(backend, member.client.clone(), policy),
            member: ProcessLocal::new(member),
            id: welcome.id.to_string(),
            watcher: ProcessLocal::new(Mutex::new(Some(watcher))),
        })
    }

    /// The store's random identity, in hexadecimal.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// The socket at which [`Lookups::attach`](crate::Lookups::attach) reaches the store.
    pub fn address(&self) -> &Path {
        let member = self.member.peek();
        member.private_address.as_ref().unwrap_or(&member.address)
    }

    /// As [`Store::register_pages`]. Choose a namespace with [`PagedCache::in_namespace`].
    pub fn register_pages(&self, layers: Vec<Layer>) -> Result<PagedCache> {
        self.member.get()?;
        self.pools.register(layers, "")
    }

    /// Makes keys absent.
    pub fn delete(&self, namespace: String, keys: Vec<Vec<u8>>) -> Result<()> {
        self.member.get()?.client.call_once(Request::Delete(Keys { namespace, keys }))
    }

    /// Makes every key of a namespace absent, those that are being written too, and flushes.
    pub fn clear(&self, namespace: String) -> Result<()> {
        let client = &self.member.get()?.client;
        client.call_once(Request::Clear(namespace)).and_then(|()| client.call_once(Request::Flush))
    }

    /// Waits for this process's transfers. If it is the owner, it closes the store.
    pub fn close(&self) -> Result<()> {
        let member = self.member.get()?;
        let Some(watcher) = self.watcher.get()?.lock().take() else { return Ok(()) };
        self.pools.close();
        member.is_closing.store(true, Relaxed);
        let owned = watcher.join();
        member.private_address.iter().for_each(|path| _ = fs::remove_file(path));
        let Ok(Some(Owned { server, store })) = owned else { return Ok(()) };
        drop(server);
        store.close()
    }
}

impl Member {
    /// Becomes the owner if the lock is free, and otherwise attaches. [`Code::Busy`] means that the
    /// lock's holder does not answer yet.
    fn join(&self, options: &Options, may_resize: bool) -> Result<(Role, Welcome)> {
        if let Some(private) = &self.private_address {
            return self.attach().or_else(|_| self.serve(options, private, Role::Alone));
        }
        let existing = Options { capacity_bytes: None, ..options.clone() };
        let serve = |options| self.serve(options, &self.address, Role::Owner);
        let served = match serve(if may_resize { options } else { &existing }) {
            Err(error) if error.code() == Code::NotFound && !may_resize => serve(options),
            served => served,
        };
        match served {
            // `NotReady` means that the holder of the lock is not listening yet.
            Err(busy) if busy.code() == Code::Busy && self.backend.is_shareable => self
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
        let store = Store::open_at(self.backend.clone(), options, Mode::Shared)?;
        let (owner, capacity_bytes) = (store.core()?.clone(), store.statistics()?.capacity_bytes);
        let welcome = Welcome { id: owner.id, capacity_bytes };
        let server = Server::start(address, owner.clone())?;
        self.client.set_owner(Some(owner));
        Ok((role(Box::new(Owned { server, store })), welcome))
    }

    fn attach(&self) -> Result<(Role, Welcome)> {
        if !self.backend.is_shareable {
            return Err(Code::Unsupported.error("one process at a time can use this backend"));
        }
        let (connection, welcome) = self.client.attach()?;
        if let Some(private) = &self.private_address {
            let _ = fs::remove_file(private);
            std::os::unix::fs::symlink(&self.address, private)
                .map_err(|error| Error::io(format!("cannot make {}", private.display()), &error))?;
        }
        self.client.set_owner(None);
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
                        let is_transient = error.code() == Code::Busy;
                        if !is_transient && !std::mem::replace(&mut is_reported, true) {
                            let store = &self.backend.uri_prefix;
                            tracing::warn!("{store}: cannot take over the store: {error}");
                        }
                        thread::sleep(if is_transient { RETRY } else { 20 * RETRY });
                        None
                    }
                },
            };
        }
    }
}

impl Drop for SharedStore {
    fn drop(&mut self) {
        if let Ok(member) = self.member.get()
            && let Err(error) = self.close()
        {
            tracing::warn!("while closing {}: {error}", member.backend.uri_prefix);
        }
    }
}
