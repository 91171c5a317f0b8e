//! A backend that records each step of its life, and fails at those that a test names.

use std::fs::File;
use std::sync::Mutex;

use serde::{Deserialize, Serialize};
use tutti_sdk::config::Empty;
use tutti_sdk::{
    BackendContext, Capability, Code, Consumer, Contract, DataPath, DataPathFactory, Limits,
    Parcel, ParcelType, Plugin, Queue, Request, Resolved, Resolver, ResolverFactory, Resource,
    ResourceContext, ResourceFactory, Result, Target,
};

#[derive(Clone, Copy, Debug)]
pub(crate) enum Fault {
    Error,
    Panic,
}

static FAULTS: Mutex<Vec<(String, Fault)>> = Mutex::new(Vec::new());
static STEPS: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// Makes `steps`, and no others, fail from now on.
pub(crate) fn inject(steps: &[&str], fault: Fault) {
    *FAULTS.lock().unwrap() = steps.iter().map(|step| (step.to_string(), fault)).collect();
}

/// The steps that began since the last call.
pub(crate) fn steps() -> Vec<String> {
    std::mem::take(&mut STEPS.lock().unwrap())
}

fn step(name: String) -> Result<()> {
    STEPS.lock().unwrap().push(name.clone());
    let fault = FAULTS.lock().unwrap().iter().find(|fault| fault.0 == name).map(|fault| fault.1);
    match fault {
        None => Ok(()),
        Some(Fault::Error) => Err(Code::NotReady.error(name)),
        // Unwinds as a panic does, without the message on stderr.
        Some(Fault::Panic) => std::panic::resume_unwind(Box::new(name)),
    }
}

/// Any component. It holds a descriptor, so that leaking it shows.
struct Probe {
    kind: &'static str,
    backend: String,
    _descriptor: File,
}

impl Probe {
    fn new(kind: &'static str, backend: &str) -> Result<Self> {
        step(format!("make {kind} {backend}"))?;
        Ok(Self { kind, backend: backend.into(), _descriptor: File::open("/dev/null")? })
    }

    fn step(&self, verb: &str) -> Result<()> {
        step(format!("{verb} {} {}", self.kind, self.backend))
    }
}

impl Drop for Probe {
    fn drop(&mut self) {
        // Only a panic can come out of a drop.
        let _ = self.step("drop");
    }
}

/// The resource's config, and its view, which holds a descriptor too.
#[derive(Serialize, Deserialize)]
struct Name {
    name: String,
    #[serde(skip)]
    _descriptor: Option<File>,
}

impl ParcelType for Name {
    const TYPE_ID: &'static str = "probe-name";
    const VERSION: u32 = 1;
}

impl ResourceFactory for Probe {
    const TYPE: &'static str = "probe";
    type Config = Name;

    fn build(config: Name, _: &ResourceContext) -> Result<Self> {
        Self::new("resource", &config.name)
    }
}

impl Resource for Probe {
    fn view(&self, consumer: Consumer) -> Result<Parcel> {
        self.step(if consumer == Consumer::Resolver { "resolver-view" } else { "datapath-view" })?;
        let _descriptor = Some(File::open("/dev/null")?);
        Ok(Parcel::private(Name { name: self.backend.clone(), _descriptor }))
    }

    fn shutdown(&mut self) -> Result<()> {
        self.step("release")
    }
}

impl ResolverFactory for Probe {
    const TYPE: &'static str = "probe";
    type Config = Empty;

    fn build(_: Empty, view: Parcel, _: &BackendContext) -> Result<Self> {
        Self::new("resolver", &view.take::<Name>()?.name)
    }
}

impl Resolver for Probe {
    fn capabilities(&self) -> &[Capability] {
        let _ = self.step("describe");
        &[]
    }

    fn resolve(&self, name: &str) -> Result<Resolved> {
        Ok(Resolved::new(Parcel::private(Name { name: name.into(), _descriptor: None })))
    }
}

impl DataPathFactory for Probe {
    const TYPE: &'static str = "probe";
    type Config = Empty;

    fn build(_: Empty, view: Parcel, _: &BackendContext) -> Result<Self> {
        Self::new("datapath", &view.take::<Name>()?.name)
    }
}

impl DataPath for Probe {
    type Target = Self;

    fn limits(&self) -> Limits {
        let _ = self.step("describe");
        Limits::default()
    }

    fn open(&self, _: Parcel) -> Result<Self> {
        Self::new("target", &self.backend)
    }

    fn queue(&self) -> Result<Box<dyn Queue<Self>>> {
        Ok(Box::new(Self::new("queue", &self.backend)?))
    }
}

impl Target for Probe {
    fn size(&self) -> Result<u64> {
        Ok(0)
    }
}

impl Queue<Self> for Probe {
    fn submit(&mut self, _: Request<Self>) {
        unreachable!("every target is empty");
    }
}

impl Contract for Probe {
    const NAME: &'static str = "probe";
    const RESOURCE: &'static str = "probe";
    const RESOLVER: &'static str = "probe";
    const SCHEME: &'static str = "probe";
    const DATAPATH: &'static str = "probe";
    type Config = Empty;
}

fn plugin() -> Plugin {
    let plugin = Plugin::new("probe", "1.0.0").contract::<Probe>();
    plugin.resource::<Probe>().resolver::<Probe>().datapath::<Probe>()
}

tutti_sdk::link_plugin!(plugin);
