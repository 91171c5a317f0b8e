//! The `s3` datapath: reads of open objects. Adjacent reads share a GET, and a long one has several.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix_futex_sync::Mutex;
use tokio::sync::Semaphore;
use tutti_sdk::config::Empty;
use tutti_sdk::{
    BackendContext, Buffer, Capability, Code, DataPath, DataPathFactory, Diagnostics, Error,
    Limits, Parcel, ParcelType, Queue, Request, Result, Target, Wait,
};

use crate::client::{Client, Object};
use crate::fault::Fault;
use crate::read::{RANGE_BYTES, Range, Version};
use crate::resource::View;

const GETS_IN_FLIGHT: usize = 32;
/// The host gives each queue 32 MiB at a time, so this many keep `GETS_IN_FLIGHT` going.
const QUEUES: u32 = 8;
/// How long reads fail without a request after an outage, unless another request succeeds. Without
/// this, each GET of a large batch would wait for its own timeout.
const OUTAGE_MEMORY: Duration = Duration::from_secs(1);

/// One version of an object.
#[derive(Clone)]
pub(crate) struct S3Target(Arc<(Object, Version)>);

impl S3Target {
    pub(crate) fn new(object: Object, version: Version) -> Self {
        Self(Arc::new((object, version)))
    }
}

impl ParcelType for S3Target {
    const TYPE_ID: &'static str = "s3-object";
    const VERSION: u32 = 1;
}

impl Target for S3Target {
    fn size(&self) -> Result<u64> {
        Ok(self.0.1.size)
    }
}

pub(crate) struct S3DataPath(Arc<Shared>);

/// What all queues share.
struct Shared {
    client: Arc<Client>,
    permits: Semaphore,
    outage: Mutex<Option<Outage>>,
}

struct Outage {
    fault: Fault,
    at: Instant,
    /// The client's count of successes then.
    successes: u64,
}

impl DataPathFactory for S3DataPath {
    const TYPE: &'static str = "s3";
    type Config = Empty;

    fn build(_: Empty, view: Parcel, _: &BackendContext) -> Result<Self> {
        let (client, permits) = (view.take::<View>()?.0, Semaphore::new(GETS_IN_FLIGHT));
        Ok(Self(Arc::new(Shared { client, permits, outage: Mutex::new(None) })))
    }
}

impl DataPath for S3DataPath {
    type Target = S3Target;

    fn capabilities(&self) -> &[Capability] {
        &[Capability::READ, Capability::DURABLE]
    }

    fn limits(&self) -> Limits {
        let mut limits = Limits::default();
        (limits.queues, limits.queues_per_batch) = (QUEUES, QUEUES);
        limits.background_bytes = RANGE_BYTES as u64;
        limits
    }

    fn open(&self, payload: Parcel) -> Result<S3Target> {
        payload.take()
    }

    fn queue(&self) -> Result<Box<dyn Queue<S3Target>>> {
        Ok(Box::new(S3Queue { shared: self.0.clone(), waiting: Vec::new() }))
    }

    fn diagnostics(&self) -> Diagnostics {
        let mut diagnostics = Diagnostics::default();
        diagnostics.engine = self.0.client.server.split(':').next().unwrap_or_default().into();
        diagnostics.counters = self.0.client.transport.counters();
        diagnostics
    }
}

struct S3Queue {
    shared: Arc<Shared>,
    waiting: Vec<Request<S3Target>>,
}

impl Queue<S3Target> for S3Queue {
    fn submit(&mut self, request: Request<S3Target>) {
        self.waiting.push(request);
    }

    fn poll(&mut self, wait: Wait<'_>) -> Result<()> {
        self.waiting.sort_by_key(|request| (Arc::as_ptr(&request.target().0), request.offset()));
        for get in plan(self.waiting.drain(..)) {
            self.shared.client.threads.spawn(get.run(self.shared.clone()));
        }
        wait.for_other_threads();
        Ok(())
    }
}

/// Covers sorted requests with GETs of at most `RANGE_BYTES`.
fn plan(requests: impl Iterator<Item = Request<S3Target>>) -> Vec<Get> {
    let mut gets: Vec<Get> = Vec::new();
    for request in requests {
        let (target, start, total) = (request.target().clone(), request.offset(), request.len());
        let read = Arc::new(Read { request: Some(request), outcome: Mutex::new(Ok(0)) });
        for at in (0..total).step_by(RANGE_BYTES) {
            let (offset, length) = (start + at as u64, RANGE_BYTES.min(total - at));
            let piece = |start| Piece { read: read.clone(), at, start, length };
            match gets.last_mut() {
                Some(get)
                    if get.is_continued_by(&target, offset)
                        && get.length + length <= RANGE_BYTES =>
                {
                    get.pieces.push(piece(get.length));
                    get.length += length;
                }
                _ => gets.push(Get {
                    target: target.clone(),
                    offset,
                    length,
                    pieces: vec![piece(0)],
                }),
            }
        }
    }
    gets
}

/// A request, which completes when the last GET for it lets go.
struct Read {
    /// `None` only while being dropped.
    request: Option<Request<S3Target>>,
    /// How many bytes have been read, or the first error.
    outcome: Mutex<Result<usize>>,
}

impl Drop for Read {
    fn drop(&mut self) {
        let Some(request) = self.request.take() else { return };
        let result = match self.outcome.get_mut() {
            Ok(bytes) if *bytes == request.len() => Ok(()),
            Ok(_) => Err(Code::Internal.error("a GET for this request was lost; submit it again")),
            Err(error) => Err(error.clone()),
        };
        request.complete(result);
    }
}

/// The `length` bytes that are at `start` of a GET, and at `at` of a request.
struct Piece {
    read: Arc<Read>,
    at: usize,
    start: usize,
    length: usize,
}

struct Get {
    target: S3Target,
    offset: u64,
    length: usize,
    pieces: Vec<Piece>,
}

impl Get {
    fn is_continued_by(&self, target: &S3Target, offset: u64) -> bool {
        Arc::ptr_eq(&self.target.0, &target.0) && self.offset + self.length as u64 == offset
    }

    async fn run(self, shared: Arc<Shared>) {
        let _permit = shared.permits.acquire().await;
        if self.pieces.iter().all(|piece| piece.read.outcome.lock().is_err()) {
            return;
        }
        let result = self.fetch(&shared).await;
        self.record(result.map_err(|fault| fault.into_error(&shared.client.server)));
    }

    async fn fetch(&self, Shared { client, outage, .. }: &Shared) -> Result<(), Fault> {
        if let Some(Outage { fault, at, successes }) = &*outage.lock()
            && at.elapsed() < OUTAGE_MEMORY
            && *successes == client.successes()
        {
            return Err(fault.clone());
        }
        let (object, version) = &*self.target.0;
        let range = Range { offset: self.offset, length: self.length, sharers: GETS_IN_FLIGHT };
        let get = || object.get_version(version, range, |at, bytes| self.store(at, bytes));
        client.with_second_attempt(get).await.inspect_err(|fault| {
            if fault.is_outage() {
                let (fault, successes) = (fault.clone(), client.successes());
                *outage.lock() = Some(Outage { fault, at: Instant::now(), successes });
            }
        })
    }

    /// Copies `bytes`, which are at `position` of this GET, to the requests that they belong to.
    fn store(&self, position: usize, bytes: &[u8]) {
        let end = position + bytes.len();
        let first = self.pieces.partition_point(|piece| piece.start + piece.length <= position);
        for piece in self.pieces[first..].iter().take_while(|piece| piece.start < end) {
            let (from, to) = (piece.start.max(position), (piece.start + piece.length).min(end));
            if let Some(Buffer::Read(mut into)) = piece.read.request.as_ref().map(Request::buffer) {
                into.copy_from(
                    piece.at + from - piece.start,
                    &bytes[from - position..to - position],
                );
            }
        }
    }

    fn record(&self, result: Result<(), Error>) {
        for piece in &self.pieces {
            let mut outcome = piece.read.outcome.lock();
            if let Ok(bytes) = *outcome {
                *outcome = result.clone().map(|()| bytes + piece.length);
            }
        }
    }
}
