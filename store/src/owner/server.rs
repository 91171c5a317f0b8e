//! The owner's sockets, one in each of its directories, with a thread for each connection.

use std::collections::HashMap;
use std::io;
use std::ops::ControlFlow;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix_futex_sync::{Condvar, Mutex};
use tutti::{Error, Result};
use tutti_os::thread::spawn;

use super::Owner;
use super::session::Session;
use crate::protocol::CLIENT_TIMEOUT;
use crate::protocol::message::{Reply, Request};
use crate::protocol::socket::{self, Connection, Socket};

const ACCEPT_RETRY: Duration = Duration::from_millis(100);
/// How often the owner looks for each socket's file, which a cleaner may have removed.
const SOCKET_CHECK_PERIOD: Duration = Duration::from_secs(1);

/// Dropping it ends every session.
pub(crate) struct Server {
    shared: Arc<Shared>,
    sockets: Vec<(Arc<Endpoint>, JoinHandle<()>)>,
}

struct Shared {
    owner: Arc<Owner>,
    /// `None` once the server is stopping.
    streams: Mutex<Option<Vec<Weak<Socket>>>>,
    sessions: Mutex<HashMap<u64, Arc<Session>>>,
}

struct Endpoint {
    path: PathBuf,
    /// The drive that it is on, if any.
    drive: Option<usize>,
    /// The listener, and the inode of its file.
    listener: Mutex<Option<(Arc<Socket>, u64)>>,
    is_stopping: AtomicBool,
    stopping: Condvar,
}

impl Server {
    /// Listens in the directories of the drives, unless the owner is read-only, and at `private`.
    pub(crate) fn start(owner: &Arc<Owner>, private: Option<PathBuf>) -> Result<Self> {
        let (streams, sessions) = (Mutex::new(Some(Vec::new())), Mutex::default());
        let shared = Arc::new(Shared { owner: owner.clone(), streams, sessions });
        let mut server = Self { shared, sockets: Vec::new() };
        let drives = owner.drives.iter().enumerate().filter(|_| !owner.common.is_read_only);
        let public = drives.flat_map(|(index, it)| {
            it.listed.sockets().into_iter().map(move |path| (path, Some(index)))
        });
        for (path, drive) in public.chain(private.map(|path| (path, None))) {
            let (listener, is_stopping, stopping) = Default::default();
            let socket = Arc::new(Endpoint { path, drive, listener, is_stopping, stopping });
            if let Err(error) = socket.restore(owner) {
                let error =
                    Error::io(format!("cannot listen at {}", socket.path.display()), &error);
                drive.ok_or_else(|| error.clone())?;
                tracing::warn!("other processes may be unable to share the store: {error}");
            }
            let (own, shared) = (socket.clone(), server.shared.clone());
            server.sockets.push((socket, spawn("tutti-store-srv", move || own.accept(&shared))?));
        }
        Ok(server)
    }
}

impl Endpoint {
    /// Makes the socket if it is missing, unless its drive is not in use.
    fn restore(&self, owner: &Owner) -> io::Result<()> {
        let is_missing = || self.listener.lock().is_none() || self.path.symlink_metadata().is_err();
        let is_in_place = |drive: usize| {
            let backend = owner.drives[drive].listed.backend.as_ref();
            let is_in_use = || {
                if owner.is_set() { owner.trouble(drive).is_none() } else { !owner.has_stopped() }
            };
            is_in_use() && backend.is_ok_and(|backend| backend.check_in_place().is_ok())
        };
        if self.drive.is_none_or(is_in_place) && is_missing() {
            let listener = socket::listen(&self.path)?.into();
            let inode = self.path.symlink_metadata()?.ino();
            *self.listener.lock() = Some((listener, inode));
        }
        Ok(())
    }

    fn accept(&self, shared: &Arc<Shared>) {
        loop {
            let current = self.listener.lock();
            if self.is_stopping.load(SeqCst) {
                break;
            }
            let Some((listener, _)) = current.clone() else {
                drop(self.stopping.wait_timeout(current, SOCKET_CHECK_PERIOD));
                let _ = (!self.is_stopping.load(SeqCst)).then(|| self.restore(&shared.owner));
                continue;
            };
            drop(current);
            if !listener.wait(SOCKET_CHECK_PERIOD) {
                let _ = self.restore(&shared.owner);
            } else if let Ok(connection) = listener.accept() {
                let shared = shared.clone();
                let _ = spawn("tutti-store-req", move || shared.serve(connection));
            } else if !self.is_stopping.load(SeqCst) {
                thread::sleep(ACCEPT_RETRY);
            }
        }
        let inode = self.listener.lock().take().map(|(_, inode)| inode);
        if self.path.symlink_metadata().is_ok_and(|found| Some(found.ino()) == inode) {
            let _ = std::fs::remove_file(&self.path);
        }
    }

    fn stop(&self) {
        let current = self.listener.lock();
        self.is_stopping.store(true, SeqCst);
        current.iter().for_each(|(it, _)| it.shut_down());
        self.stopping.notify_one();
    }
}

impl Shared {
    fn serve(&self, mut connection: Connection) {
        if let Some(streams) = &mut *self.streams.lock() {
            streams.retain(|stream| stream.strong_count() > 0);
            streams.push(connection.downgrade());
        } else {
            return;
        }
        let _ = self.converse(&mut connection);
    }

    fn converse(&self, connection: &mut Connection) -> io::Result<()> {
        connection.set_timeout(Some(CLIENT_TIMEOUT))?;
        connection.greet()?;
        match connection.receive()? {
            Request::Attach(hello) => match Session::attach(&self.owner, hello) {
                Ok(session) => {
                    let (welcome, session) = (session.welcome, Arc::new(session));
                    self.sessions.lock().insert(welcome.token, session.clone());
                    // The client's pings keep this connection from timing out.
                    let sent = connection.send(&Reply::Welcome(welcome));
                    let ended = sent.and_then(|()| answer_all(connection, &session));
                    if ended.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
                    {
                        tracing::warn!(
                            "a process has been silent for {CLIENT_TIMEOUT:?}, so its puts in flight fail"
                        );
                    }
                    self.sessions.lock().remove(&welcome.token);
                    session.end();
                    ended
                }
                Err(error) => connection.send(&Reply::Failed(error.into())),
            },
            Request::Join(token) => {
                let session = self.sessions.lock().get(&token).cloned();
                connection.set_timeout(None)?;
                session.map_or(Ok(()), |session| answer_all(connection, &session))
            }
            _ => Ok(()),
        }
    }
}

fn answer_all(connection: &mut Connection, session: &Session) -> io::Result<()> {
    loop {
        let request = connection.receive()?;
        // A client that was stopped for too long learns of it here, and attaches again.
        if session.has_ended() {
            return Ok(());
        }
        let has_reply = !matches!(request, Request::Release(..));
        let mut on_progress =
            |reply| connection.send(&reply).map_or(ControlFlow::Break(()), ControlFlow::Continue);
        let reply = session.answer(request, &mut on_progress);
        if has_reply {
            connection.send(&reply.unwrap_or_else(|error| Reply::Failed(error.into())))?;
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.sockets.iter().for_each(|(socket, _)| socket.stop());
        let streams = self.shared.streams.lock().take();
        streams.iter().flatten().filter_map(Weak::upgrade).for_each(|it| it.shut_down());
        let sessions = std::mem::take(&mut *self.shared.sessions.lock());
        sessions.values().for_each(|session| session.end());
        for (socket, thread) in self.sockets.drain(..) {
            let backend = socket.drive.map(|drive| &self.shared.owner.drives[drive].listed.backend);
            let hangs =
                backend.is_some_and(|it| it.as_ref().is_ok_and(|it| it.monitor.is_stalled()));
            if !hangs {
                let _ = thread.join();
            }
        }
    }
}
