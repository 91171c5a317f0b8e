//! The `s3` resolver: the hooks on names and on whole objects.

use std::sync::Arc;

use object_store::ObjectStoreExt;
use tutti_sdk::config::Empty;
use tutti_sdk::{
    BackendContext, Capability, Code, Entry, ObjectSource, Parcel, Resolved, Resolver,
    ResolverFactory, Result,
};

use crate::client::{Client, Object};
use crate::datapath::S3Target;
use crate::resource::View;
use crate::{list, upload};

pub(crate) struct S3Resolver(Arc<Client>);

impl S3Resolver {
    fn object_to_change(&self, name: &str) -> Result<Object> {
        if self.0.config.read_only {
            return Err(
                Code::PermissionDenied.error("the backend is read-only; turn `read_only` off")
            );
        }
        self.0.object(name)
    }
}

impl ResolverFactory for S3Resolver {
    const TYPE: &'static str = "s3";
    type Config = Empty;

    fn build(_: Empty, view: Parcel, _: &BackendContext) -> Result<Self> {
        Ok(Self(view.take::<View>()?.0))
    }
}

impl Resolver for S3Resolver {
    fn capabilities(&self) -> &[Capability] {
        &[Capability::WHOLE_OBJECTS, Capability::LIST]
    }

    fn resolve(&self, name: &str) -> Result<Resolved> {
        let object = self.0.object(name)?;
        let version = object.block_on(object.read(0, &mut []))?;
        Ok(Resolved::new(Parcel::private(S3Target::new(object, version))))
    }

    fn read_object(&self, name: &str, offset: u64, into: &mut [u8]) -> Result<u64> {
        let object = self.0.object(name)?;
        Ok(object.block_on(object.read(offset, into))?.size)
    }

    fn write_object(&self, name: &str, bytes: &[u8]) -> Result<()> {
        upload::write(self.object_to_change(name)?, bytes)
    }

    fn write_object_from(
        &self,
        name: &str,
        size: Option<u64>,
        source: &mut ObjectSource<'_>,
    ) -> Result<()> {
        upload::write_from(self.object_to_change(name)?, size, source)
    }

    fn remove(&self, name: &str) -> Result<()> {
        let object = self.object_to_change(name)?;
        let delete = async { Ok(object.bucket.delete(&object.key).await?) };
        object.block_on(async {
            match object.request(self.0.allowance(0, 1), delete).await {
                // Google's service fails to remove a missing object, where Amazon's succeeds.
                Err(fault) if fault.is_no_such_key() => Ok(()),
                result => result,
            }
        })
    }

    fn list(&self, prefix: &str) -> Result<Vec<Entry>> {
        list::list(&self.0, prefix)
    }

    fn footprint(&self, size: u64) -> u64 {
        size
    }
}
