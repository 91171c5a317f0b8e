//! Small things that are read and written whole: records, and labels on files.

use std::io;
use std::sync::Arc;

use rustix::fs::{XattrFlags, fgetxattr, fsetxattr};
use rustix::io::{Errno, pread, pwrite, retry_on_intr};
use tutti_sdk::Result;

use super::File;

const LABEL: &str = "user.tutti.label";
const LABEL_BYTES_MAX: usize = 256;

impl File {
    /// Reads a [buffered](super::Caching::Buffered) file from its start, until it or `into` ends.
    pub fn read_record<'a>(self: &Arc<Self>, into: &'a mut [u8]) -> Result<&'a [u8]> {
        let (handle, mut filled) = (self.handle()?, 0);
        while filled < into.len() {
            match retry_on_intr(|| pread(&handle, &mut into[filled..], filled as u64)) {
                Ok(0) => break,
                Ok(read) => filled += read,
                Err(error) => return Err(self.error("read", error)),
            }
        }
        Ok(&into[..filled])
    }

    /// Writes the start of a [buffered](super::Caching::Buffered) file.
    pub fn write_record(self: &Arc<Self>, bytes: &[u8]) -> Result<()> {
        self.expect_writable()?;
        let (handle, mut stored) = (self.handle()?, 0);
        while stored < bytes.len() {
            match retry_on_intr(|| pwrite(&handle, &bytes[stored..], stored as u64)) {
                Ok(0) => return Err(self.error("write", io::ErrorKind::WriteZero)),
                Ok(written) => stored += written,
                Err(error) => return Err(self.error("write", error)),
            }
        }
        Ok(())
    }

    /// Marks the file with up to 256 bytes, in the extended attribute `user.tutti.label`, if its
    /// filesystem has those.
    pub fn set_label(self: &Arc<Self>, label: &[u8]) -> Result<()> {
        match fsetxattr(self.handle()?, LABEL, label, XattrFlags::empty()) {
            Err(Errno::OPNOTSUPP) => Ok(()),
            result => result.map_err(|error| self.error("label", error)),
        }
    }

    /// The label, which most ways of copying a file leave empty. `None` if the filesystem has none.
    pub fn label(self: &Arc<Self>) -> Result<Option<Vec<u8>>> {
        let mut label = [0; LABEL_BYTES_MAX];
        match fgetxattr(self.handle()?, LABEL, &mut label[..]) {
            Ok(length) => Ok(Some(label[..length].to_vec())),
            Err(Errno::NODATA) => Ok(Some(Vec::new())),
            Err(Errno::OPNOTSUPP) => Ok(None),
            Err(error) => Err(self.error("read the label of", error)),
        }
    }
}
