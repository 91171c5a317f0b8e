//! An in-memory backend that a test controls through a [`Script`]. It can hold requests, fail,
//! panic and return wrong bytes.
//!
//! A test program links it with `tutti_sdk::link_plugin!(tutti_tests::scripted::plugin)`.

mod backend;
mod object;

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

pub use backend::plugin;
pub use object::{Object, serve};
use tutti::{Spec, SpecEntry, StorageRuntime};
use tutti_sdk::{Capability, Code, Limits, Result};

/// How long a test waits for something that must happen.
pub const TIMEOUT: Duration = Duration::from_secs(30);

/// A request as the backend receives it.
pub type Request = tutti_sdk::Request<Object>;

/// A call that the host makes to the backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "each is named after its method in the SDK")]
pub enum Hook {
    Build,
    Resolve,
    Create,
    Remove,
    Rename,
    List,
    Health,
    Maintain,
    Open,
    Queue,
    Poll,
    Size,
    Resize,
    Discard,
    Flush,
    ForgetRegion,
    Diagnostics,
    DropQueue,
    DropTarget,
    DropResolver,
    DropDataPath,
    Shutdown,
}

type Action = Arc<dyn Fn() -> Result<()> + Send + Sync>;
type Server = Arc<dyn Fn(Request) + Send + Sync>;

/// The controls of one backend. Its objects belong to the script, and so outlive a runtime.
pub struct Script {
    id: usize,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    capabilities: Vec<Capability>,
    limits: Limits,
    objects: BTreeMap<String, object::Bytes>,
    actions: HashMap<Hook, Action>,
    calls: HashMap<Hook, usize>,
    /// `None` means [`serve`].
    server: Option<Server>,
    held: Vec<Request>,
}

/// A config can carry only text, so it names its script by an index into this list.
static SCRIPTS: Mutex<Vec<&'static Script>> = Mutex::new(Vec::new());

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Script {
    /// A backend that has every capability and no faults.
    pub fn new() -> &'static Self {
        use Capability as C;
        let on_objects = [C::READ, C::WRITE, C::RESIZE, C::DISCARD, C::DURABLE, C::WRITE_THROUGH];
        let on_names = [C::CREATE, C::RENAME, C::LIST, C::HEALTH, C::SCRUB, C::REBUILD];
        let capabilities = [on_objects, on_names].concat();
        let state = Mutex::new(State { capabilities, ..State::default() });
        let mut scripts = lock(&SCRIPTS);
        let script =
            Box::leak(Box::new(Self { id: scripts.len(), state, changed: Condvar::new() }));
        scripts.push(script);
        script
    }

    /// Adds this backend to `spec`, and turns built-in plugins on.
    pub fn add_to(&self, spec: Spec) -> Spec {
        let id = format!("script{}", self.id);
        let entry = || SpecEntry::new(&id, "scripted");
        spec.builtin_plugins(true)
            .resource(entry().set("script", self.id))
            .resolver(entry().set("scheme", self.scheme()))
            .datapath(entry())
            .backend(entry().set("resource", &id).set("resolver", &id).set("datapath", &id))
    }

    /// Starts a runtime with this backend alone, or panics.
    pub fn start(&self) -> StorageRuntime {
        StorageRuntime::new(&self.add_to(Spec::new())).expect("the runtime starts")
    }

    /// The scheme of its URIs, which no other script has.
    pub fn scheme(&self) -> String {
        format!("scripted+s{}", self.id)
    }

    /// The URI of `name`.
    pub fn uri(&self, name: &str) -> String {
        format!("{}://{name}", self.scheme())
    }

    /// Takes a capability away from runtimes that start later.
    pub fn undeclare(&self, capability: Capability) {
        lock(&self.state).capabilities.retain(|&declared| declared != capability);
    }

    /// Changes the limits of runtimes that start later.
    pub fn limit(&self, change: impl FnOnce(&mut Limits)) {
        change(&mut lock(&self.state).limits);
    }

    /// Runs `action` at the start of `hook`, which fails if it does.
    pub fn on(&self, hook: Hook, action: impl Fn() -> Result<()> + Send + Sync + 'static) {
        lock(&self.state).actions.insert(hook, Arc::new(action));
    }

    /// Passes each new request to `server`, in place of [`serve`].
    pub fn serve_with(&self, server: impl Fn(Request) + Send + Sync + 'static) {
        lock(&self.state).server = Some(Arc::new(server));
    }

    /// Fails each new request that is `chosen` with an error of this `code`, and serves the others.
    pub fn fail_if(&self, code: Code, chosen: impl Fn(&Request) -> bool + Send + Sync + 'static) {
        self.serve_with(move |request| match chosen(&request) {
            true => request.complete(Err(code.error("an injected fault"))),
            false => serve(request),
        });
    }

    /// Keeps each new request for [`take`](Self::take).
    pub fn hold(&'static self) {
        self.hold_if(|_| true);
    }

    /// Keeps each new request that is `chosen` for [`take`](Self::take), and serves the others.
    pub fn hold_if(&'static self, chosen: impl Fn(&Request) -> bool + Send + Sync + 'static) {
        self.serve_with(move |request| {
            if !chosen(&request) {
                return serve(request);
            }
            lock(&self.state).held.push(request);
            self.changed.notify_all();
        });
    }

    /// Waits until `count` requests are held, and gives all that are.
    pub fn take(&self, count: usize) -> Vec<Request> {
        std::mem::take(&mut self.wait_until(|state| state.held.len() >= count).held)
    }

    /// Waits until `count` requests are held, and serves all that are.
    pub fn release(&self, count: usize) {
        self.take(count).into_iter().for_each(serve);
    }

    /// Removes every action, and serves new requests correctly again. Held requests stay held.
    pub fn clear_faults(&self) {
        let mut state = lock(&self.state);
        (state.actions, state.server) = Default::default();
    }

    /// How often `hook` has been entered.
    pub fn calls(&self, hook: Hook) -> usize {
        lock(&self.state).calls.get(&hook).copied().unwrap_or(0)
    }

    /// Waits until `hook` has been entered `count` times.
    pub fn await_calls(&self, hook: Hook, count: usize) {
        drop(self.wait_until(|state| state.calls.get(&hook).is_some_and(|&calls| calls >= count)));
    }

    /// Every object's name and bytes.
    pub fn objects(&self) -> BTreeMap<String, Vec<u8>> {
        let objects = &lock(&self.state).objects;
        objects.iter().map(|(name, bytes)| (name.clone(), lock(bytes).clone())).collect()
    }

    /// Adds an object, or replaces one.
    pub fn put(&self, name: &str, bytes: &[u8]) {
        lock(&self.state).objects.insert(name.into(), Arc::new(Mutex::new(bytes.into())));
    }

    /// Deletes every object.
    pub fn wipe(&self) {
        lock(&self.state).objects.clear();
    }

    fn wait_until(&self, ready: impl Fn(&State) -> bool) -> MutexGuard<'_, State> {
        let waited = self.changed.wait_timeout_while(lock(&self.state), TIMEOUT, |s| !ready(s));
        let (state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        assert!(ready(&state), "the host did not call the backend within {TIMEOUT:?}");
        state
    }

    /// Counts a call of `hook`, and runs its action.
    fn enter(&self, hook: Hook) -> Result<()> {
        let mut state = lock(&self.state);
        *state.calls.entry(hook).or_default() += 1;
        let action = state.actions.get(&hook).cloned();
        drop(state);
        self.changed.notify_all();
        action.map_or(Ok(()), |action| action())
    }

    /// For hooks that cannot fail, though they can panic.
    fn enter_infallible(&self, hook: Hook) {
        self.enter(hook).expect("this hook has no way to fail");
    }
}
