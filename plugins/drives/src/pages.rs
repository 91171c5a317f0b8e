//! Private memory for direct I/O.

use std::ops::{Deref, DerefMut};

use memmap2::{Advice, MmapMut};
use tutti_sdk::{Error, Result};

pub(crate) const HUGE_PAGE_BYTES: usize = 2 << 20;

/// Page-aligned scratch memory. The default is empty.
#[derive(Default)]
pub struct Pages(Option<MmapMut>);

impl Pages {
    /// A zeroed buffer of at least `bytes`.
    pub fn new(bytes: usize) -> Result<Self> {
        let pages = MmapMut::map_anon(bytes.next_power_of_two())
            .map_err(|error| Error::io("cannot allocate an I/O buffer", &error))?;
        if bytes >= HUGE_PAGE_BYTES / 2 {
            // Small pages work too, but make longer scatter lists for the drive.
            let _ = pages.advise(Advice::HugePage);
        }
        Ok(Self(Some(pages)))
    }

    /// Grows the buffer to at least `bytes`. Growing loses the contents.
    pub fn fit(&mut self, bytes: usize) -> Result<()> {
        if bytes > self.len() {
            *self = Self::new(bytes)?;
        }
        Ok(())
    }
}

impl Deref for Pages {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.0.as_deref().unwrap_or_default()
    }
}

impl DerefMut for Pages {
    fn deref_mut(&mut self) -> &mut [u8] {
        self.0.as_deref_mut().unwrap_or_default()
    }
}
