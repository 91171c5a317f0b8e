//! The streams that plugins put their transfers on.
//!
//! A plugin is never unloaded, and is never told that a stream is about to go. It may still keep
//! one: cuFile uses each that it has seen once more as the process exits. So a plugin gets a stream
//! that is never destroyed, ordered with the application's by events.
#![allow(unsafe_code)]

use std::sync::Arc;

use cudarc::driver::sys::{self, CUevent_flags, CUstream};
use rustix_futex_sync::Mutex;

use super::device::Device;
use super::driver::{check, output};
use crate::Result;

/// cuFile keeps a buffer for each stream, has 64 by default, and hangs when given 200 streams.
const STREAMS_MAX: usize = 32;
/// Each GPU can get this many even past `STREAMS_MAX`, which with eight GPUs makes 60 in all.
const STREAMS_PER_GPU_MIN: usize = 4;

static POOL: Mutex<Pool> = Mutex::new(Pool(Vec::new()));

/// Each side stream, and the id of the stream that it last served.
struct Pool(Vec<(Arc<SideStream>, u64)>);

/// Hold this until the application's stream has passed the work that was put on it.
pub(crate) struct SideStream {
    ordinal: i32,
    raw: usize,
    /// cuFile's operations on a stream share one buffer, so two threads must not interleave theirs.
    enqueue_lock: Mutex<()>,
}

impl Pool {
    /// Each application stream in use gets its own side stream, or none past the limit. Sharing one
    /// would order two independent streams, and deadlock if the first waits for the second.
    fn choose(
        &mut self,
        ordinal: i32,
        stream: u64,
        create: impl FnOnce() -> Result<usize>,
    ) -> Result<Option<Arc<SideStream>>> {
        let usable = self.0.iter_mut().filter(|(side, served)| {
            side.ordinal == ordinal && (*served == stream || Arc::strong_count(side) == 1)
        });
        if let Some((side, served)) = usable.min_by_key(|(_, served)| *served != stream) {
            *served = stream;
            return Ok(Some(side.clone()));
        }
        let own = self.0.iter().filter(|(side, _)| side.ordinal == ordinal).count();
        if self.0.len() >= STREAMS_MAX && own >= STREAMS_PER_GPU_MIN {
            return Ok(None);
        }
        let side = Arc::new(SideStream { ordinal, raw: create()?, enqueue_lock: Mutex::new(()) });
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
    pub(crate) unsafe fn for_stream(
        device: &Device,
        stream: CUstream,
    ) -> Result<Option<Arc<Self>>> {
        // Go by id, since a handle may be reused and is the same for every thread's default stream.
        // SAFETY: the caller vouches for the stream, and the call fills its output.
        let stream = unsafe {
            device.get("cannot look up the stream", |out| sys::cuStreamGetId(stream, out))
        }?;
        POOL.lock().choose(device.ordinal, stream, || {
            device.keep_context();
            Ok(device.new_stream()? as usize)
        })
    }

    /// Lets `enqueue` put work on the side stream, ordered as if it were on `stream`.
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
        let (side, _lock) = (self.raw as CUstream, self.enqueue_lock.lock());
        device.enter(|| {
            // SAFETY: the caller vouches for `stream`, and a side stream is never destroyed.
            unsafe { order(stream, side) }?;
            let enqueued = enqueue(self.raw)?;
            // SAFETY: as above. If the streams cannot be ordered, waiting here has the same effect.
            unsafe {
                if order(side, stream).is_err() {
                    sys::cuStreamSynchronize(side);
                }
            }
            Ok(enqueued)
        })
    }
}

/// Makes later work on `then` wait for everything that is on `first` now.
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

    /// A new side stream's handle is its index in the pool.
    fn try_choose(pool: &mut Pool, ordinal: i32, stream: usize) -> Option<Arc<SideStream>> {
        let next = pool.0.len();
        pool.choose(ordinal, stream as u64, || Ok(next)).unwrap()
    }

    fn choose(pool: &mut Pool, ordinal: i32, stream: usize) -> Arc<SideStream> {
        try_choose(pool, ordinal, stream).unwrap()
    }

    #[test]
    fn a_stream_keeps_its_side_until_it_is_idle() {
        let mut pool = Pool(Vec::new());
        let (first, second) = (choose(&mut pool, 0, 10), choose(&mut pool, 0, 11));
        assert_eq!((first.raw, second.raw, choose(&mut pool, 0, 10).raw), (0, 1, 0));
        drop(first);
        assert_eq!(choose(&mut pool, 0, 11).raw, 1);
        assert_eq!(choose(&mut pool, 1, 12).raw, 2);
        assert_eq!(choose(&mut pool, 0, 13).raw, 0);
    }

    #[test]
    fn streams_past_the_limit_never_share() {
        let mut pool = Pool(Vec::new());
        let mut held: Vec<_> =
            (0..STREAMS_MAX).map(|stream| choose(&mut pool, 0, stream)).collect();
        assert!(try_choose(&mut pool, 0, 99).is_none());
        assert_eq!(choose(&mut pool, 0, 7).raw, 7);
        drop(held.remove(5));
        assert_eq!(choose(&mut pool, 0, 99).raw, 5);
        let others = [100, 101, 102, 103, 104].map(|stream| try_choose(&mut pool, 1, stream));
        let indices = others.map(|side| side.map(|side| side.raw - STREAMS_MAX));
        assert_eq!(indices, [Some(0), Some(1), Some(2), Some(3), None]);
    }
}
