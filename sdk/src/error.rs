//! The error type of all of Tutti. Its code survives the ABI boundary.

use std::{fmt, io};

/// The result of every fallible call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The kind of an [`Error`]. The numbers are stable; 0 means success wherever they are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(u32)]
pub enum Code {
    /// The input is wrong, and repeating the call cannot help.
    InvalidArgument = 1,
    /// A range ends past its object or memory.
    OutOfRange = 2,
    /// The thing named does not exist, or no longer does.
    NotFound = 3,
    /// This backend, build or machine cannot do that.
    Unsupported = 4,
    /// Something needed is absent or stopped; it may come back.
    NotReady = 5,
    /// The thing is in use; retry when that use ends.
    Busy = 6,
    /// Space, memory, descriptors or queue room ran out.
    ResourceExhausted = 7,
    /// The time allowed has passed.
    Timeout = 8,
    /// A drive, the kernel or a GPU failed.
    DeviceError = 9,
    /// Stored bytes are missing or damaged.
    DataLoss = 10,
    /// A bug, such as a panic in a plugin.
    Internal = 11,
    /// The name to be created is taken.
    AlreadyExists = 12,
    /// This user may not do that, or the file, mount or backend is read-only.
    PermissionDenied = 13,
}

const CODES: [(Code, &str); 13] = [
    (Code::InvalidArgument, "INVALID_ARGUMENT"),
    (Code::OutOfRange, "OUT_OF_RANGE"),
    (Code::NotFound, "NOT_FOUND"),
    (Code::Unsupported, "UNSUPPORTED"),
    (Code::NotReady, "NOT_READY"),
    (Code::Busy, "BUSY"),
    (Code::ResourceExhausted, "RESOURCE_EXHAUSTED"),
    (Code::Timeout, "TIMEOUT"),
    (Code::DeviceError, "DEVICE_ERROR"),
    (Code::DataLoss, "DATA_LOSS"),
    (Code::Internal, "INTERNAL"),
    (Code::AlreadyExists, "ALREADY_EXISTS"),
    (Code::PermissionDenied, "PERMISSION_DENIED"),
];

impl Code {
    /// The code with this number, or `None` for 0 and for numbers newer than this SDK.
    pub fn from_number(number: u32) -> Option<Self> {
        CODES.get(number.checked_sub(1)? as usize).map(|&(code, _)| code)
    }

    /// The conventional name, such as `NOT_FOUND`.
    pub fn name(self) -> &'static str {
        CODES[self as usize - 1].1
    }

    /// An error of this kind. Say what failed, why, and what the user can do about it.
    pub fn error(self, message: impl Into<String>) -> Error {
        Error(Box::new((self, message.into())))
    }
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// A [`Code`] and a message that gives the place, the cause and the remedy.
///
/// Make one with [`Code::error`]. It is one pointer wide, so a result per request is cheap.
#[derive(Clone, PartialEq, Eq)]
pub struct Error(Box<(Code, String)>);

impl Error {
    /// Describes a failed system call, as in `Error::io("cannot open a.bin", &error)`.
    pub fn io(action: impl fmt::Display, error: &io::Error) -> Self {
        let (code, remedy) = classify(error);
        code.error(format!("{action}: {error}; {remedy}"))
    }

    /// The kind of failure.
    pub fn code(&self) -> Code {
        self.0.0
    }

    /// The text, without the code.
    pub fn message(&self) -> &str {
        &self.0.1
    }

    /// Whether storage space ran out. Running out of memory, descriptors or threads has the same
    /// code, and is recognised by the remedy that [`Error::io`] puts in the message.
    #[doc(hidden)]
    pub fn is_out_of_space(&self) -> bool {
        let remedies = [MORE_DESCRIPTORS, MORE_THREADS, MORE_MEMORY];
        self.code() == Code::ResourceExhausted
            && !remedies.iter().any(|remedy| self.message().contains(remedy))
    }

    /// Puts `place` in front of the message and keeps the code.
    #[must_use]
    pub fn context(self, place: impl fmt::Display) -> Self {
        self.code().error(format!("{place}: {}", self.message()))
    }
}

const MORE_DESCRIPTORS: &str = "raise the descriptor limit (`ulimit -n`)";
const MORE_THREADS: &str = "raise the limit on threads (`ulimit -u`)";
const MORE_MEMORY: &str = "free some memory or ask for less";

/// The code and the remedy for a system error. `ErrorKind` has no stable name for some errnos.
fn classify(error: &io::Error) -> (Code, &'static str) {
    use io::ErrorKind::*;
    use libc::{ECANCELED, ELOOP, EMFILE, ENFILE};
    match (error.kind(), error.raw_os_error()) {
        (_, Some(ENFILE | EMFILE)) => (Code::ResourceExhausted, MORE_DESCRIPTORS),
        // io_uring reports this when it cannot start a worker thread.
        (_, Some(ECANCELED)) => (Code::ResourceExhausted, MORE_THREADS),
        (NotFound, _) => (Code::NotFound, "check the name"),
        (AlreadyExists, _) => (Code::AlreadyExists, "remove it first or choose another name"),
        (PermissionDenied, _) => (Code::PermissionDenied, "check its owner and permissions"),
        (ReadOnlyFilesystem, _) => (
            Code::PermissionDenied,
            "mount the filesystem read-write, and if it was, look for a fault in `dmesg`",
        ),
        (IsADirectory | NotADirectory | DirectoryNotEmpty | InvalidFilename | InvalidInput, _)
        | (_, Some(ELOOP)) => (Code::InvalidArgument, "check the name"),
        (StorageFull | QuotaExceeded | FileTooLarge, _) => {
            (Code::ResourceExhausted, "free some space or ask for less")
        }
        (OutOfMemory, _) => (Code::ResourceExhausted, MORE_MEMORY),
        (ResourceBusy | ExecutableFileBusy | WouldBlock, _) => (Code::Busy, "retry later"),
        (TimedOut, _) => (Code::Timeout, "check the device and retry"),
        (Unsupported, _) => (Code::Unsupported, "use a kernel and filesystem that support it"),
        (UnexpectedEof, _) => (Code::DataLoss, "restore the data or store it again"),
        _ => (Code::DeviceError, "check the device and the kernel log (`dmesg`)"),
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::io("I/O failed", &error)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} [{}]", self.message(), self.code())
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_round_trip() {
        for (code, name) in CODES {
            assert_eq!(Code::from_number(code as u32), Some(code));
            assert_eq!(code.name(), name);
        }
        assert_eq!(Code::from_number(0), None);
        assert_eq!(Code::from_number(14), None);
    }

    #[test]
    fn permission_and_read_only_faults_have_their_own_kind() {
        let (eperm, eacces, erofs) = (1, 13, 30);
        for number in [eperm, eacces, erofs] {
            let error = Error::from(io::Error::from_raw_os_error(number));
            assert_eq!(error.code(), Code::PermissionDenied, "{error}");
        }
    }

    #[test]
    fn system_errors_get_a_kind_and_a_remedy() {
        let error = Error::io("cannot open a", &io::Error::from_raw_os_error(24));
        assert_eq!(error.code(), Code::ResourceExhausted);
        assert!(error.message().starts_with("cannot open a: "), "{error}");
        assert!(error.message().ends_with("(`ulimit -n`)"), "{error}");
    }
}
