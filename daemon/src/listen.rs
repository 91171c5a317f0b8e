//! Binds the daemon's TCP or Unix socket.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::net::{TcpListener, ToSocketAddrs};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use tutti_daemon_protocol::Endpoint;
use tutti_sdk::{Code, Error, Result};

use crate::config::Config;

/// The room in `sockaddr_un`, less the closing NUL.
const SOCKET_PATH_BYTES_MAX: usize = 107;

pub(crate) enum Socket {
    Tcp(TcpListener),
    Unix(UnixListener, SocketFile),
}

/// Removes the file when dropped.
pub(crate) struct SocketFile(PathBuf);

impl Drop for SocketFile {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.0);
    }
}

/// Returns the socket and its endpoint, which has the port that the kernel chose if `config` says 0.
pub(crate) fn bind(config: &Config) -> Result<(Socket, Endpoint)> {
    let bound = match &config.endpoint {
        Endpoint::Tcp(host, port) => tcp(host, *port, config.allow_remote),
        Endpoint::Unix(path) => unix(path).map(|socket| (socket, config.endpoint.clone())),
    };
    bound.map_err(|e| e.context(format!("grpc.endpoint: cannot listen on {}", config.endpoint)))
}

fn failed(error: io::Error) -> Error {
    let (code, remedy) = match error.kind() {
        ErrorKind::AddrInUse => (Code::Busy, "stop the program that has it, or choose another"),
        ErrorKind::PermissionDenied => {
            (Code::PermissionDenied, "choose one that this user may use")
        }
        _ => (Code::InvalidArgument, "check the endpoint"),
    };
    code.error(format!("{error}; {remedy}"))
}

fn tcp(host: &str, port: u16, allow_remote: bool) -> Result<(Socket, Endpoint)> {
    let addresses: Vec<_> = format!("{host}:{port}").to_socket_addrs().map_err(failed)?.collect();
    if !allow_remote && addresses.iter().any(|address| !address.ip().to_canonical().is_loopback()) {
        return Err(Code::InvalidArgument.error(
            "other machines could reach it, and it has no authentication; use 127.0.0.1 or \
             `unix:PATH`, or set `grpc.allow_remote: true`",
        ));
    }
    let socket = TcpListener::bind(&addresses[..]).map_err(failed)?;
    socket.set_nonblocking(true).map_err(failed)?;
    let endpoint = Endpoint::Tcp(host.into(), socket.local_addr().map_err(failed)?.port());
    Ok((Socket::Tcp(socket), endpoint))
}

fn unix(path: &Path) -> Result<Socket> {
    if path.as_os_str().len() > SOCKET_PATH_BYTES_MAX {
        return Err(Code::InvalidArgument.error(format!(
            "a socket's path may have at most {SOCKET_PATH_BYTES_MAX} bytes; choose a shorter one"
        )));
    }
    fs::create_dir_all(path.parent().unwrap_or(path)).map_err(failed)?;
    if let Ok(existing) = fs::symlink_metadata(path) {
        if !existing.file_type().is_socket() {
            return Err(Code::AlreadyExists.error("another kind of file is there; move it away"));
        }
        // A killed daemon leaves its socket behind, with nobody listening.
        if UnixStream::connect(path).is_err_and(|e| e.kind() == ErrorKind::ConnectionRefused) {
            fs::remove_file(path).map_err(failed)?;
        }
    }
    let socket = UnixListener::bind(path).map_err(failed)?;
    let file = SocketFile(path.into());
    // Like a loopback port, the socket is open to all users. Its directory's mode restricts access.
    fs::set_permissions(path, Permissions::from_mode(0o666)).map_err(failed)?;
    socket.set_nonblocking(true).map_err(failed)?;
    Ok(Socket::Unix(socket, file))
}
