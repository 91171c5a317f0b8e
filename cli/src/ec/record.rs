//! The checksums that parity files carry, so that recovery can tell a damaged, stale or misplaced
//! file even when none is spare.
//!
//! They are in an extended attribute, which leaves a file's bytes those that ISA-L would give. Its
//! value is the version, the byte 1, and then the little-endian CRC32C of each of the N+K files.

use std::path::Path;

use crc_fast::{CrcAlgorithm, Digest};
use rustix::fs::{XattrFlags, fgetxattr, fsetxattr, getxattr};
use rustix::io::Errno;
use tutti::{Code, Result};

use super::files::{self, Input, Output};

const ATTRIBUTE: &str = "user.tutti.ec";
const VERSION: u8 = 1;
/// The kernel's limit on any attribute.
const VALUE_BYTES_MAX: usize = 64 << 10;

/// Of each file, as far as it has been read or written.
pub(super) struct Checksums(Vec<Digest>);

impl Checksums {
    pub(super) fn new(files: usize) -> Self {
        Self(vec![Digest::new(CrcAlgorithm::Crc32Iscsi); files])
    }

    pub(super) fn add(&mut self, index: usize, bytes: &[u8]) {
        self.0[index].update(bytes);
    }

    fn values(&self) -> Vec<[u8; 4]> {
        self.0.iter().map(|digest| (digest.finalize() as u32).to_le_bytes()).collect()
    }

    /// The parity is right without them, so a filesystem that has no attributes only gets a warning.
    pub(super) fn attach(&self, to: &Output) {
        let value = [&[VERSION], self.values().as_flattened()].concat();
        if let Err(errno) = fsetxattr(to.file(), ATTRIBUTE, &value, XattrFlags::empty()) {
            let name = to.path.display();
            tracing::warn!("{name} has no checksums for `ec recover` to check with: {errno}");
        }
    }
}

/// Whether a file has the size of a block, and lacks the checksums that a parity file would have.
pub(super) fn looks_like_data(path: &Path, block_bytes: u64) -> bool {
    path.metadata().is_ok_and(|file| file.len() == block_bytes && block_bytes > 0)
        && getxattr(path, ATTRIBUTE, &mut [0_u8; 0]) == Err(Errno::NODATA)
}

/// What one parity file says that the files held when it was made.
pub(super) struct Record<'a> {
    path: &'a Path,
    values: Vec<[u8; 4]>,
}

impl<'a> Record<'a> {
    pub(super) fn read(input: &Input<'a>, files: usize) -> Result<Option<Self>> {
        let mut buffer = vec![0; VALUE_BYTES_MAX];
        let value = match fgetxattr(&input.file, ATTRIBUTE, &mut buffer[..]) {
            Ok(length) => &buffer[..length],
            Err(Errno::NODATA | Errno::NOTSUP) => return Ok(None),
            Err(errno) => return Err(files::unreadable(input.path, errno.into())),
        };
        let name = input.path.display();
        match value.split_first().map(|(&version, rest)| (version, rest.as_chunks())) {
            Some((VERSION, (values, []))) if values.len() == files => {
                Ok(Some(Self { path: input.path, values: values.to_vec() }))
            }
            Some((VERSION, (values, []))) => Err(Code::InvalidArgument.error(format!(
                "{name} was encoded as one of {} files, not of {files}; give the same -n and -k",
                values.len()
            ))),
            _ => Err(Code::Unsupported.error(format!(
                "{name} has checksums in an unknown format; use the tutti that wrote it, or remove \
                 its attribute {ATTRIBUTE}"
            ))),
        }
    }

    pub(super) fn check(&self, found: &Checksums, inputs: &[Input]) -> Result<()> {
        let found = found.values();
        if found == self.values {
            return Ok(());
        }
        let changed = inputs.iter().filter(|input| found[input.index] != self.values[input.index]);
        let name = self.path.display();
        Err(Code::DataLoss.error(match files::names(changed.map(|input| input.path)).as_str() {
            "" => format!(
                "the result does not match the checksums in {name}, so nothing was written; give \
                 the -n, -k and --matrix that encoded it"
            ),
            changed => format!(
                "the checksums in {name} do not match {changed}, so nothing was written; give the \
                 files in the order that they were encoded in, and move damaged or stale ones away"
            ),
        }))
    }
}
