//! Messages on a Unix socket, whose path may be of any length.
//!
//! Each side starts with [`MAGIC`] and its version, as a little-endian `u32`. A message is then its
//! length, in the same form, and its Borsh encoding.

use std::fs::{self, File};
use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::Duration;

use borsh::{BorshDeserialize, BorshSerialize};
use rustix::fs::{Mode, OFlags};
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{self, AddressFamily, SendFlags, SocketAddrUnix, SocketFlags, SocketType};
use tutti_os::access::{Access, NEW_FILE_MODE};
use tutti_os::fork::PrivateFd;

use super::message::VERSION;

const MAGIC: [u8; 8] = *b"TUTTI-IX";
/// Room for a million keys of 64 bytes.
const MESSAGE_BYTES_MAX: usize = 128 << 20;
/// Most messages arrive in one read of this size.
const READ_BYTES: usize = 32 << 10;

pub(crate) struct Connection(BufReader<Stream>);

/// A forked child closes its copy, or the other side could not see this process end.
pub(crate) struct Socket(PrivateFd);

/// Shared, so that another thread can shut it down and so end a wait for it.
struct Stream(Arc<Socket>);

impl Socket {
    fn new() -> io::Result<Self> {
        let open = || {
            net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)
        };
        PrivateFd::new(|| Ok(open()?)).map(Self)
    }

    pub(crate) fn accept(&self) -> io::Result<Connection> {
        Ok(Connection::new(Self(PrivateFd::adopt(net::accept_with(self, SocketFlags::CLOEXEC)?))))
    }

    /// Ends every wait on it, here and on the other side.
    pub(crate) fn shut_down(&self) {
        let _ = net::shutdown(self, net::Shutdown::Both);
    }

    /// Waits until it is readable, or has been shut down. Returns false on a timeout.
    pub(crate) fn wait(&self, timeout: Duration) -> bool {
        let mut wanted = [rustix::event::PollFd::new(self, rustix::event::PollFlags::IN)];
        let timeout = timeout.try_into().ok();
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut wanted, timeout.as_ref())) != Ok(0)
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Read for Stream {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        Ok(rustix::io::read(&*self.0, bytes)?)
    }
}

impl Write for &Socket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(net::send(self, bytes, SendFlags::NOSIGNAL)?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A socket's address has room for 107 bytes, so a path is reached through a descriptor.
fn short_path(path: &Path) -> io::Result<(File, String)> {
    let file = File::options().read(true).custom_flags(OFlags::PATH.bits() as i32).open(path)?;
    let short = format!("/proc/self/fd/{}", file.as_raw_fd());
    Ok((file, short))
}

/// Listens at `path`, in place of any socket that an earlier owner left.
pub(crate) fn listen(path: &Path) -> io::Result<Socket> {
    let (_directory, short) = short_path(path.parent().unwrap_or(path))?;
    let temporary = format!("{short}/.{:016x}.sock", tutti_os::random().map_err(io::Error::other)?);
    let socket = Socket::new()?;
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
    Ok(socket)
}

impl Connection {
    fn new(socket: Socket) -> Self {
        Self(BufReader::with_capacity(READ_BYTES, Stream(socket.into())))
    }

    pub(crate) fn connect(path: &Path, timeout: Duration) -> io::Result<Self> {
        let (_file, short) = short_path(path)?;
        let mut connection = Self::new(Socket::new()?);
        // This bounds the connect too, which blocks once a stopped owner's backlog is full.
        connection.set_timeout(Some(timeout))?;
        let address = SocketAddrUnix::new(short)?;
        rustix::io::retry_on_intr(|| net::connect(connection.socket(), &address))?;
        connection.greet().map(|()| connection)
    }

    pub(crate) fn socket(&self) -> &Socket {
        &self.0.get_ref().0
    }

    pub(crate) fn downgrade(&self) -> Weak<Socket> {
        Arc::downgrade(&self.0.get_ref().0)
    }

    pub(crate) fn set_timeout(&self, timeout: Option<Duration>) -> io::Result<()> {
        let set = |direction| set_socket_timeout(self.socket(), direction, timeout);
        Ok(set(Timeout::Recv).and(set(Timeout::Send))?)
    }

    pub(crate) fn greet(&mut self) -> io::Result<()> {
        self.socket().write_all(&[&MAGIC[..], &VERSION.to_le_bytes()].concat())?;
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
        self.socket().write_all(&bytes)
    }

    pub(crate) fn receive<T: BorshDeserialize>(&mut self) -> io::Result<T> {
        let mut length = [0; 4];
        self.0.read_exact(&mut length)?;
        let length = check_length(u32::from_le_bytes(length) as usize)?;
        let mut bytes = Vec::with_capacity(READ_BYTES.min(length as usize));
        (&mut self.0).take(length.into()).read_to_end(&mut bytes)?;
        borsh::from_slice(&bytes)
    }
}

fn check_length(bytes: usize) -> io::Result<u32> {
    let cause = || io::Error::new(ErrorKind::InvalidInput, "the message is too long");
    (bytes <= MESSAGE_BYTES_MAX).then_some(bytes as u32).ok_or_else(cause)
}
