//! The caller's side of the protocol.

use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tutti::{Code, Error, Result};

use super::{Connection, Counts, Owner, Reply, Request, Session, Welcome};
use crate::shared::{lock, read_only};
use crate::site::{Object, Site};

const IDLE_CONNECTIONS_MAX: usize = 16;

/// The way to a store's owner, which may become this process.
pub(crate) struct Link {
    owner: Mutex<Option<Owner>>,
    address: PathBuf,
    timeout: Duration,
    is_read_only: bool,
    idle: Mutex<Vec<Connection>>,
}

/// One session. Dropping it lets go of what its last request holds.
pub(crate) struct Channel {
    link: Arc<Link>,
    /// `None` once its connection has failed.
    peer: Option<Peer>,
    /// Sent when it is dropped.
    pub(crate) counts: Counts,
}

enum Peer {
    Local(Box<Session>),
    Remote(Connection),
}

impl Link {
    pub(crate) fn here(owner: Owner) -> Self {
        Self { owner: Mutex::new(Some(owner)), ..Self::at(PathBuf::new(), Duration::MAX) }
    }

    /// To whoever listens at `address`. A reply that takes longer than `timeout` is a failure.
    pub(crate) fn at(address: PathBuf, timeout: Duration) -> Self {
        Self {
            owner: Mutex::default(),
            address,
            timeout,
            is_read_only: false,
            idle: Mutex::default(),
        }
    }

    /// Then it refuses changes itself, as the owner may be one that takes them.
    pub(crate) fn read_only(self, is_read_only: bool) -> Self {
        Self { is_read_only, ..self }
    }

    /// Later sessions are with `owner` in this process or, with none, go through the socket.
    pub(crate) fn set_owner(&self, owner: Option<Owner>) {
        *lock(&self.owner) = owner;
        lock(&self.idle).clear();
    }

    /// A connection of the caller's own, which ends when the owner does.
    pub(crate) fn attach(&self) -> Result<(Connection, Welcome)> {
        let mut connection = self.connect()?;
        match exchange(&mut connection, &Request::Hello).map_err(|error| self.failure(&error))? {
            Reply::Welcome(welcome) => Ok((connection, welcome)),
            other => Err(other.unexpected()),
        }
    }

    /// Starts a session with `request`.
    pub(crate) fn start(self: &Arc<Self>, request: Request) -> Result<(Channel, Reply)> {
        if self.is_read_only
            && matches!(request, Request::Reserve { .. } | Request::Delete(_) | Request::Clear(_))
        {
            return Err(read_only());
        }
        let owner = lock(&self.owner).clone();
        // An idle connection has something to read only if its owner has gone.
        let mut idle = std::iter::from_fn(|| lock(&self.idle).pop());
        let peer = match owner {
            Some(owner) => Peer::Local(Session::new(owner).into()),
            None => match idle.find(|connection| !connection.wait(Duration::ZERO)) {
                Some(connection) => Peer::Remote(connection),
                None => Peer::Remote(self.connect()?),
            },
        };
        let mut channel =
            Channel { link: self.clone(), peer: Some(peer), counts: Counts::default() };
        channel.call(request).map(|reply| (channel, reply))
    }

    /// For a request whose reply says only whether it worked.
    pub(crate) fn tell(self: &Arc<Self>, request: Request) -> Result<()> {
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

impl Channel {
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
                Err(self.link.failure(&error))
            }
        }
    }

    /// A segment that the session holds. Drop it before the channel, or its removal waits.
    pub(crate) fn segment(&self, site: &Site, number: u64) -> Result<Arc<Object>> {
        match &self.peer {
            Some(Peer::Local(session)) if let Some(object) = session.segment(number) => Ok(object),
            _ => site.open_segment(number).map(Arc::new),
        }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        let release = Request::Release(self.counts);
        match self.peer.take() {
            Some(Peer::Local(mut session)) => drop(session.answer(release)),
            Some(Peer::Remote(mut connection)) => {
                let is_sent = connection.send(&release).is_ok();
                let mut idle = lock(&self.link.idle);
                if is_sent && idle.len() < IDLE_CONNECTIONS_MAX {
                    idle.push(connection);
                }
            }
            None => {}
        }
    }
}
