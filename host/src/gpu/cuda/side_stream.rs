//! The streams that plugins put their transfers on.
//!
//! A plugin is never unloaded, and is never told that a stream is about to go. It may still keep
//! one: cuFile uses each that it has seen once more as the process exits. So a plugin gets a stream
//! that is never destroyed, ordered with the application's by events.
#![allow(unsafe_code)]

use std::sync::Arc;

use cudarc::driver::sys::{self, CUevent_flags, CUstream};
use rustix_futex_sync::Mutex;

use super::Device;
use super::driver::{check, output};
use crate::Result;

/// cuFile keeps a buffer for each stream, has 64 by default, and hangs when given 200 streams.
const SIDES_MAX: usize = 32;
/// Each GPU may have these whatever the others took, which with eight GPUs makes 60.
const SIDES_ASSURED: usize = 4;

static SIDES: Mutex<Sides> = Mutex::new(Sides(Vec::new()));

/// Each side stream, and the id of the stream that it last served.
struct Sides(Vec<(Arc<SideStream>, u64)>);

/// To be held until the application's stream has passed what was put on it.
pub(crate) struct SideStream {
    ordinal: i32,
    raw: usize,
    /// cuFile's steps on a stream share one buffer, so two threads' must not interleave.
    turn: Mutex<()>,
}

impl Sides {
    /// Streams that are in use at once get one each, or none past the limit. Sharing one would
    /// order two streams that the application keeps apart, and deadlock if the first waits for the
    /// second.
    fn choose(
        &mut self,
        ordinal: i32,
        stream: u64,
        create: impl FnOnce() -> Result<usize>,
    ) -> Result<Option<Arc<SideStream>>> {
        let usable = self.0.iter_mut().filter(|(side, serves)| {
            side.ordinal == ordinal && (*serves == stream || Arc::strong_count(side) == 1)
        });
        if let Some((side, serves)) = usable.min_by_key(|(_, serves)| *serves != stream) {
            *serves = stream;
            return Ok(Some(side.clone()));
        }
        let own = self.0.iter().filter(|(side, _)| side.ordinal == ordinal).count();
        if self.0.len() >= SIDES_MAX && own >= SIDES_ASSURED {
            return Ok(None);
        }
        let side = Arc::new(SideStream { ordinal, raw: create()?, turn: Mutex::new(()) });
        self.0.push((side.clone(), stream));
        Ok(Some(side))
    }
}

impl SideStream {
    /// A side stream that serves `stream` alone, or `None` if all are serving others.
    ///
    /// # Safety
    ///
    /// `stream` must be live, and on `device`.
    pub(crate) unsafe fn beside(device: &Device, stream: CUstream) -> Result<Option<Arc<Self>>> {
        // A handle would not do: it may be reused, and every thread's default stream has the same.
        // SAFETY: the caller vouches for the stream, and the call fills its output.
        let stream = device.enter(|| unsafe {
            output("cannot look up the stream", |out| sys::cuStreamGetId(stream, out))
        })?;
        SIDES.lock().choose(device.ordinal(), stream, || {
            device.keep_context();
            Ok(device.new_stream()? as usize)
        })
    }

    /// Has `enqueue` put work on the side stream, which runs as if it were on `stream`.
    ///
    /// # Safety
    ///
    /// `stream` must be live, and on `device` as the side stream is.
    pub(crate) unsafe fn run<T>(
        &self,
        device: &Device,
        stream: CUstream,
        enqueue: impl FnOnce(usize) -> Result<T>,
    ) -> Result<T> {
        let (side, _turn) = (self.raw as CUstream, self.turn.lock());
        device.enter(|| {
            // SAFETY: the caller vouches for `stream`, and a side stream is never destroyed.
            unsafe { order(stream, side) }?;
            let enqueued = enqueue(self.raw)?;
            // SAFETY: as above. Without the order, waiting here keeps the work ahead.
            unsafe {
                if order(side, stream).is_err() {
                    sys::cuStreamSynchronize(side);
                }
            }
            Ok(enqueued)
        })
    }
}

/// Has later work on `then` wait for all that is on `first`.
///
/// # Safety
///
/// Both streams must be live, and in the current context.
unsafe fn order(first: CUstream, then: CUstream) -> Result<()> {
    let action = "cannot order a plugin's transfers on the stream";
    let flags = CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
    // SAFETY: the caller vouches for the streams, and the driver keeps a destroyed event until
    // they have passed it.
    unsafe {
        let event = output(action, |out| sys::cuEventCreate(out, flags))?;
        let ordered = check(action, sys::cuEventRecord(event, first))
            .and_then(|()| check(action, sys::cuStreamWaitEvent(then, event, 0)));
        sys::cuEventDestroy_v2(event);
        ordered
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A new side stream's handle is its place in the list.
    fn try_choose(sides: &mut Sides, ordinal: i32, stream: usize) -> Option<Arc<SideStream>> {
        let next = sides.0.len();
        sides.choose(ordinal, stream as u64, || Ok(next)).unwrap()
    }

    fn choose(sides: &mut Sides, ordinal: i32, stream: usize) -> Arc<SideStream> {
        try_choose(sides, ordinal, stream).unwrap()
    }

    #[test]
    fn a_stream_keeps_its_side_until_it_is_idle() {
        let mut sides = Sides(Vec::new());
        let (first, second) = (choose(&mut sides, 0, 10), choose(&mut sides, 0, 11));
        assert_eq!((first.raw, second.raw, choose(&mut sides, 0, 10).raw), (0, 1, 0));
        drop(first);
        assert_eq!(choose(&mut sides, 0, 11).raw, 1);
        assert_eq!(choose(&mut sides, 1, 12).raw, 2);
        assert_eq!(choose(&mut sides, 0, 13).raw, 0);
    }

    #[test]
    fn streams_past_the_limit_never_share() {
        let mut sides = Sides(Vec::new());
        let mut held: Vec<_> = (0..SIDES_MAX).map(|stream| choose(&mut sides, 0, stream)).collect();
        assert!(try_choose(&mut sides, 0, 99).is_none());
        assert_eq!(choose(&mut sides, 0, 7).raw, 7);
        drop(held.remove(5));
        assert_eq!(choose(&mut sides, 0, 99).raw, 5);
        let others = [100, 101, 102, 103, 104].map(|stream| try_choose(&mut sides, 1, stream));
        let places = others.map(|side| side.map(|side| side.raw - SIDES_MAX));
        assert_eq!(places, [Some(0), Some(1), Some(2), Some(3), None]);
    }
}
