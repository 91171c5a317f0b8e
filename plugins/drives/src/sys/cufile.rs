//! Bindings to NVIDIA's cuFile library, which is loaded only when a config asks for it.
//!
//! Memory from CUDA is never freed here, because freeing it waits for every kernel on the GPU.
#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::ffi::{c_int, c_void};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::sync::atomic::AtomicIsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use cudarc::driver::sys;
use rustix_futex_sync::Mutex;
use tutti_sdk::{Code, Direction, Error, Result};

use crate::config::OR_AUTO;

/// Numbers from here up are cuFile's own, and those below are the system's.
const FIRST_OWN_ERROR: u32 = 5000;
const HANDLE_TYPE_FD: c_int = 1;
/// How much cuFile moves in one step on a stream that has been prepared.
const STEP_BYTES: usize = 1 << 20;

#[repr(C)]
struct Status {
    error: c_int,
    cuda_error: c_int,
}

#[repr(C)]
struct Descriptor {
    kind: c_int,
    /// A union of an `int` and a pointer, which is little-endian wherever CUDA runs.
    fd: usize,
    operations: usize,
}

type Start = unsafe extern "C" fn(
    usize,
    usize,
    *const usize,
    *const i64,
    *const i64,
    *mut isize,
    *mut c_void,
) -> Status;

pub(crate) struct Library {
    open_driver: unsafe extern "C" fn() -> Status,
    register: unsafe extern "C" fn(*mut usize, *const Descriptor) -> Status,
    deregister: unsafe extern "C" fn(usize),
    register_stream: unsafe extern "C" fn(*mut c_void, u32) -> Status,
    streams: Mutex<BTreeSet<usize>>,
    read: Start,
    write: Start,
    opened: OnceLock<Result<()>>,
    _code: libloading::Library,
}

/// A descriptor's registration with cuFile. It must be dropped before the descriptor closes.
pub(crate) struct Registered(&'static Library, usize);

/// A transfer's arguments and result, which cuFile accesses when the stream reaches it.
pub(crate) struct Arguments {
    pub(crate) length: usize,
    offset: i64,
    address_offset: i64,
    moved: PinnedCount,
}

impl Arguments {
    /// They are boxed, as cuFile keeps their address.
    ///
    /// # Safety
    ///
    /// The current context must last as long as the process.
    pub(crate) unsafe fn new(offset: u64, length: usize) -> Result<Box<Self>> {
        // SAFETY: the caller makes the same promise.
        let moved = unsafe { PinnedCount::new() }?;
        Ok(Box::new(Self { length, offset: offset as i64, address_offset: 0, moved }))
    }

    /// The bytes that the transfer moved, once it has ended.
    pub(crate) fn moved(&self) -> Result<usize> {
        let moved = self.moved.0.load(Acquire);
        usize::try_from(moved).map_err(|_| error("cuFile failed", moved.unsigned_abs() as u32))
    }
}

fn error(action: &str, number: u32) -> Error {
    // cuFile reports most failed system calls as -1, with `errno` on a thread of its own.
    if (2..FIRST_OWN_ERROR).contains(&number) {
        return Error::io(action, &io::Error::from_raw_os_error(number as i32));
    }
    Code::DeviceError
        .error(format!("{action}: error {number}; see cufile.log and `gdscheck -p`, {OR_AUTO}"))
}

fn check(action: &str, status: Status) -> Result<()> {
    if status.error == 0 { Ok(()) } else { Err(error(action, status.error.unsigned_abs())) }
}

impl Library {
    pub(crate) fn get() -> Result<&'static Self> {
        static LIBRARY: OnceLock<Result<Library, String>> = OnceLock::new();
        let describe = |error: libloading::Error| {
            std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string)
        };
        LIBRARY.get_or_init(|| Self::load().map_err(describe)).as_ref().map_err(|cause| {
            Code::Unsupported.error(format!(
                "cuFile is unavailable: {cause}; install libcufile from CUDA 12.2 or later, {OR_AUTO}"
            ))
        })
    }

    fn load() -> Result<Self, libloading::Error> {
        // SAFETY: this is NVIDIA's library, whose initializers are sound. The types are those of
        // `cufile.h`, and the code stays loaded beside the pointers.
        unsafe {
            let code = libloading::Library::new("libcufile.so.0")?;
            Ok(Self {
                open_driver: *code.get("cuFileDriverOpen")?,
                register: *code.get("cuFileHandleRegister")?,
                deregister: *code.get("cuFileHandleDeregister")?,
                register_stream: *code.get("cuFileStreamRegister")?,
                streams: Mutex::default(),
                read: *code.get("cuFileReadAsync")?,
                write: *code.get("cuFileWriteAsync")?,
                opened: OnceLock::new(),
                _code: code,
            })
        }
    }

    /// The first call starts cuFile's driver, so a CUDA context must be current.
    pub(crate) fn register(&'static self, fd: BorrowedFd<'_>) -> Result<Registered> {
        // SAFETY: the call has no arguments, and cuFile counts opens, so its other users are safe.
        let open = || check("cannot start cuFile", unsafe { (self.open_driver)() });
        self.opened.get_or_init(open).clone()?;
        let descriptor =
            Descriptor { kind: HANDLE_TYPE_FD, fd: fd.as_raw_fd() as usize, operations: 0 };
        let mut handle = 0;
        // SAFETY: both pointers are valid for the call.
        check("cuFile refuses the file", unsafe { (self.register)(&mut handle, &descriptor) })?;
        Ok(Registered(self, handle))
    }
}

impl Registered {
    /// # Safety
    ///
    /// `stream` must last as long as the process, as cuFile uses it on exit, and so must its context,
    /// which is current. `self`, `arguments` and the device memory at `address` must stay until the
    /// stream has passed what this puts on it, even if it fails. No other thread may be using it.
    pub(crate) unsafe fn start(
        &self,
        direction: Direction,
        address: usize,
        arguments: &Arguments,
        stream: *mut c_void,
    ) -> Result<()> {
        let is_new = self.0.streams.lock().insert(stream as usize);
        // SAFETY: the caller makes the same promises.
        unsafe {
            if is_new {
                self.prepare_stream(stream)?;
            }
            self.transfer(direction, address, arguments, stream)
        }
    }

    /// Registers a stream for good. That is meant to be optional, but without it cuFile 1.15 fails
    /// transfers and corrupts the heap when they end as fast as they are started.
    ///
    /// The stream keeps a bounce buffer of the size of its first transfer, however small, and
    /// splits later ones to fit. So this also starts a read of `STEP_BYTES`, whose result is
    /// ignored.
    ///
    /// # Safety
    ///
    /// As for `start`.
    unsafe fn prepare_stream(&self, stream: *mut c_void) -> Result<()> {
        // SAFETY: the caller vouches for the stream, its context and `self`. The memory and the
        // arguments are never freed. Another plugin may have registered the stream.
        unsafe {
            (self.0.register_stream)(stream, 0);
            let mut scratch = 0;
            if sys::cuMemAlloc_v2(&mut scratch, STEP_BYTES).result().is_err() {
                tracing::warn!(
                    "the GPU is full, so cuFile may move small steps; leave it 1 MiB a stream"
                );
                return Ok(());
            }
            let arguments = Box::leak(Arguments::new(0, STEP_BYTES)?);
            self.transfer(Direction::Read, scratch as usize, arguments, stream)
        }
    }

    /// # Safety
    ///
    /// As for `start`.
    unsafe fn transfer(
        &self,
        direction: Direction,
        address: usize,
        arguments: &Arguments,
        stream: *mut c_void,
    ) -> Result<()> {
        let start = if direction == Direction::Read { self.0.read } else { self.0.write };
        let Arguments { length, offset, address_offset, moved } = arguments;
        // SAFETY: the caller keeps all of it valid, and cuFile writes only `moved`.
        let status = unsafe {
            start(self.1, address, length, offset, address_offset, moved.0.as_ptr(), stream)
        };
        check("cuFile cannot start a transfer", status)
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, and no transfer uses it.
        unsafe { (self.0.deregister)(self.1) }
    }
}

const COUNTS_AT_ONCE: usize = 8192;

static SPARE_COUNTS: Mutex<Vec<&'static AtomicIsize>> = Mutex::new(Vec::new());

/// The word where cuFile reports the bytes moved. For a write, NVIDIA asks that it be pinned.
struct PinnedCount(&'static AtomicIsize);

impl PinnedCount {
    /// # Safety
    ///
    /// The current context must last as long as the process.
    unsafe fn new() -> Result<Self> {
        let mut spare = SPARE_COUNTS.lock();
        loop {
            if let Some(count) = spare.pop() {
                count.store(0, Relaxed);
                return Ok(Self(count));
            }
            let (mut start, bytes) = (null_mut(), COUNTS_AT_ONCE * size_of::<AtomicIsize>());
            let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
            // SAFETY: the call writes only `start`, which is a local.
            unsafe { sys::cuMemHostAlloc(&mut start, bytes, flags) }.result().map_err(|error| {
                Code::ResourceExhausted.error(format!(
                    "cannot pin {bytes} bytes for cuFile: {:?}; free some memory, {OR_AUTO}",
                    error.0
                ))
            })?;
            // SAFETY: the allocation is aligned to a page, is zeroed here, and goes only with the
            // context.
            spare.extend(unsafe {
                start.cast::<u8>().write_bytes(0, bytes);
                std::slice::from_raw_parts(start.cast::<AtomicIsize>(), COUNTS_AT_ONCE)
            });
        }
    }
}

impl Drop for PinnedCount {
    fn drop(&mut self) {
        SPARE_COUNTS.lock().push(self.0);
    }
}
