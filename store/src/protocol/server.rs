//! The owner's socket, with a thread for each connection.

use std::fs::Metadata;
use std::io;
use std::net::Shutdown;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix_futex_sync::Mutex;
use tutti::{Error, Result};
use tutti_os::thread::spawn;

use super::message::Request;
use super::session::Session;
use super::socket::{self, Connection};
use crate::state::StoreCore;

/// How long a silent client, such as a stopped one, may keep eviction waiting.
const HOLD_MAX: Duration = Duration::from_secs(60);
const ACCEPT_RETRY: Duration = Duration::from_millis(100);
/// How often the owner looks for its socket's file, which a cleaner may have removed.
const SOCKET_CHECK_PERIOD: Duration = Duration::from_secs(1);

/// Dropping it ends every session.
pub(crate) struct Server {
    socket: Arc<Socket>,
    thread: Option<JoinHandle<()>>,
}

struct Socket {
    path: PathBuf,
    /// The listener, and the inode of its socket file. `None` once the server is stopping.
    listener: Mutex<Option<(Arc<UnixListener>, u64)>>,
}

impl Server {
    pub(crate) fn start(path: &Path, owner: Arc<StoreCore>) -> Result<Self> {
        let failed = |error| Error::io(format!("cannot listen at {}", path.display()), &error);
        let listener = Mutex::new(Some(listen(path).map_err(failed)?));
        let socket = Arc::new(Socket { path: path.into(), listener });
        let accepting = socket.clone();
        let thread = Some(spawn("tutti-store-srv", move || accept(&accepting, &owner))?);
        Ok(Self { socket, thread })
    }
}

fn listen(path: &Path) -> io::Result<(Arc<UnixListener>, u64)> {
    Ok((socket::listen(path)?.into(), path.symlink_metadata()?.ino()))
}

impl Socket {
    /// Returns the listener once a connection is waiting, or `None` if the server is stopping.
    /// Meanwhile it restores a socket file that was removed.
    fn wait(&self, owner: &Arc<StoreCore>) -> Option<Arc<UnixListener>> {
        loop {
            let listener = self.listener.lock().as_ref()?.0.clone();
            if socket::wait_for(&listener, SOCKET_CHECK_PERIOD) {
                return Some(listener);
            }
            let mut current = self.listener.lock();
            if current.is_some()
                && self.path.symlink_metadata().is_err()
                && owner.open_state().is_ok()
                && let Ok(new) = listen(&self.path)
            {
                *current = Some(new);
            }
        }
    }
}

fn accept(socket: &Socket, owner: &Arc<StoreCore>) {
    let mut clients: Vec<(UnixStream, JoinHandle<()>)> = Vec::new();
    while let Some(listener) = socket.wait(owner) {
        let accepted = listener.accept();
        clients.retain(|(_, thread)| !thread.is_finished());
        match accepted.and_then(|(stream, _)| Ok((stream.try_clone()?, Connection(stream)))) {
            Ok((stream, mut connection)) => {
                let session = Session::new(owner.clone());
                let thread = spawn("tutti-store-req", move || {
                    let _ = serve(&mut connection, session);
                    let _ = connection.0.shutdown(Shutdown::Both);
                });
                clients.extend(thread.ok().map(|thread| (stream, thread)));
            }
            // This is how Linux reports a listener that has been shut down.
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => break,
            Err(_) => thread::sleep(ACCEPT_RETRY),
        }
    }
    clients.iter().for_each(|(stream, _)| _ = stream.shutdown(Shutdown::Both));
    clients.into_iter().for_each(|(_, thread)| _ = thread.join());
}

fn serve(connection: &mut Connection, mut session: Session) -> io::Result<()> {
    connection.set_timeout(HOLD_MAX)?;
    connection.greet()?;
    loop {
        if !connection.wait(if session.is_holding() { HOLD_MAX } else { Duration::MAX }) {
            session.release();
            continue;
        }
        let request = connection.receive()?;
        let has_reply = !matches!(request, Request::Release(_));
        let reply = session.answer(request);
        if has_reply {
            connection.send(&reply)?;
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Some((listener, inode)) = self.socket.listener.lock().take() {
            let is_ours = |found: Metadata| !found.is_symlink() && found.ino() == inode;
            if self.socket.path.symlink_metadata().is_ok_and(is_ours) {
                let _ = std::fs::remove_file(&self.socket.path);
            }
            let _ = rustix::net::shutdown(&listener, rustix::net::Shutdown::Both);
        }
        drop(self.thread.take().map(JoinHandle::join));
    }
}
