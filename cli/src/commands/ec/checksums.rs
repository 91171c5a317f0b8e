//! The checksums that parity files carry, so that recovery can tell a damaged, stale or misplaced
//! file even when none is spare.
//!
//! They are in an extended attribute, so that a file's bytes are just what ISA-L would produce. Its
//! value is a version byte of 1, and then the little-endian CRC32C of each of the N+K files.

use std::path::Path;

use crc_fast::{CrcAlgorithm, Digest};
use rustix::fs::{XattrFlags, fgetxattr, fsetxattr, getxattr};
use rustix::io::Errno;
use tutti::{Code, Result};

use super::files::{Input, join_paths};
use crate::atomic_file::AtomicFile;
use crate::failure::cannot_read;

const ATTRIBUTE: &str = "user.tutti.ec";
const VERSION: u8 = 1;
/// The kernel's limit on the size of an extended attribute.
const VALUE_BYTES_MAX: usize = 64 << 10;

/// The running checksum of each file in the stripe.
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

    /// Stores the checksums on a parity file. Parity is valid without them, so failure only warns.
    pub(super) fn attach(&self, to: &AtomicFile) {
        let value = [&[VERSION], self.values().as_flattened()].concat();
        if let Err(errno) = fsetxattr(&to.partial, ATTRIBUTE, &value, XattrFlags::empty()) {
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

/// The checksums that one parity file carries, taken when the stripe was encoded.
pub(super) struct StoredChecksums<'a> {
    path: &'a Path,
    values: Vec<[u8; 4]>,
}

impl<'a> StoredChecksums<'a> {
    pub(super) fn read(input: &Input<'a>, files: usize) -> Result<Option<Self>> {
        let mut buffer = vec![0; VALUE_BYTES_MAX];
        let value = match fgetxattr(&input.file, ATTRIBUTE, &mut buffer[..]) {
            Ok(length) => &buffer[..length],
            Err(Errno::NODATA | Errno::NOTSUP) => return Ok(None),
            Err(errno) => return Err(cannot_read(input.path, errno.into())),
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
        let (name, changed) =
            (self.path.display(), Vec::from_iter(changed.map(|input| input.path)));
        Err(Code::DataLoss.error(match join_paths(&changed).as_str() {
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
