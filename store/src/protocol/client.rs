//! The client's side of the protocol.

use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use rustix_futex_sync::Mutex;
use tutti::{Code, Error, Result};

use super::message::{Counts, Reply, Request, Welcome};
use super::session::Session;
use super::socket::Connection;
use crate::backend::{SegmentFile, StoreBackend};
use crate::state::{StoreCore, read_only};

const IDLE_CONNECTIONS_MAX: usize = 16;

/// Starts sessions with a store's owner: by a plain call if that is this process, and otherwise
/// through its socket.
#[derive(Default)]
pub(crate) struct Client {
    owner: Mutex<Option<Arc<StoreCore>>>,
    address: PathBuf,
    timeout: Duration,
    /// A read-only client refuses changes itself, as the owner would accept them.
    is_read_only: bool,
    idle: Mutex<Vec<Connection>>,
}

/// The client's end of one session. Dropping it releases what its last request holds.
pub(crate) struct ClientSession {
    client: Arc<Client>,
    /// `None` once its connection has failed.
    peer: Option<Peer>,
    /// How the session's gets ended. The owner is told when the session is dropped.
    pub(crate) counts: Counts,
}

enum Peer {
    Local(Box<Session>),
    Remote(Connection),
}

impl Client {
    pub(crate) fn local(owner: Arc<StoreCore>) -> Self {
        Self { owner: Mutex::new(Some(owner)), ..Self::default() }
    }

    /// A client of whichever process listens at `address`. A reply that takes longer than `timeout`
    /// is a failure.
    pub(crate) fn remote(address: PathBuf, timeout: Duration, is_read_only: bool) -> Self {
        Self { address, timeout, is_read_only, ..Self::default() }
    }

    /// Later sessions are with `owner` in this process or, with none, go through the socket.
    pub(crate) fn set_owner(&self, owner: Option<Arc<StoreCore>>) {
        *self.owner.lock() = owner;
        self.idle.lock().clear();
    }

    /// Opens a connection that is outside the pool. It closes when the owner ends, which is how the
    /// caller learns of that.
    pub(crate) fn attach(&self) -> Result<(Connection, Welcome)> {
        let mut connection = self.connect()?;
        match exchange(&mut connection, &Request::Hello).map_err(|error| self.failure(&error))? {
            Reply::Welcome(welcome) => Ok((connection, welcome)),
            other => Err(other.unexpected()),
        }
    }

    /// Starts a session with `request`.
    pub(crate) fn start(self: &Arc<Self>, request: Request) -> Result<(ClientSession, Reply)> {
        if self.is_read_only
            && matches!(
                request,
                Request::Admit(_)
                    | Request::Reserve { .. }
                    | Request::Delete(_)
                    | Request::Clear(_)
            )
        {
            return Err(read_only());
        }
        let owner = self.owner.lock().clone();
        // An idle connection has something to read only if its owner has gone.
        let mut idle = std::iter::from_fn(|| self.idle.lock().pop());
        let peer = match owner {
            Some(owner) => Peer::Local(Session::new(owner).into()),
            None => match idle.find(|connection| !connection.wait(Duration::ZERO)) {
                Some(connection) => Peer::Remote(connection),
                None => Peer::Remote(self.connect()?),
            },
        };
        let mut session =
            ClientSession { client: self.clone(), peer: Some(peer), counts: Counts::default() };
        session.call(request).map(|reply| (session, reply))
    }

    /// Makes a request whose reply says only whether it worked.
    pub(crate) fn call_once(self: &Arc<Self>, request: Request) -> Result<()> {
        self.start(request).map(drop)
    }

    fn connect(&self) -> Result<Connection> {
        Connection::connect(&self.address, self.timeout).map_err(|error| self.failure(&error))
    }

    fn failure(&self, error: &io::Error) -> Error {
        let (code, remedy) = match error.kind() {
            ErrorKind::WouldBlock | ErrorKind::TimedOut => {
                let (address, timeout) = (self.address.display(), self.timeout);
                return Code::Timeout.error(format!(
                    "the store's owner at {address} gave no answer in {timeout:?}; check that \
                     process and its drives"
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
        let address = self.address.display();
        code.error(format!("cannot reach the store's owner at {address}: {error}; {remedy}"))
    }
}

fn exchange(connection: &mut Connection, request: &Request) -> io::Result<Reply> {
    connection.send(request).and_then(|()| connection.receive())
}

impl ClientSession {
    pub(crate) fn call(&mut self, request: Request) -> Result<Reply> {
        let reply = match &mut self.peer {
            Some(Peer::Local(session)) => Ok(session.answer(request)),
            Some(Peer::Remote(connection)) => exchange(connection, &request),
            None => Err(ErrorKind::NotConnected.into()),
        };
        match reply {
            Ok(failure @ Reply::Failed { .. }) => Err(failure.unexpected()),
            Ok(reply) => Ok(reply),
            Err(error) => {
                self.peer = None;
                Err(self.client.failure(&error))
            }
        }
    }

    /// Opens a segment that the session holds. Drop it before the session, or the segment's removal
    /// waits.
    pub(crate) fn segment(&self, backend: &StoreBackend, number: u64) -> Result<Arc<SegmentFile>> {
        match &self.peer {
            Some(Peer::Local(session)) if let Some(file) = session.segment(number) => Ok(file),
            _ => backend.open_segment(number).map(Arc::new),
        }
    }
}

impl Drop for ClientSession {
    fn drop(&mut self) {
        let release = Request::Release(self.counts);
        match self.peer.take() {
            Some(Peer::Local(mut session)) => drop(session.answer(release)),
            Some(Peer::Remote(mut connection)) => {
                let is_sent = connection.send(&release).is_ok();
                let mut idle = self.client.idle.lock();
                if is_sent && idle.len() < IDLE_CONNECTIONS_MAX {
                    idle.push(connection);
                }
            }
            None => {}
        }
    }
}
