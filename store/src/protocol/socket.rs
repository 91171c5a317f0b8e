//! Messages on a Unix socket, whose path may be of any length.
//!
//! Each side starts with [`MAGIC`] and its version, as a little-endian `u32`. A message is then its
//! length, in the same form, and its Borsh encoding.

use std::fs::{self, File};
use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::Duration;

use borsh::{BorshDeserialize, BorshSerialize};
use rustix::fs::{Mode, OFlags};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use tutti_os::access::{Access, NEW_FILE_MODE};

use super::message::VERSION;

const MAGIC: [u8; 8] = *b"TUTTI-IX";
/// Room for a million keys of 64 bytes.
const MESSAGE_BYTES_MAX: usize = 128 << 20;
/// Most messages arrive in one read of this size.
const READ_BYTES: usize = 32 << 10;

pub(crate) struct Connection(BufReader<Stream>);

/// Shared, so that another thread can shut it down and so end a wait for it.
struct Stream(Arc<UnixStream>);

impl Read for Stream {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        (&*self.0).read(bytes)
    }
}

/// A socket's address has room for 107 bytes, so a path is reached through a descriptor.
fn short_path(path: &Path) -> io::Result<(File, String)> {
    let file = File::options().read(true).custom_flags(OFlags::PATH.bits() as i32).open(path)?;
    let short = format!("/proc/self/fd/{}", file.as_raw_fd());
    Ok((file, short))
}

/// Listens at `path`, in place of any socket that an earlier owner left.
pub(crate) fn listen(path: &Path) -> io::Result<UnixListener> {
    let (_directory, short) = short_path(path.parent().unwrap_or(path))?;
    let temporary = format!("{short}/.{:016x}.sock", tutti_os::random().map_err(io::Error::other)?);
    let socket = new_socket()?;
    // The socket file inherits this mode, so no other user can connect before the directory's group is
    // granted access.
    rustix::fs::fchmod(&socket, Mode::from_raw_mode(NEW_FILE_MODE))?;
    net::bind(&socket, &SocketAddrUnix::new(&temporary)?)?;
    let finish = || {
        net::listen(&socket, -1)?;
        Access::of_directory(short.as_ref())?.grant_at(temporary.as_ref())?;
        fs::rename(&temporary, path)
    };
    finish().inspect_err(|_| _ = fs::remove_file(&temporary))?;
    Ok(socket.into())
}

fn new_socket() -> io::Result<OwnedFd> {
    Ok(net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?)
}

impl Connection {
    pub(crate) fn new(stream: UnixStream) -> Self {
        Self(BufReader::with_capacity(READ_BYTES, Stream(stream.into())))
    }

    pub(crate) fn connect(path: &Path, timeout: Duration) -> io::Result<Self> {
        let (_file, short) = short_path(path)?;
        let mut connection = Self::new(new_socket()?.into());
        // This bounds the connect too, which blocks once a stopped owner's backlog is full.
        connection.set_timeout(Some(timeout))?;
        let address = SocketAddrUnix::new(short)?;
        rustix::io::retry_on_intr(|| net::connect(connection.stream(), &address))?;
        connection.greet().map(|()| connection)
    }

    fn stream(&self) -> &UnixStream {
        &self.0.get_ref().0
    }

    pub(crate) fn downgrade(&self) -> Weak<UnixStream> {
        Arc::downgrade(&self.0.get_ref().0)
    }

    pub(crate) fn shut_down(&self) {
        let _ = self.stream().shutdown(Shutdown::Both);
    }

    pub(crate) fn set_timeout(&self, timeout: Option<Duration>) -> io::Result<()> {
        self.stream().set_read_timeout(timeout).and(self.stream().set_write_timeout(timeout))
    }

    pub(crate) fn greet(&mut self) -> io::Result<()> {
        self.stream().write_all(&[&MAGIC[..], &VERSION.to_le_bytes()].concat())?;
        let (mut magic, mut version) = ([0; 8], [0; 4]);
        self.0.read_exact(&mut magic).and_then(|()| self.0.read_exact(&mut version))?;
        let cause = match (magic, u32::from_le_bytes(version)) {
            (MAGIC, VERSION) => return Ok(()),
            (MAGIC, theirs) => format!("it has protocol {theirs}, and this release has {VERSION}"),
            _ => "it is not a store".into(),
        };
        Err(io::Error::new(ErrorKind::Unsupported, cause))
    }

    pub(crate) fn send(&mut self, message: &impl BorshSerialize) -> io::Result<()> {
        let mut bytes = vec![0; 4];
        message.serialize(&mut bytes)?;
        let length = check_length(bytes.len() - 4)?;
        bytes[..4].copy_from_slice(&length.to_le_bytes());
        self.stream().write_all(&bytes)
    }

    pub(crate) fn receive<T: BorshDeserialize>(&mut self) -> io::Result<T> {
        let mut length = [0; 4];
        self.0.read_exact(&mut length)?;
        let length = check_length(u32::from_le_bytes(length) as usize)?;
        let mut bytes = Vec::with_capacity(READ_BYTES.min(length as usize));
        (&mut self.0).take(length.into()).read_to_end(&mut bytes)?;
        borsh::from_slice(&bytes)
    }

    /// Waits until there is something to receive, or the other side has gone. `false` is a timeout.
    pub(crate) fn wait(&self, timeout: Duration) -> bool {
        wait_for(self.stream(), timeout)
    }
}

/// Waits until a socket is readable, or has been shut down. Returns false on a timeout.
pub(crate) fn wait_for(socket: &impl AsFd, timeout: Duration) -> bool {
    let mut wanted = [rustix::event::PollFd::new(socket, rustix::event::PollFlags::IN)];
    let timeout = timeout.try_into().ok();
    rustix::io::retry_on_intr(|| rustix::event::poll(&mut wanted, timeout.as_ref())) != Ok(0)
}

fn check_length(bytes: usize) -> io::Result<u32> {
    let cause = || io::Error::new(ErrorKind::InvalidInput, "the message is too long");
    (bytes <= MESSAGE_BYTES_MAX).then_some(bytes as u32).ok_or_else(cause)
}
