//! Ends a request that has gone silent or only trickles, and lets one that is moving go on.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use rustix_futex_sync::Mutex;
use tokio::time::{Instant, timeout_at};

use crate::fault::Fault;

tokio::task_local! {
    /// `object_store` stands between a request and the transport, so they meet here.
    static PROGRESS: Progress;
}

/// The longest that sent bytes may wait in buffers, as a multiple of [`Allowance::silence`].
const DRAIN_FACTOR_MAX: u32 = 5;

/// How long a request may take, with its retries.
#[derive(Clone, Copy)]
pub(crate) struct Allowance {
    /// The longest time in which no byte moves.
    pub(crate) silence: Duration,
    /// Up to this many bytes earn more time as they move, at `bytes_per_second`.
    pub(crate) bytes: u64,
    pub(crate) bytes_per_second: f64,
}

/// What the transport has seen of one request.
#[derive(Clone)]
pub(crate) struct Progress(Arc<Mutex<State>>);

struct State {
    moved_bytes: u64,
    /// What the latest attempt has handed to the connection.
    sent_bytes: u64,
    moved_at: Instant,
    failed_connections: u32,
    /// Why the latest attempt failed, if it did.
    fault: Option<Fault>,
    /// Why the attempt before it failed, until the latest one moves a byte.
    previous_fault: Option<Fault>,
}

impl Progress {
    fn new() -> Self {
        let state = State {
            moved_bytes: 0,
            sent_bytes: 0,
            moved_at: Instant::now(),
            failed_connections: 0,
            fault: None,
            previous_fault: None,
        };
        Self(Arc::new(Mutex::new(state)))
    }

    /// That of the request which is being polled.
    pub(crate) fn current() -> Self {
        PROGRESS.try_with(Self::clone).unwrap_or_else(|_| Self::new())
    }

    pub(crate) fn add_bytes(&self, bytes: usize) {
        let mut state = self.0.lock();
        state.moved_bytes += bytes as u64;
        state.moved_at = Instant::now();
        state.previous_fault = None;
    }

    pub(crate) fn add_sent_bytes(&self, bytes: usize) {
        self.add_bytes(bytes);
        self.0.lock().sent_bytes += bytes as u64;
    }

    /// Returns how many connections have now failed.
    pub(crate) fn add_failed_connection(&self) -> u32 {
        let mut state = self.0.lock();
        state.failed_connections += 1;
        state.failed_connections
    }

    /// Returns whether this attempt is a retry.
    pub(crate) fn start_attempt(&self) -> bool {
        let mut state = self.0.lock();
        (state.previous_fault, state.sent_bytes) = (state.fault.take(), 0);
        state.previous_fault.is_some()
    }

    pub(crate) fn set_fault(&self, fault: Fault) {
        self.0.lock().fault = Some(fault);
    }

    /// When the request's time runs out unless more bytes move, and what its fault then is.
    fn deadline(&self, start: Instant, allowance: Allowance) -> (Instant, Fault) {
        let state = self.0.lock();
        let earned = state.moved_bytes.min(allowance.bytes) as f64 / allowance.bytes_per_second;
        let paid_until = start + Duration::from_secs_f64(earned);
        // A request that has stopped is silent, even if its few bytes came late.
        let is_slow = state.moved_at > paid_until + allowance.silence / 2;
        let fault = if is_slow { Fault::Slow } else { Fault::Silent(allowance.silence) };
        // The socket buffers megabytes of an upload, and their leaving looks like silence.
        let drain = Duration::from_secs_f64(state.sent_bytes as f64 / allowance.bytes_per_second);
        let drained_at = state.moved_at + drain.min(DRAIN_FACTOR_MAX * allowance.silence);
        (drained_at.min(paid_until) + allowance.silence, fault)
    }
}

pub(crate) async fn run<T>(
    allowance: Allowance,
    request: impl Future<Output = Result<T, Fault>>,
) -> Result<T, Fault> {
    let (start, progress) = (Instant::now(), Progress::new());
    let mut request = pin!(PROGRESS.scope(progress.clone(), request));
    loop {
        let (deadline, fault) = progress.deadline(start, allowance);
        if deadline <= Instant::now() {
            // If retries used the time up, the cause is what made them necessary.
            let mut state = progress.0.lock();
            return Err(state.fault.take().or(state.previous_fault.take()).unwrap_or(fault));
        }
        match timeout_at(deadline, &mut request).await {
            Ok(Err(Fault::BadReply)) => {
                return Err(progress.0.lock().fault.take().unwrap_or(Fault::BadReply));
            }
            Ok(result) => return result,
            Err(_) => {}
        }
    }
}
