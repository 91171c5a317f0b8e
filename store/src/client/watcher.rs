//! The thread that keeps a client linked to the store's owner.
//!
//! No process is special. Whoever gets the locks is the owner, and the others attach to it and ping
//! it. When it ends, each tries the locks again. An owner that is only stopped still has them, so the
//! others go without until it answers.

use std::path::PathBuf;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use tutti::{ByteSize, Code, Error, Result};
use tutti_os::lock::LOCK_TIMEOUT;
use tutti_os::thread::spawn;

use super::Client;
use super::link::Link;
use crate::backend::StoreBackend;
use crate::backend::lock::{LockStamps, Presence, StoreLock};
use crate::drives::{self, ListedDrive};
use crate::options::Options;
use crate::owner::Owner;
use crate::owner::server::Server;
use crate::owner::session::Session;
use crate::protocol::message::{ClientDrives, Hello, Json, Reply, Request};
use crate::protocol::socket::Connection;
use crate::protocol::{OWNER_TIMEOUT, PING_PERIOD};
use crate::report::ProcessStatus;
use crate::watched;

/// The pause between tries while another process is taking the store over, or handing it on.
const RETRY: Duration = Duration::from_millis(10);
/// The pause after a try that failed for any other reason.
const SLOW_RETRY: Duration = Duration::from_secs(1);
/// How long a process that would make a poor owner leaves the takeover to others.
const DEFERENCE: Duration = Duration::from_secs(1);

/// All that is needed to find a store's owner, or to become it.
pub(crate) struct Seeker {
    /// Empty for a client that never owns the store.
    pub(super) drives: Vec<ListedDrive>,
    options: Options,
    addresses: Vec<PathBuf>,
    /// Where this process answers lookups, if its drives' sockets will not do.
    private_address: Option<PathBuf>,
    reply_timeout: Option<Duration>,
    /// Taken at the first attach.
    presence: Vec<Presence>,
}

enum Role {
    /// A read-only process is the owner of an index of its own.
    Owner(Owned),
    Attached(Connection),
}

struct Owned {
    server: Option<Server>,
    owner: Arc<Owner>,
}

impl Owned {
    fn close(self) -> Result<()> {
        drop(self.server);
        self.owner.close()
    }
}

impl Seeker {
    pub(crate) fn new(drives: Vec<ListedDrive>, options: &Options) -> Result<Self> {
        let addresses: Vec<_> = drives.iter().flat_map(ListedDrive::sockets).collect();
        let private =
            || tutti_os::random().map(|id| format!("/dev/shm/tutti-store-{id:016x}.sock").into());
        let is_private = options.serves_lookups && (options.is_read_only || addresses.is_empty());
        let private_address = is_private.then(private).transpose()?;
        let options = options.clone();
        Ok(Self {
            drives,
            options,
            addresses,
            private_address,
            reply_timeout: None,
            presence: Vec::new(),
        })
    }

    /// For a client that only attaches.
    pub(super) fn for_lookups(addresses: Vec<PathBuf>, reply_timeout: Option<Duration>) -> Self {
        let (drives, presence, options) = (Vec::new(), Vec::new(), Options::existing());
        Self { drives, options, addresses, private_address: None, reply_timeout, presence }
    }

    /// Where a client that moves no bytes reaches the index that this one uses.
    pub(crate) fn addresses(&self) -> Vec<PathBuf> {
        self.private_address.iter().chain(&self.addresses).cloned().collect()
    }

    pub(super) fn puts_values(&self) -> bool {
        !self.options.is_read_only && !self.options.is_for_maintenance
    }

    fn is_shareable(&self) -> bool {
        drives::backends(&self.drives).all(|backend| backend.is_shareable)
    }

    fn answering_backends(&self) -> impl Iterator<Item = &StoreBackend> {
        drives::backends(&self.drives).filter(|backend| !backend.monitor.is_stalled())
    }

    fn can_attach(&self) -> bool {
        !self.addresses.is_empty() && (self.is_shareable() || self.options.is_for_maintenance)
    }

    /// Makes the first link, and starts the thread that makes the later ones.
    pub(super) fn start(mut self, client: impl FnOnce(Arc<Link>) -> Client) -> Result<Arc<Client>> {
        let (link, role) = self.join_patiently()?;
        self.warn_of_differences(&link);
        // A later owner keeps the capacity that the store has, unless it must make the store again.
        let live = link.welcome.map(|welcome| welcome.capacity_bytes);
        self.options.capacity_bytes = live.or(self.options.capacity_bytes);
        self.options.keeps_capacity = true;
        let client = Arc::new(client(link));
        let (own, (sender, receiver)) = (client.clone(), std::sync::mpsc::channel());
        match spawn("tutti-store-own", move || self.watch(&own, receiver.recv().ok().flatten())) {
            Ok(thread) => *client.watcher.lock() = Some(thread),
            Err(error) => {
                if let Some(Role::Owner(owned)) = role {
                    let _ = owned.close();
                }
                return Err(error);
            }
        }
        let _ = sender.send(role);
        Ok(client)
    }

    /// Waits for a process that has the locks and does not listen yet, or no longer does.
    fn join_patiently(&mut self) -> Result<(Arc<Link>, Option<Role>)> {
        let start = Instant::now();
        loop {
            match self.join(true) {
                Ok((link, role)) => return Ok((link, Some(role))),
                Err(Refusal::Stopped(error)) => {
                    tracing::warn!("gets miss and puts fail for now: {error}");
                    return Ok((Link::broken(error), None));
                }
                Err(Refusal::Changing(_)) if start.elapsed() < self.patience() => pause(start),
                Err(Refusal::Changing(error) | Refusal::Other(error)) => return Err(error),
            }
        }
    }

    fn patience(&self) -> Duration {
        if self.drives.is_empty() { OWNER_TIMEOUT } else { LOCK_TIMEOUT }
    }

    /// Attaches to the owner or, if it `may_own` the store and the locks are free, becomes it.
    fn join(&mut self, may_own: bool) -> Result<(Arc<Link>, Role), Refusal> {
        let unattached = match self.can_attach().then(|| self.attach()) {
            Some(Ok(attached)) => return Ok(attached),
            other => other.and_then(Result::err),
        };
        let unowned = match (may_own && !self.drives.is_empty()).then(|| self.own()) {
            Some(Ok(owned)) => return Ok(owned),
            Some(Err(error)) if error.code() != Code::Busy => return Err(Refusal::Other(error)),
            busy => busy.and_then(Result::err),
        };
        Err(match (unattached, unowned) {
            (Some(error), _) if error.code() == Code::Timeout => Refusal::Stopped(error),
            (Some(error), busy) if error.code() == Code::NotReady => {
                Refusal::Changing(busy.unwrap_or(error))
            }
            (unattached, busy) => {
                Refusal::Other(unattached.or(busy).unwrap_or_else(crate::log::closed))
            }
        })
    }

    fn attach(&mut self) -> Result<(Arc<Link>, Role)> {
        let first =
            drives::backends(&self.drives).next().filter(|_| !self.options.is_for_maintenance);
        let fingerprints = self.drives.iter().map(|it| Some(it.backend.as_ref().ok()?.fingerprint));
        let drives = first.map(|first| ClientDrives {
            contract: first.info.contract.clone(),
            fingerprints: fingerprints.collect(),
        });
        let role = match &drives {
            None => "lookups",
            Some(_) if self.options.is_read_only => "reader",
            Some(_) => "writer",
        };
        let process =
            Json((!self.options.is_for_maintenance).then(|| ProcessStatus::current(role)));
        let remote = self.options.remote.clone().filter(|_| !self.options.is_read_only);
        let (link, connection) = Link::attach(
            self.addresses.clone(),
            Hello { process, drives, remote },
            self.reply_timeout,
        )?;
        if self.presence.is_empty() {
            self.presence = drives::backends(&self.drives).map(Presence::announce).collect();
        }
        Ok((link, Role::Attached(connection)))
    }

    fn own(&self) -> Result<(Arc<Link>, Role)> {
        let mut stamps = LockStamps::default();
        // A reader must never keep a writer out, so it lets go of the locks and watches for one.
        let unlocks = || {
            let unlocks = self.options.is_read_only && self.is_shareable();
            stamps = LockStamps::take(self.answering_backends().filter(|_| unlocks));
            unlocks
        };
        let opened = Owner::open(&self.drives, &self.options, unlocks);
        if stamps.have_changed() {
            return Err(Code::Busy.error("a writer is opening the store; try again"));
        }
        let owner = opened?;
        let server = Server::start(&owner, self.private_address.clone());
        let server = Some(server.inspect_err(|_| drop(owner.close()))?);
        let link = Link::local(Session::local(&owner).into(), stamps);
        Ok((link, Role::Owner(Owned { server, owner })))
    }

    fn warn_of_differences(&self, link: &Link) {
        let (Some(welcome), Some(first)) = (link.welcome, self.drives.first()) else { return };
        let asked = self
            .options
            .capacity_bytes
            .filter(|_| self.puts_values() && !self.options.keeps_capacity);
        if let Some(asked) = asked.filter(|&asked| asked != welcome.capacity_bytes) {
            let (live, asked) = (ByteSize(welcome.capacity_bytes), ByteSize(asked));
            tracing::warn!(
                "{}: the store is in use with a capacity of {live}, so {asked} is ignored; change it \
                 with `tutti store resize`",
                first.name
            );
        }
        for (_, drive) in
            (0..).zip(&self.drives).filter(|(it, _)| welcome.unknown_drives >> it & 1 == 1)
        {
            tracing::warn!(
                "{} is not among the drives of the store's owner; it joins when a process that lists \
                 it takes over",
                drive.name
            );
        }
    }

    /// Runs until the client closes, and returns the result of closing the store.
    fn watch(mut self, client: &Client, mut role: Option<Role>) -> Result<()> {
        loop {
            let link = client.last_link();
            let closed = match role.take() {
                Some(Role::Owner(owned)) => serve(client, &link, owned),
                Some(Role::Attached(connection)) => {
                    let cause = follow(client, &link, connection);
                    if cause.code() == Code::Timeout {
                        tracing::warn!("gets miss and puts fail for now: {cause}");
                    }
                    link.detach(cause);
                    Ok(())
                }
                None => Ok(()),
            };
            client.relinked.notify_all();
            role = self.rejoin(client);
            if role.is_none() {
                return closed;
            }
        }
    }

    /// Returns `None` if the client closes first.
    fn rejoin(&mut self, client: &Client) -> Option<Role> {
        let (start, mut is_reported) = (Instant::now(), false);
        // An owner that lacks a drive expels it, and one that is there for maintenance soon exits.
        let defers = self.options.is_for_maintenance
            || client.last_link().welcome.is_some_and(|it| it.lacks_drives);
        let mut free_since = start;
        while !client.connection.lock().is_closing {
            // The last owner keeps the locks while it flushes. One that is stuck may keep one for good.
            if defers
                && start.elapsed() < LOCK_TIMEOUT
                && self.answering_backends().any(StoreLock::is_taken)
            {
                free_since = Instant::now();
            }
            let joined = self.join(!defers || free_since.elapsed() >= DEFERENCE);
            let mut connection = client.connection.lock();
            match joined {
                Ok((link, role)) => {
                    if connection.is_closing {
                        link.detach(crate::log::closed());
                    }
                    (connection.link, connection.failure) = (link, None);
                    client.relinked.notify_all();
                    return Some(role);
                }
                Err(Refusal::Changing(_) | Refusal::Stopped(_)) => {
                    drop(connection);
                    pause(start);
                }
                Err(Refusal::Other(error)) => {
                    if !std::mem::replace(&mut is_reported, true) {
                        tracing::warn!("cannot take over the store: {error}");
                    }
                    connection.failure = Some(error);
                    drop(
                        client
                            .relinked
                            .wait_timeout_while(connection, SLOW_RETRY, |it| !it.is_closing),
                    );
                }
            }
        }
        None
    }
}

/// Why a client has no link.
enum Refusal {
    /// The owner listens, and does not answer.
    Stopped(Error),
    /// Some process has the locks, and does not listen.
    Changing(Error),
    Other(Error),
}

/// Sleeps for longer as the wait that began at `start` goes on.
fn pause(start: Instant) {
    thread::sleep(RETRY + (start.elapsed() / 8).min(20 * RETRY));
}

/// Tends the store that this process owns, until the link breaks. Then closes it.
fn serve(client: &Client, link: &Link, mut owned: Owned) -> Result<()> {
    let mut closed = None;
    while link.check().is_ok() {
        owned.owner.tick();
        if let Ok(Reply::Pong(troubled)) = link.call(Request::Ping(stalled_drives(client))) {
            abandon_puts(client, troubled);
        }
        if closed.is_none() && owned.owner.has_stopped() {
            // Calls here fail from now on, and another process may take over.
            drop(owned.server.take());
            closed = Some(owned.owner.close());
        }
        let connection = client.connection.lock();
        drop(
            client
                .relinked
                .wait_timeout_while(connection, PING_PERIOD, |_| link.breakage().is_none()),
        );
    }
    closed.unwrap_or_else(|| owned.close())
}

/// Pings the owner until the link breaks, and returns why it did.
fn follow(client: &Client, link: &Link, mut connection: Connection) -> Error {
    loop {
        // The owner sends nothing unasked, so this ends early only when the connection does.
        connection.socket().wait(PING_PERIOD);
        let sent = connection.send(&Request::Ping(stalled_drives(client)));
        match sent.and_then(|()| connection.receive()) {
            Ok(Reply::Pong(troubled)) => abandon_puts(client, troubled),
            Ok(_) => return crate::protocol::message::unexpected(),
            Err(error) => return link.fail(&error),
        }
        // Closing a segment may block on its drive, which must not hold up the pings.
        let idle = link.take_idle_segments();
        if !idle.is_empty() {
            let _ = spawn("tutti-store-rm", move || drop(idle));
        }
    }
}

fn stalled_drives(client: &Client) -> u64 {
    (0..client.drives.len()).filter(|&drive| client.hangs(drive)).map(|drive| 1 << drive).sum()
}

/// Fails the puts on drives that hang here, or that the owner cannot use.
fn abandon_puts(client: &Client, troubled: u64) {
    for (drive, listed) in client.drives.iter().enumerate() {
        if client.hangs(drive) {
            client.traffic.abandon(drive, &watched::stalled(&listed.name));
        } else if troubled >> drive & 1 == 1 {
            let message = format!("{} has failed; see `tutti store stat`", listed.name);
            client.traffic.abandon(drive, &Code::DeviceError.error(message));
        }
    }
}
