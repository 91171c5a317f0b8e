//! One batch's layers, and the records that say which of them are whole.
//!
//! A layer's record is written only after the layer has been flushed. Each has a block of its own,
//! and vouches for the layers before it too, so a damaged record costs one layer at most.

use std::sync::Mutex;

use tutti::{Code, Direction, Error, Memory, MemoryKind, Request, Result, StorageRuntime, Target};
use tutti_cli_common::output::log;
use tutti_porep::Node;

use super::checksum::PageChecksums;
use super::layout::Layout;
use crate::batch::Batch;
use crate::record::{RECORD_BYTES, RecordKind};

/// The first record of a header, which shows that the space is the sealer's.
const OWNER: RecordKind = RecordKind(*b"TUTTISEL");
/// Record N says that layer N is whole.
const WHOLE_LAYER: RecordKind = RecordKind(*b"TUTTILYR");
pub(super) const HEADER_BYTES: usize = 16 * RECORD_BYTES;
/// Layers start at multiples of this, and the first such stretch holds the headers.
pub(super) const ALIGNMENT: u64 = 1 << 20;

/// Where an area's header and its layers start in their object.
#[derive(Clone, Copy)]
pub(super) struct Extent {
    pub(super) header: u64,
    pub(super) layers: u64,
}

/// A header as it was read.
pub(super) struct Header(Vec<u8>);

impl Header {
    /// Fails on an unknown version. One that the backend has lost reads as blank.
    pub(super) fn read(runtime: &StorageRuntime, target: &Target, offset: u64) -> Result<Self> {
        let header = match read_bytes(runtime, target, offset, HEADER_BYTES) {
            Err(error) if error.code() == Code::DataLoss => {
                log("warning", &format!("a batch's layers will be computed again: {error}"));
                Self(vec![0; HEADER_BYTES])
            }
            read => Self(read?),
        };
        for record in header.0.chunks(RECORD_BYTES) {
            let known = OWNER.is_intact(record).and(WHOLE_LAYER.is_intact(record));
            known.map_err(|error| error.context(target.uri()))?;
        }
        Ok(header)
    }

    /// Writes a header with no whole layers.
    pub(super) fn reset(runtime: &StorageRuntime, target: &Target, offset: u64) -> Result<()> {
        let mut bytes = OWNER.encode(&[]);
        bytes.resize(HEADER_BYTES, 0);
        write_durably(runtime, target, offset, &bytes)
    }

    pub(super) fn is_ours(&self) -> bool {
        OWNER.is_intact(&self.0).unwrap_or(false) || self.has_layers()
    }

    /// Whether some batch has a whole layer here.
    pub(super) fn has_layers(&self) -> bool {
        self.0.chunks(RECORD_BYTES).any(|record| WHOLE_LAYER.is_intact(record).unwrap_or(false))
    }

    /// How many of this batch's first layers are whole.
    pub(super) fn whole_layers(&self, batch: &Batch<'_>, extent: Extent) -> u32 {
        let records = self.0.chunks(RECORD_BYTES).skip(1).zip(1..=batch.layout.layers);
        let is_whole =
            |&(record, layer): &_| record == layer_record(&batch.fingerprint, extent, layer);
        records.filter(is_whole).last().map_or(0, |(_, layer)| layer)
    }
}

fn layer_record(fingerprint: &[u8; 32], extent: Extent, layer: u32) -> Vec<u8> {
    WHOLE_LAYER.encode(&[fingerprint, &extent.layers.to_le_bytes(), &layer.to_le_bytes()])
}

pub(super) fn read_bytes(
    runtime: &StorageRuntime,
    target: &Target,
    offset: u64,
    length: usize,
) -> Result<Vec<u8>> {
    let memory = runtime.allocate(length, MemoryKind::Host)?;
    runtime.run(&[Request::read(target, offset, &memory, ..)])?.status()?;
    Ok(memory.bytes()?.to_vec())
}

fn write_durably(
    runtime: &StorageRuntime,
    target: &Target,
    offset: u64,
    bytes: &[u8],
) -> Result<()> {
    let mut memory = runtime.allocate(bytes.len(), MemoryKind::Host)?;
    memory.copy_from(0, bytes)?;
    runtime.run(&[Request::write(target, offset, &memory, ..)])?.status()?;
    target.flush()
}

/// Dropping it keeps its whole layers for another run. If it has none, its object is removed.
pub(crate) struct Area<'a> {
    pub(crate) runtime: &'a StorageRuntime,
    pub(crate) layout: Layout,
    target: Target,
    extent: Extent,
    /// Whether the object was created for it, and is not a raw drive.
    owns_object: bool,
    fingerprint: [u8; 32],
    checksums: PageChecksums,
    records: Mutex<Records>,
}

struct Records {
    whole_layers: u32,
    /// Once damage has been found, no more layers are recorded.
    is_damaged: bool,
}

impl<'a> Area<'a> {
    pub(super) fn open(
        runtime: &'a StorageRuntime,
        target: Target,
        extent: Extent,
        owns_object: bool,
        batch: &Batch<'_>,
    ) -> Result<Self> {
        let whole_layers =
            Header::read(runtime, &target, extent.header)?.whole_layers(batch, extent);
        let (layout, fingerprint) = (batch.layout, batch.fingerprint);
        let checksums = PageChecksums::new(&fingerprint);
        let records = Mutex::new(Records { whole_layers, is_damaged: false });
        let area =
            Self { runtime, layout, target, extent, owns_object, fingerprint, checksums, records };
        area.forget_layers_after(whole_layers)?;
        Ok(area)
    }

    fn records(&self) -> std::sync::MutexGuard<'_, Records> {
        self.records.lock().expect("nothing panics with the lock")
    }

    pub(crate) fn whole_layers(&self) -> u32 {
        self.records().whole_layers
    }

    fn record_offset(&self, layer: u32) -> u64 {
        self.extent.header + u64::from(layer) * RECORD_BYTES as u64
    }

    /// Makes the first `layers` durable, and records that. All their writes must have ended.
    pub(crate) fn commit(&self, layers: u32) -> Result<()> {
        let mut records = self.records();
        if layers <= records.whole_layers || records.is_damaged {
            return Ok(());
        }
        self.target.flush()?;
        let first = records.whole_layers + 1;
        let record = |layer| layer_record(&self.fingerprint, self.extent, layer);
        let bytes: Vec<_> = (first..=layers).flat_map(record).collect();
        write_durably(self.runtime, &self.target, self.record_offset(first), &bytes)?;
        records.whole_layers = layers;
        Ok(())
    }

    fn forget_layers_after(&self, layers: u32) -> Result<()> {
        if layers == 0 {
            return Header::reset(self.runtime, &self.target, self.extent.header);
        }
        let mut bytes = layer_record(&self.fingerprint, self.extent, layers);
        bytes.resize(HEADER_BYTES - layers as usize * RECORD_BYTES, 0);
        write_durably(self.runtime, &self.target, self.record_offset(layers), &bytes)
    }

    /// Gives up the layers, once the batch's sectors are durable.
    pub(crate) fn release(self) -> Result<()> {
        self.records().whole_layers = 0;
        if self.owns_object { Ok(()) } else { self.forget_layers_after(0) }
    }

    /// A transfer between `range` of `memory` and the pages from `position`.
    pub(crate) fn request<'r>(
        &'r self,
        direction: Direction,
        position: u64,
        memory: &'r Memory,
        range: std::ops::Range<usize>,
    ) -> Request<'r> {
        let offset = self.extent.layers + self.layout.bytes(position);
        Request::new(direction, &self.target, offset, memory, range)
    }

    /// Checksums the whole pages that start at `position`, before they are written.
    pub(crate) fn stamp(&self, position: u64, labels: &mut [Node]) {
        let first = position / self.layout.page_positions();
        for (page, labels) in (first..).zip(labels.chunks_mut(self.layout.page_labels())) {
            self.checksums.stamp(page, labels);
        }
    }

    /// Checks the CRC32C of the page at `position`.
    #[inline]
    pub(crate) fn verify(&self, position: u64, crc: Option<u32>) -> Result<()> {
        if crc == Some(self.expected_crc(position)) { Ok(()) } else { Err(self.bad_page(position)) }
    }

    #[inline]
    fn expected_crc(&self, position: u64) -> u32 {
        self.checksums.expected(position >> self.layout.page_positions().ilog2())
    }

    /// Reads the page again, since a fault on its way from the drive is no reason to give up layers.
    #[cold]
    fn bad_page(&self, position: u64) -> Error {
        let offset = self.extent.layers + self.layout.bytes(position);
        let error = match read_bytes(self.runtime, &self.target, offset, self.layout.page_bytes()) {
            Ok(bytes) if crc_fast::crc32_iscsi(&bytes) == self.expected_crc(position) => Code::DeviceError
                .error("a page was wrong in one read, and right in the next; test the drives and the memory, and run this again to resume"),
            _ => Code::DataLoss.error("a page fails its checksum"),
        };
        self.read_failed(position, &error)
    }

    /// The error for a failed read. If a layer is damaged, the next run computes it again.
    #[cold]
    pub(crate) fn read_failed(&self, position: u64, error: &Error) -> Error {
        let (layer, node) = (self.layout.layer_of(position), position % self.layout.nodes);
        let place = format!("cannot read node {node} of layer {layer} from {}", self.target.uri());
        // After any other failure the drive may come back, with its layers.
        if error.code() != Code::DataLoss {
            return error.clone().context(place);
        }
        let mut records = self.records();
        *records = Records { whole_layers: records.whole_layers.min(layer - 1), is_damaged: true };
        // If this fails, the next run finds the same damage, and tries again.
        let _ = self.forget_layers_after(records.whole_layers);
        Code::DataLoss.error(format!(
            "{place}: {}; check the drives, and run this again to resume from layer {}",
            error.message(),
            records.whole_layers + 1
        ))
    }
}

impl Drop for Area<'_> {
    fn drop(&mut self) {
        if self.owns_object && self.whole_layers() == 0 {
            // If this fails, the next run removes the object, or names it in a warning.
            let _ = self.runtime.remove(self.target.uri());
        }
    }
}
