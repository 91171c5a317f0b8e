//! Writes whole objects: with one PUT, or as a multipart upload that is aborted if it fails.

use std::sync::Arc;
use std::time::Duration;

use object_store::multipart::{MultipartStore, PartId};
use object_store::{MultipartId, ObjectStoreExt, PutPayload};
use tokio::task::JoinSet;
use tutti_sdk::{Code, ObjectSource, Result};

use crate::client::Object;
use crate::fault::Fault;
use crate::watchdog::Allowance;

/// The most that `write_object` sends with one PUT.
const PUT_BYTES_MAX: usize = 64 << 20;
const PART_BYTES_MIN: usize = 8 << 20;
/// S3's own limits.
const PART_BYTES_MAX: usize = 5 << 30;
const PARTS_MAX: usize = 10_000;
/// A stream's parts double in size after each this many, so that any object fits in `PARTS_MAX`.
const PARTS_PER_DOUBLING: usize = 1000;
const PARTS_IN_FLIGHT: usize = 8;
/// How much longer the server may take to join the parts, for each of them.
const COMPLETION_TIME_PER_PART: Duration = Duration::from_millis(50);
const COMPLETION_TIME_MAX: Duration = Duration::from_mins(10);

pub(crate) fn write(object: Object, mut bytes: &[u8]) -> Result<()> {
    if bytes.len() <= PUT_BYTES_MAX {
        // A connection may outlive a request that timed out, so it cannot borrow the caller's bytes.
        return put(&object, bytes.to_vec());
    }
    write_from(object, Some(bytes.len() as u64), &mut |into| {
        let piece = bytes.split_off(..into.len().min(bytes.len())).unwrap_or_default();
        into[..piece.len()].copy_from_slice(piece);
        Ok(piece.len())
    })
}

pub(crate) fn write_from(
    object: Object,
    size: Option<u64>,
    source: &mut ObjectSource<'_>,
) -> Result<()> {
    let first = read_part(source, part_bytes(size, 0))?;
    if first.len() < part_bytes(size, 0) {
        return put(&object, first);
    }
    let (client, timeout) = (object.client.clone(), object.client.config.timeout());
    let create = async { Ok(object.bucket.create_multipart(&object.key).await?) };
    let id = object.block_on(object.request(client.brief(timeout), create))?;
    let upload = Arc::new(Upload { object, id });
    upload
        .send_parts(first, size, source)
        .and_then(|parts| upload.complete(parts))
        .inspect_err(|_| upload.abort())
}

fn put(object: &Object, bytes: Vec<u8>) -> Result<()> {
    let allowance = object.client.allowance(bytes.len(), 1);
    let payload = PutPayload::from(bytes);
    let put = || async { Ok(object.bucket.put(&object.key, payload.clone()).await.map(drop)?) };
    object.block_on(object.client.with_second_attempt(|| object.request(allowance, put())))
}

/// The size of part number `index`, counting from 0, of an object whose `size` may be unknown.
fn part_bytes(size: Option<u64>, index: usize) -> usize {
    let bytes = match size {
        Some(size) => size.div_ceil(PARTS_MAX as u64) as usize,
        None => PART_BYTES_MIN << (index / PARTS_PER_DOUBLING),
    };
    bytes.clamp(PART_BYTES_MIN, PART_BYTES_MAX)
}

/// The next `length` bytes, or fewer if the source has ended.
fn read_part(source: &mut ObjectSource<'_>, length: usize) -> Result<Vec<u8>> {
    let (mut part, mut filled) = (vec![0; length], 0);
    while filled < length {
        match source(&mut part[filled..])? {
            0 => break,
            read => filled += read,
        }
    }
    part.truncate(filled);
    Ok(part)
}

struct Upload {
    object: Object,
    id: MultipartId,
}

impl Upload {
    /// Reads each part on this thread while earlier ones are sent. A failure cancels those in flight.
    fn send_parts(
        self: &Arc<Self>,
        mut part: Vec<u8>,
        size: Option<u64>,
        source: &mut ObjectSource<'_>,
    ) -> Result<Vec<PartId>> {
        let (mut in_flight, mut sent) = (JoinSet::new(), Vec::new());
        let mut wait_until = |in_flight: &mut JoinSet<_>, most: usize| -> Result<()> {
            while in_flight.len() > most
                && let Some(joined) = self.object.client.block_on(in_flight.join_next())
            {
                let panicked = |error| Code::Internal.error(format!("cannot send a part: {error}"));
                let result: Result<_, Fault> = joined.map_err(panicked)?;
                sent.push(result.map_err(|fault| fault.into_error(&self.object.client.server))?);
            }
            Ok(())
        };
        let mut index = 0;
        while !part.is_empty() {
            if index == PARTS_MAX {
                let cause =
                    "the object is larger than S3 allows, or than its stated size; split it";
                return Err(Code::OutOfRange.error(cause));
            }
            let is_last = part.len() < part_bytes(size, index);
            wait_until(&mut in_flight, PARTS_IN_FLIGHT - 1)?;
            in_flight
                .spawn_on(self.clone().send_part(index, part.into()), &self.object.client.threads);
            index += 1;
            part = if is_last { Vec::new() } else { read_part(source, part_bytes(size, index))? };
        }
        wait_until(&mut in_flight, 0)?;
        sent.sort_unstable_by_key(|&(index, _)| index);
        Ok(sent.into_iter().map(|(_, part)| part).collect())
    }

    async fn send_part(
        self: Arc<Self>,
        index: usize,
        bytes: PutPayload,
    ) -> Result<(usize, PartId), Fault> {
        let object @ Object { client, bucket, key } = &self.object;
        let allowance = client.allowance(bytes.content_length(), PARTS_IN_FLIGHT);
        let put =
            || async { Ok((index, bucket.put_part(key, &self.id, index, bytes.clone()).await?)) };
        client.with_second_attempt(|| object.request(allowance, put())).await
    }

    fn complete(&self, parts: Vec<PartId>) -> Result<()> {
        let object @ Object { client, bucket, key } = &self.object;
        // Amazon may take minutes, and sends a space every few seconds meanwhile. The request's own
        // bytes are enough to earn all of the time, and the longer silence of an upload.
        let silence = client.config.timeout() + COMPLETION_TIME_PER_PART * parts.len() as u32;
        let bytes_per_second = 1.0 / COMPLETION_TIME_MAX.as_secs_f64();
        let allowance = Allowance { silence, bytes: 1, bytes_per_second };
        let complete =
            async { Ok(bucket.complete_multipart(key, &self.id, parts).await.map(drop)?) };
        object.block_on(object.request(allowance, complete))
    }

    /// Waits only briefly, because the server may be what failed.
    fn abort(&self) {
        let object @ Object { client, bucket, key } = &self.object;
        let abort = async { Ok(bucket.abort_multipart(key, &self.id).await?) };
        if let Err(error) =
            object.block_on(object.request(client.brief(client.config.timeout() / 5), abort))
        {
            tutti_sdk::tracing::warn!(
                "the parts of an unfinished upload of {key} may stay in the bucket until a lifecycle \
                 rule removes them: {error}"
            );
        }
    }
}

#[test]
fn the_largest_object_fits_in_the_parts_that_s3_allows() {
    const LARGEST: u64 = 5 << 40;
    for size in [Some(LARGEST), None] {
        let total: usize = (0..PARTS_MAX).map(|index| part_bytes(size, index)).sum();
        assert!(total as u64 >= LARGEST, "{size:?}");
    }
    assert_eq!(part_bytes(Some(1 << 30), 0), PART_BYTES_MIN);
}
