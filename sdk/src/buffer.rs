//! The caller's memory, as a plugin sees it.
//!
//! Requests may overlap in memory, so the SDK never makes a Rust reference to these bytes. It only
//! copies them, with functions that the compiler cannot analyse. A race between two requests then
//! leaves unspecified bytes, as it would between two devices, and has no other effect.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::hint::black_box;
use std::io::{self, ErrorKind};
use std::marker::PhantomData;
use std::os::fd::{AsFd, AsRawFd};

use libc::{memmove, memset, pread, pwrite};

/// Which way bytes move.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Direction {
    /// From the object to memory.
    Read,
    /// From memory to the object.
    Write,
}

/// Copies bytes that other threads or devices may be changing.
///
/// # Safety
///
/// Both ranges must be mapped for `length` bytes, and no Rust reference to `to` may be in use.
#[inline]
pub unsafe fn copy_shared(from: *const u8, to: *mut u8, length: usize) {
    let opaque: unsafe extern "C" fn(_, _, _) -> _ = black_box(memmove);
    // SAFETY: the caller vouches for both ranges, and `memmove` allows them to overlap.
    unsafe { opaque(to.cast(), from.cast(), length) };
}

/// A range of host memory that the application registered. Each request uses a part of one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Region {
    /// An id that is never reused in this process. The region stays mapped until
    /// [`DataPath::forget_region`](crate::DataPath::forget_region) is called with it.
    pub id: u64,
    /// The address of the first byte.
    pub address: usize,
    /// The length in bytes.
    pub length: usize,
    /// Whether the region keeps its physical pages while it is mapped. If not, pin them for one
    /// request at most: between requests the application may replace them, as `MADV_DONTNEED` does.
    pub may_pin: bool,
}

/// The memory of a [`Request`](crate::Request), borrowed from it.
pub enum Buffer<'a> {
    /// The request is a read, which must fill this memory.
    Read(Destination<'a>),
    /// The request is a write, which must store this memory.
    Write(Source<'a>),
}

/// A range of memory that stays mapped for `'a`.
struct Span<'a> {
    start: *mut u8,
    length: usize,
    lifetime: PhantomData<&'a ()>,
}

impl Span<'_> {
    #[inline]
    fn at(&self, at: usize, length: usize) -> *mut u8 {
        assert!(
            at <= self.length && length <= self.length - at,
            "{length} bytes at {at} do not fit a buffer of {} bytes",
            self.length
        );
        self.start.wrapping_add(at)
    }

    /// Repeats `call`, which is `pread` or `pwrite`, until the whole span is transferred.
    fn transfer(
        &self,
        offset: u64,
        on_zero_bytes: ErrorKind,
        call: impl Fn(*mut c_void, usize, i64) -> isize,
    ) -> io::Result<()> {
        let mut done = 0;
        while done < self.length {
            let position = offset.saturating_add(done as u64);
            let position = position.try_into().map_err(|_| ErrorKind::InvalidInput)?;
            let left = self.length - done;
            match usize::try_from(call(self.at(done, left).cast(), left, position)) {
                Ok(0) => return Err(on_zero_bytes.into()),
                Ok(moved) => done += moved,
                Err(_) => match io::Error::last_os_error() {
                    error if error.kind() == ErrorKind::Interrupted => {}
                    error => return Err(error),
                },
            }
        }
        Ok(())
    }
}

impl Buffer<'_> {
    /// # Safety
    ///
    /// The range must stay mapped, with no Rust reference that conflicts with the transfer, for the
    /// buffer's lifetime. It must be writable unless `write` is set.
    pub(crate) unsafe fn new(start: *mut u8, length: usize, write: bool) -> Self {
        let span = Span { start, length, lifetime: PhantomData };
        if write { Self::Write(Source(span)) } else { Self::Read(Destination(span)) }
    }
}

/// Memory that a read must fill. It stays on the thread that borrowed it.
///
/// Its methods panic if a range does not fit, like slice indexing.
pub struct Destination<'a>(Span<'a>);

#[allow(clippy::len_without_is_empty, reason = "requests are never empty")]
impl Destination<'_> {
    /// The length in bytes, which is never 0.
    pub fn len(&self) -> usize {
        self.0.length
    }

    /// Copies `bytes` to position `at`.
    pub fn copy_from(&mut self, at: usize, bytes: &[u8]) {
        // SAFETY: a slice is readable for its length.
        unsafe { self.copy_from_raw(at, bytes.as_ptr(), bytes.len()) }
    }

    /// Copies `length` bytes, which other threads may be changing, to position `at`.
    ///
    /// # Safety
    ///
    /// `from` must be mapped for `length` bytes.
    #[inline]
    pub unsafe fn copy_from_raw(&mut self, at: usize, from: *const u8, length: usize) {
        // SAFETY: `at` checks our side, which is lent for writing; the caller vouches for `from`.
        unsafe { copy_shared(from, self.0.at(at, length), length) }
    }

    /// Fills the whole buffer from `offset` of `file`, with no intermediate copy. If the file ends
    /// first, the error is [`ErrorKind::UnexpectedEof`].
    pub fn read_from(&mut self, file: impl AsFd, offset: u64) -> io::Result<()> {
        let file = file.as_fd().as_raw_fd();
        self.0.transfer(offset, ErrorKind::UnexpectedEof, |to, length, offset| {
            // SAFETY: `transfer` passes a part of the span, which is lent for writing.
            unsafe { pread(file, to, length, offset) }
        })
    }

    /// Sets `length` bytes from position `at` to zero.
    pub fn zero(&mut self, at: usize, length: usize) {
        let opaque: unsafe extern "C" fn(_, _, _) -> _ = black_box(memset);
        // SAFETY: `at` checks the range, which is lent for writing.
        unsafe { opaque(self.0.at(at, length).cast(), 0, length) };
    }
}

/// Memory that a write must store. It stays on the thread that borrowed it.
///
/// Its methods panic if a range does not fit, like slice indexing.
pub struct Source<'a>(Span<'a>);

#[allow(clippy::len_without_is_empty, reason = "requests are never empty")]
impl Source<'_> {
    /// The length in bytes, which is never 0.
    pub fn len(&self) -> usize {
        self.0.length
    }

    /// Fills `bytes` from position `at`.
    pub fn copy_to(&self, at: usize, bytes: &mut [u8]) {
        // SAFETY: the slice is exclusively ours and writable for its length.
        unsafe { self.copy_to_raw(at, bytes.as_mut_ptr(), bytes.len()) }
    }

    /// Copies `length` bytes from position `at` to memory that other threads may be using.
    ///
    /// # Safety
    ///
    /// `to` must be writable for `length` bytes, with no Rust reference to them in use.
    #[inline]
    pub unsafe fn copy_to_raw(&self, at: usize, to: *mut u8, length: usize) {
        // SAFETY: `at` checks our side, which is lent for reading; the caller vouches for `to`.
        unsafe { copy_shared(self.0.at(at, length), to, length) }
    }

    /// Writes the whole buffer at `offset` of `file`, with no intermediate copy.
    pub fn write_to(&self, file: impl AsFd, offset: u64) -> io::Result<()> {
        let file = file.as_fd().as_raw_fd();
        self.0.transfer(offset, ErrorKind::WriteZero, |from, length, offset| {
            // SAFETY: `transfer` passes a part of the span, which is lent for reading.
            unsafe { pwrite(file, from, length, offset) }
        })
    }

    /// A copy of all the bytes.
    pub fn to_vec(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.len()];
        self.copy_to(0, &mut bytes);
        bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn span(bytes: &mut [u8]) -> Span<'_> {
        Span { start: bytes.as_mut_ptr(), length: bytes.len(), lifetime: PhantomData }
    }

    #[test]
    fn file_transfers_are_whole_or_fail() {
        let (file, mut bytes) = (tempfile::tempfile().unwrap(), *b"abcd");
        Source(span(&mut bytes)).write_to(&file, 2).unwrap();
        Destination(span(&mut bytes)).read_from(&file, 1).unwrap();
        assert_eq!(&bytes, b"\0abc");
        let mut read = |offset| Destination(span(&mut bytes)).read_from(&file, offset);
        assert_eq!(read(3).unwrap_err().kind(), ErrorKind::UnexpectedEof);
        assert_eq!(read(u64::MAX).unwrap_err().kind(), ErrorKind::InvalidInput);
    }
}
