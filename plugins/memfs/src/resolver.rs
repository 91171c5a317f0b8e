//! The `memfs` resolver: a table of names.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::Arc;

use rustix_futex_sync::Mutex;
use tutti_sdk::config::Empty;
use tutti_sdk::{
    BackendContext, Capability, Code, Entry, Error, Parcel, Resolved, Resolver, ResolverFactory,
    Result, Target,
};

use crate::object::MemfsObject;
use crate::resource::Budget;

pub(crate) struct MemfsResolver {
    objects: Mutex<BTreeMap<String, MemfsObject>>,
    budget: Arc<Budget>,
}

impl ResolverFactory for MemfsResolver {
    const TYPE: &'static str = "memfs";
    type Config = Empty;

    fn build(_: Empty, view: Parcel, _: &BackendContext) -> Result<Self> {
        Ok(Self { objects: Mutex::default(), budget: Arc::new(Budget::new(&view.decode()?)) })
    }
}

fn is_size(name: &str) -> bool {
    name.bytes().all(|byte| byte.is_ascii_digit())
}

fn check_name(name: &str) -> Result<()> {
    if is_size(name) {
        return Err(Code::InvalidArgument
            .error("a memfs name needs a character that is not a digit, as digits are a size"));
    }
    Ok(())
}

fn not_found() -> Error {
    Code::NotFound.error("no such object; create it first, as memfs starts empty in each runtime")
}

fn resolved(object: MemfsObject) -> Resolved {
    Resolved::new(Parcel::private(object))
}

impl Resolver for MemfsResolver {
    fn capabilities(&self) -> &[Capability] {
        &[Capability::CREATE, Capability::RENAME, Capability::LIST]
    }

    fn resolve(&self, name: &str) -> Result<Resolved> {
        if !is_size(name) {
            return self.objects.lock().get(name).cloned().map(resolved).ok_or_else(not_found);
        }
        match name.parse() {
            Ok(size @ 1..) => MemfsObject::new(&self.budget, size).map(resolved),
            _ => Err(Code::InvalidArgument.error("write a name, or a size from 1 to 2^64-1 bytes")),
        }
    }

    fn create(&self, name: &str, size: u64) -> Result<Resolved> {
        check_name(name)?;
        let mut objects = self.objects.lock();
        if objects.contains_key(name) {
            return Err(Code::AlreadyExists.error("it exists; remove it or choose another name"));
        }
        let object = MemfsObject::new(&self.budget, size)?;
        objects.insert(name.into(), object.clone());
        Ok(resolved(object))
    }

    fn remove(&self, name: &str) -> Result<()> {
        check_name(name)?;
        let removed = self.objects.lock().remove(name);
        removed.map(drop).ok_or_else(not_found)
    }

    fn rename(&self, from: &str, to: &str) -> Result<()> {
        check_name(from).and(check_name(to))?;
        let mut objects = self.objects.lock();
        let object = objects.remove(from).ok_or_else(not_found)?;
        objects.insert(to.into(), object);
        Ok(())
    }

    fn list(&self, prefix: &str) -> Result<Vec<Entry>> {
        let objects = self.objects.lock();
        objects
            .range::<str, _>((Bound::Included(prefix), Bound::Unbounded))
            .take_while(|(name, _)| name.starts_with(prefix))
            .map(|(name, object)| Ok(Entry::new(name, object.size()?)))
            .collect()
    }
}
