//! A [`Link`] to one owner: a plain call if that is this process, and otherwise its socket.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use rustix_futex_sync::Mutex;
use tutti::{Code, Error, Result};

use crate::backend::lock::LockStamps;
use crate::backend::{SegmentFile, StoreBackend};
use crate::format::entry::check_keys;
use crate::format::{KeyHash, StoreId};
use crate::owner::session::{OnProgress, Session};
use crate::protocol::OWNER_TIMEOUT;
use crate::protocol::message::{
    Counts, Hello, HoldId, Reply, Request, SegmentRef, Welcome, expect_reply,
};
use crate::protocol::socket::{Connection, Socket};

const IDLE_CONNECTIONS_MAX: usize = 16;
/// How long an attached process keeps a segment open after its last use.
const SEGMENT_IDLE: Duration = Duration::from_secs(5);

/// Once it is broken it stays so, and the owner releases all that it held for it.
pub(crate) struct Link {
    /// `None` if no owner has answered yet.
    pub(crate) welcome: Option<Welcome>,
    peer: Peer,
    /// When and why it broke.
    breakage: OnceLock<(Instant, Error)>,
    segments: Mutex<OpenSegments>,
}

/// By drive, member and number, each with the time of its last use.
type OpenSegments = HashMap<(u8, u64, u64), (Arc<SegmentFile>, Instant)>;

enum Peer {
    /// A reader with an index of its own has a stamp of each drive's lock.
    Local(Arc<Session>, LockStamps),
    Remote(Remote),
}

#[derive(Default)]
struct Remote {
    /// Every socket at which the owner may listen.
    addresses: Vec<PathBuf>,
    /// If set, a reply that takes longer breaks the link.
    reply_timeout: Option<Duration>,
    idle: Mutex<Vec<Connection>>,
    streams: Mutex<Vec<Weak<Socket>>>,
}

/// Something that the owner holds until this is dropped.
pub(crate) struct Hold {
    pub(crate) link: Arc<Link>,
    id: Option<HoldId>,
    /// How a get's keys ended. The owner is told at the drop.
    pub(crate) counts: Counts,
}

impl Link {
    fn new(welcome: Option<Welcome>, peer: Peer) -> Arc<Self> {
        Arc::new(Self { welcome, peer, breakage: OnceLock::new(), segments: Mutex::default() })
    }

    pub(crate) fn local(session: Arc<Session>, stamps: LockStamps) -> Arc<Self> {
        Self::new(Some(session.welcome), Peer::Local(session, stamps))
    }

    pub(super) fn broken(cause: Error) -> Arc<Self> {
        let link = Self::new(None, Peer::Remote(Remote::default()));
        link.break_off(cause);
        link
    }

    /// Attaches to the owner at the first of `addresses` where one listens. The session lasts for as
    /// long as the connection that comes with it carries pings.
    pub(super) fn attach(
        addresses: Vec<PathBuf>,
        hello: Hello,
        reply_timeout: Option<Duration>,
    ) -> Result<(Arc<Self>, Connection)> {
        let remote = Remote { addresses, reply_timeout, ..Remote::default() };
        let mut connection = remote.connect(OWNER_TIMEOUT)?;
        let reply = connection.send(&Request::Attach(hello)).and_then(|()| connection.receive());
        let reply = check(reply.map_err(|error| remote.failure(&error))?)?;
        let welcome = expect_reply!(reply, Reply::Welcome(welcome) => welcome)?;
        Ok((Self::new(Some(welcome), Peer::Remote(remote)), connection))
    }

    pub(crate) fn id(&self) -> StoreId {
        self.welcome.map_or(StoreId([0; 16]), |welcome| welcome.id)
    }

    /// Checks the keys' lengths, and hashes them.
    pub(crate) fn hashes(
        &self,
        namespace: &str,
        keys: &[impl AsRef<[u8]>],
    ) -> Result<Vec<KeyHash>> {
        check_keys(keys)?;
        let id = self.id();
        let prefix = id.prefix(namespace);
        Ok(keys.iter().map(|key| id.hash(&prefix, key.as_ref())).collect())
    }

    pub(crate) fn breakage(&self) -> Option<&(Instant, Error)> {
        self.breakage.get()
    }

    /// Breaks it, which ends every call that waits for a reply. Returns why it first broke.
    pub(crate) fn break_off(&self, cause: Error) -> Error {
        let (_, cause) = self.breakage.get_or_init(|| (Instant::now(), cause));
        match &self.peer {
            Peer::Local(session, _) => session.end(),
            Peer::Remote(remote) => {
                let streams = std::mem::take(&mut *remote.streams.lock());
                streams.iter().filter_map(Weak::upgrade).for_each(|it| it.shut_down());
                remote.idle.lock().clear();
            }
        }
        cause.clone()
    }

    /// Breaks it, and closes its segments.
    pub(super) fn detach(&self, cause: Error) {
        self.break_off(cause);
        drop(std::mem::take(&mut *self.segments.lock()));
    }

    /// Breaks it because a connection has failed.
    pub(super) fn fail(&self, error: &io::Error) -> Error {
        match &self.peer {
            Peer::Remote(remote) => self.break_off(remote.failure(error)),
            Peer::Local(..) => self.break_off(Error::io("cannot reach the store's owner", error)),
        }
    }

    /// Fails if it is broken, or if this reader's own index is out of date.
    pub(super) fn check(&self) -> Result<()> {
        if let Peer::Local(_, stamps) = &self.peer
            && stamps.have_changed()
        {
            self.break_off(Code::NotReady.error("a writer has opened the store; try again"));
        }
        self.breakage().map_or(Ok(()), |(_, cause)| Err(cause.clone()))
    }

    pub(crate) fn call(&self, request: Request) -> Result<Reply> {
        self.call_with_progress(request, &mut |_| ControlFlow::Continue(()))
    }

    /// If `on_progress` stops the request, the reply is the last one that it was given or the final one.
    pub(crate) fn call_with_progress(
        &self,
        request: Request,
        on_progress: OnProgress<'_>,
    ) -> Result<Reply> {
        self.check()?;
        let remote = match &self.peer {
            Peer::Local(session, _) => return session.answer(request, on_progress),
            Peer::Remote(remote) => remote,
        };
        let mut connection = self.connection(remote)?;
        match connection.send(&request) {
            Err(error) if error.kind() == ErrorKind::InvalidInput => {
                return Err(remote.failure(&error));
            }
            sent => sent.map_err(|error| self.fail(&error))?,
        }
        let mut reply = Reply::Done;
        if !matches!(request, Request::Release(..)) {
            reply = connection.receive().map_err(|error| self.fail(&error))?;
        }
        while matches!(reply, Reply::Verifying(_) | Reply::Maintaining(_)) {
            if on_progress(reply).is_break() {
                connection.socket().shut_down();
                return Ok(Reply::Done);
            }
            reply = connection.receive().map_err(|error| self.fail(&error))?;
        }
        let mut idle = remote.idle.lock();
        if idle.len() < IDLE_CONNECTIONS_MAX && self.breakage().is_none() {
            idle.push(connection);
        }
        check(reply)
    }

    fn connection(&self, remote: &Remote) -> Result<Connection> {
        if let Some(connection) = remote.idle.lock().pop() {
            return Ok(connection);
        }
        let connected = remote.connect(remote.reply_timeout.unwrap_or(OWNER_TIMEOUT));
        let mut connection = connected.map_err(|error| self.break_off(error))?;
        let token = self.welcome.map_or(0, |welcome| welcome.token);
        let joined = connection.send(&Request::Join(token));
        joined
            .and_then(|()| connection.set_timeout(remote.reply_timeout))
            .map_err(|error| self.fail(&error))?;
        // If it broke meanwhile, nothing would end a wait on this connection.
        self.check().map(|()| connection)
    }

    /// Opens a segment that the owner holds for this link. Drop it before that hold, or the segment's
    /// removal waits.
    pub(crate) fn segment(
        &self,
        backend: &StoreBackend,
        segment: &SegmentRef,
    ) -> Result<Arc<SegmentFile>> {
        if let Some(file) = &segment.file {
            return Ok(file.clone());
        }
        let key = (segment.drive, segment.member, segment.number);
        if let Some((file, used_at)) = self.segments.lock().get_mut(&key) {
            *used_at = Instant::now();
            return Ok(file.clone());
        }
        let file = Arc::new(backend.open_segment(segment.number)?);
        let is_evicted = |&(drive, member, number): &_, _: &mut _| {
            drive == segment.drive && (member != segment.member || number < segment.oldest)
        };
        let mut segments = self.segments.lock();
        let evicted: Vec<_> = segments.extract_if(is_evicted).collect();
        segments.insert(key, (file.clone(), Instant::now()));
        drop((segments, evicted));
        Ok(file)
    }

    /// Returns the segments that have not been used lately, for the caller to close.
    pub(super) fn take_idle_segments(&self) -> Vec<Arc<SegmentFile>> {
        let mut segments = self.segments.lock();
        let idle = segments.extract_if(|_, (_, used_at)| used_at.elapsed() >= SEGMENT_IDLE);
        idle.map(|(_, (file, _))| file).collect()
    }
}

fn check(reply: Reply) -> Result<Reply> {
    match reply {
        Reply::Failed(failure) => Err(failure.into()),
        reply => Ok(reply),
    }
}

impl Remote {
    /// A stopped owner listens at every address, so only the first that it has is tried.
    fn connect(&self, timeout: Duration) -> Result<Connection> {
        let mut failure = io::Error::from(ErrorKind::NotFound);
        for address in &self.addresses {
            match Connection::connect(address, timeout) {
                Ok(connection) => {
                    let mut streams = self.streams.lock();
                    streams.retain(|stream| stream.strong_count() > 0);
                    streams.push(connection.downgrade());
                    return Ok(connection);
                }
                Err(error) if is_timeout(&error) => return Err(self.failure(&error)),
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) => failure = error,
            }
        }
        Err(self.failure(&failure))
    }

    fn failure(&self, error: &io::Error) -> Error {
        let address =
            self.addresses.first().map_or(Path::new("its socket"), PathBuf::as_path).display();
        let (code, remedy) = match error.kind() {
            _ if is_timeout(error) => {
                return Code::Timeout.error(format!(
                    "the store's owner at {address} does not answer; check whether the process that \
                     the `.lock` file there names is stopped"
                ));
            }
            ErrorKind::Unsupported => (Code::Unsupported, "run the same release in both"),
            ErrorKind::InvalidInput => (Code::OutOfRange, "pass fewer keys"),
            ErrorKind::PermissionDenied => (
                Code::PermissionDenied,
                "run both as one user, or in a group that may write to the directory",
            ),
            _ => (Code::NotReady, "try again once another process has taken over"),
        };
        code.error(format!("cannot reach the store's owner at {address}: {error}; {remedy}"))
    }
}

fn is_timeout(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut)
}

impl Hold {
    pub(crate) fn new(link: &Arc<Link>, id: Option<HoldId>) -> Self {
        Self { link: link.clone(), id, counts: Counts::default() }
    }

    /// Gives up the id, for a request that ends the hold.
    pub(crate) fn take(&mut self) -> Result<HoldId> {
        self.id.take().ok_or_else(crate::protocol::message::unexpected)
    }

    pub(crate) fn put_back(&mut self, id: HoldId) {
        self.id = Some(id);
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let counts = std::mem::take(&mut self.counts);
        if self.id.is_some() || counts.hits + counts.misses + counts.failures > 0 {
            // If the link has broken, the owner has released everything.
            let _ = self.link.call(Request::Release(self.id, counts));
        }
    }
}
