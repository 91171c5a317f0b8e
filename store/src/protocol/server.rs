//! The owner's socket, with a thread for each connection.

use std::io;
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use tutti::{Error, Result};

use super::{Connection, Owner, Request, Session, socket};
use crate::shared::spawn;

/// How long a silent client, such as a stopped one, may keep eviction waiting.
const HOLD_MAX: Duration = Duration::from_secs(60);
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// Dropping it ends every session.
pub(crate) struct Server {
    path: PathBuf,
    listener: Arc<UnixListener>,
    thread: Option<JoinHandle<()>>,
}

impl Server {
    pub(crate) fn start(path: &Path, owner: Owner) -> Result<Self> {
        let failed = |error| Error::io(format!("cannot listen at {}", path.display()), &error);
        let listener = Arc::new(socket::listen(path).map_err(failed)?);
        let accepting = listener.clone();
        let thread = Some(spawn("tutti-store-srv", move || accept(&accepting, &owner))?);
        Ok(Self { path: path.into(), listener, thread })
    }
}

fn accept(listener: &UnixListener, owner: &Owner) {
    let mut clients: Vec<(UnixStream, JoinHandle<()>)> = Vec::new();
    loop {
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
    connection.set_timeout(Some(HOLD_MAX))?;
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
        let _ = std::fs::remove_file(&self.path);
        let _ = rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Both);
        drop(self.thread.take().map(JoinHandle::join));
    }
}
