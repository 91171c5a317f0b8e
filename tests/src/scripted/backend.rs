//! The scripted backend's components. Each method first runs the script's action for its hook.

use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};
use tutti_sdk::config::Empty;
use tutti_sdk::{
    BackendContext, Capability, Code, Consumer, Contract, DataPath, DataPathFactory, Diagnostics,
    DriveHealth, Entry, Error, Health, Limits, Maintenance, Parcel, ParcelType, Plugin, Progress,
    Queue, Resolved, Resolver, ResolverFactory, Resource, ResourceContext, ResourceFactory, Result,
    Wait,
};

use super::object::Payload;
use super::{Hook, Object, Request, SCRIPTS, Script, lock};

const NAME: &str = "scripted";

/// The plugin, for `link_plugin!`.
pub fn plugin() -> Plugin {
    let plugin = Plugin::new(NAME, "1.0.0").contract::<Grant>().resource::<Grant>();
    plugin.resolver::<ScriptedResolver>().datapath::<ScriptedDataPath>()
}

/// One type serves as the resource, its config, its view and the contract.
#[derive(Serialize, Deserialize)]
struct Grant {
    script: usize,
}

impl Grant {
    fn script(&self) -> &'static Script {
        lock(&SCRIPTS)[self.script]
    }
}

impl Contract for Grant {
    const NAME: &'static str = NAME;
    const RESOURCE: &'static str = NAME;
    const RESOLVER: &'static str = NAME;
    const SCHEME: &'static str = NAME;
    const DATAPATH: &'static str = NAME;
    type Config = Empty;
}

impl ParcelType for Grant {
    const TYPE_ID: &'static str = "scripted-view";
    const VERSION: u32 = 1;
}

impl ResourceFactory for Grant {
    const TYPE: &'static str = NAME;
    type Config = Self;

    fn build(grant: Self, _: &ResourceContext) -> Result<Self> {
        grant.script().enter(Hook::Build).map(|()| grant)
    }
}

impl Resource for Grant {
    fn view(&self, _: Consumer) -> Result<Parcel> {
        Parcel::portable(self)
    }

    fn shutdown(&mut self) -> Result<()> {
        self.script().enter(Hook::Shutdown)
    }
}

struct ScriptedResolver(&'static Script, Vec<Capability>);

impl ResolverFactory for ScriptedResolver {
    const TYPE: &'static str = NAME;
    type Config = Empty;

    fn build(_: Empty, view: Parcel, _: &BackendContext) -> Result<Self> {
        let script = view.decode::<Grant>()?.script();
        Ok(Self(script, lock(&script.state).capabilities.clone()))
    }
}

fn not_found() -> Error {
    Code::NotFound.error("no such object")
}

impl Resolver for ScriptedResolver {
    fn capabilities(&self) -> &[Capability] {
        &self.1
    }

    fn resolve(&self, name: &str) -> Result<Resolved> {
        self.0.enter(Hook::Resolve)?;
        let bytes = lock(&self.0.state).objects.get(name).cloned().ok_or_else(not_found)?;
        Ok(Resolved::new(Parcel::private(Payload(bytes))))
    }

    fn create(&self, name: &str, size: u64) -> Result<Resolved> {
        self.0.enter(Hook::Create)?;
        let objects = &mut lock(&self.0.state).objects;
        if objects.contains_key(name) {
            return Err(Code::AlreadyExists.error("it exists"));
        }
        let bytes = Arc::new(Mutex::new(vec![0; size as usize]));
        objects.insert(name.into(), bytes.clone());
        Ok(Resolved::new(Parcel::private(Payload(bytes))))
    }

    fn remove(&self, name: &str) -> Result<()> {
        self.0.enter(Hook::Remove)?;
        lock(&self.0.state).objects.remove(name).map(drop).ok_or_else(not_found)
    }

    fn rename(&self, from: &str, to: &str) -> Result<()> {
        self.0.enter(Hook::Rename)?;
        let objects = &mut lock(&self.0.state).objects;
        let bytes = objects.remove(from).ok_or_else(not_found)?;
        objects.insert(to.into(), bytes);
        Ok(())
    }

    fn list(&self, prefix: &str) -> Result<Vec<Entry>> {
        self.0.enter(Hook::List)?;
        let objects = self.0.objects().into_iter().filter(|(name, _)| name.starts_with(prefix));
        Ok(objects.map(|(name, bytes)| Entry::new(name, bytes.len() as u64)).collect())
    }

    fn health(&self) -> Result<Health> {
        self.0.enter(Hook::Health)?;
        let mut health = Health::default();
        health.drives.push(DriveHealth::new("memory", None));
        health.objects = lock(&self.0.state).objects.len() as u64;
        Ok(health)
    }

    /// Each step goes through one object.
    fn maintain(&self, _: &Maintenance, progress: &mut Progress) -> Result<()> {
        self.0.enter(Hook::Maintain)?;
        let objects = self.list("")?;
        progress.bytes_total = objects.iter().map(|object| object.size).sum();
        match objects.into_iter().find(|object| object.name > progress.cursor) {
            Some(next) => {
                progress.bytes_done += next.size;
                progress.cursor = next.name;
            }
            None => progress.finished = true,
        }
        Ok(())
    }
}

impl Drop for ScriptedResolver {
    fn drop(&mut self) {
        self.0.enter_infallible(Hook::DropResolver);
    }
}

struct ScriptedDataPath(&'static Script);

impl DataPathFactory for ScriptedDataPath {
    const TYPE: &'static str = NAME;
    type Config = Empty;

    fn build(_: Empty, view: Parcel, _: &BackendContext) -> Result<Self> {
        Ok(Self(view.decode::<Grant>()?.script()))
    }
}

impl DataPath for ScriptedDataPath {
    type Target = Object;

    /// The resolver declares every capability of the backend.
    fn capabilities(&self) -> &[Capability] {
        &[]
    }

    fn limits(&self) -> Limits {
        lock(&self.0.state).limits
    }

    fn open(&self, payload: Parcel) -> Result<Object> {
        self.0.enter(Hook::Open)?;
        Ok(Object { script: self.0, bytes: payload.take::<Payload>()?.0 })
    }

    fn queue(&self) -> Result<Box<dyn Queue<Object>>> {
        self.0.enter(Hook::Queue)?;
        Ok(Box::new(ScriptedQueue(self.0)))
    }

    fn forget_region(&self, _: u64) {
        self.0.enter_infallible(Hook::ForgetRegion);
    }

    fn diagnostics(&self) -> Diagnostics {
        self.0.enter_infallible(Hook::Diagnostics);
        Diagnostics::default()
    }
}

impl Drop for ScriptedDataPath {
    fn drop(&mut self) {
        self.0.enter_infallible(Hook::DropDataPath);
    }
}

struct ScriptedQueue(&'static Script);

impl Queue<Object> for ScriptedQueue {
    fn submit(&mut self, request: Request) {
        let server = lock(&self.0.state).server.clone();
        server.as_deref().unwrap_or(&super::serve)(request);
    }

    fn poll(&mut self, wait: Wait<'_>) -> Result<()> {
        self.0.enter(Hook::Poll).map(|()| wait.for_other_threads())
    }
}

impl Drop for ScriptedQueue {
    fn drop(&mut self) {
        self.0.enter_infallible(Hook::DropQueue);
    }
}
