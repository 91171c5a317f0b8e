//! Where a daemon listens, in gRPC's notation.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use tonic::codegen::http::uri::Authority;
use tutti_sdk::{Code, Error, Result};

/// What gRPC assumes for an address with no port.
const PORT_IMPLIED: u16 = 443;

/// A daemon's address: `HOST:PORT`, `unix:PATH` or `unix:///PATH`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Endpoint {
    /// A host name or IP address (IPv6 in brackets), and a port.
    Tcp(String, u16),
    /// A socket file.
    Unix(PathBuf),
}

impl Default for Endpoint {
    fn default() -> Self {
        Self::Tcp("127.0.0.1".into(), 50051)
    }
}

impl FromStr for Endpoint {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        parse(text.trim()).ok_or_else(|| {
            Code::InvalidArgument.error(format!(
                "`{}` is not an endpoint; write `HOST:PORT` or `unix:PATH`",
                text.escape_debug()
            ))
        })
    }
}

fn parse(text: &str) -> Option<Endpoint> {
    if let Some(path) = text.strip_prefix("unix://").or(text.strip_prefix("unix:")) {
        return (!path.is_empty() && !path.contains('\0')).then(|| Endpoint::Unix(path.into()));
    }
    let schemes = ["dns:///", "dns:", "ipv4:", "ipv6:", "http://"];
    let address = schemes.iter().find_map(|scheme| text.strip_prefix(scheme)).unwrap_or(text);
    let authority: Authority = address.parse().ok()?;
    let host = authority.host();
    let port = match address.strip_prefix(host)? {
        "" => PORT_IMPLIED,
        rest => rest.strip_prefix(':')?.parse().ok()?,
    };
    // A number alone is a port with its host forgotten, which a resolver would take for an address.
    (!host.bytes().all(|byte| byte.is_ascii_digit())).then(|| Endpoint::Tcp(host.into(), port))
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(host, port) => write!(f, "{host}:{port}"),
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn grpc_notations_are_read() {
        for (text, plain) in [
            ("127.0.0.1:7", "127.0.0.1:7"),
            (" [::1]:7 ", "[::1]:7"),
            ("dns:///node:7", "node:7"),
            ("ipv4:127.0.0.1:7", "127.0.0.1:7"),
            ("node", "node:443"),
            ("unix:///run/a b.sock", "unix:/run/a b.sock"),
            ("unix:a.sock", "unix:a.sock"),
        ] {
            assert_eq!(text.parse::<Endpoint>().unwrap().to_string(), plain);
        }
    }

    #[test]
    fn other_text_is_refused() {
        for text in
            ["", "7", ":7", "a:", "a:65536", "a:b", "u@a:7", "/run/a", "unix:", "https://a:7"]
        {
            let error = text.parse::<Endpoint>().unwrap_err();
            assert!(error.message().contains("`HOST:PORT` or `unix:PATH`"), "{text}");
        }
    }
}
