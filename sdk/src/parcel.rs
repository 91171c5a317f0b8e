//! Typed values that one component hands to another, possibly in another plugin.

use std::any::Any;

use serde::{Serialize, de::DeserializeOwned};

use crate::abi::{interface::RawParcel, private::PrivateValue};
use crate::error::{Code, Result};

/// Names a type that travels in a [`Parcel`].
pub trait ParcelType {
    /// An id that no unrelated type uses, such as `acme-tape-view`.
    const TYPE_ID: &'static str;
    /// Raise this when older receivers would misread the value.
    const VERSION: u32;
}

/// A value with a type id and a version, which one component hands to another. A resource gives its
/// *view* to the resolver and the datapath, and a resolver gives a *payload* to the datapath.
///
/// The host moves it, unopened, from producer to consumer, on any thread. A *portable* parcel holds
/// plain data that any plugin can decode. A *private* one holds a live Rust value, such as an open
/// file or a lease, which only the same `.so` can take out.
pub struct Parcel(pub(crate) RawParcel);

impl Parcel {
    /// Wraps a copy of plain data.
    pub fn portable<T: ParcelType + Serialize>(value: &T) -> Result<Self> {
        let json = serde_json::to_string(value).map_err(|error| {
            Code::Internal.error(format!("cannot encode `{}`: {error}", T::TYPE_ID))
        })?;
        Ok(Self::new(T::TYPE_ID, T::VERSION, json, None))
    }

    /// Wraps a live value. It is dropped with the parcel unless a receiver takes it.
    pub fn private<T: ParcelType + Any + Send + Sync>(value: T) -> Self {
        Self::new(T::TYPE_ID, T::VERSION, String::new(), Some(PrivateValue::new(value)))
    }

    fn new(id: &'static str, version: u32, json: String, private: Option<PrivateValue>) -> Self {
        Self(RawParcel { type_id: id.into(), version, json: json.into(), private: private.into() })
    }

    /// Whether this holds a `T`, for a consumer that accepts several types.
    pub fn is<T: ParcelType>(&self) -> bool {
        self.0.type_id.as_str() == T::TYPE_ID && self.0.version == T::VERSION
    }

    /// Reads a portable parcel. Another type or version is [`Code::Unsupported`].
    pub fn decode<T: ParcelType + DeserializeOwned>(&self) -> Result<T> {
        self.check_type(T::TYPE_ID, T::VERSION)?;
        serde_json::from_str(&self.0.json).map_err(|error| {
            Code::Unsupported.error(format!(
                "cannot decode `{}`: {error}; use plugins that agree on its fields",
                T::TYPE_ID
            ))
        })
    }

    /// Takes the value out of a private parcel. Another type, version or `.so` is
    /// [`Code::Unsupported`].
    pub fn take<T: ParcelType + Any>(self) -> Result<T> {
        self.check_type(T::TYPE_ID, T::VERSION)?;
        self.0.private.into_option().and_then(PrivateValue::take).ok_or_else(|| {
            Code::Unsupported.error(format!(
                "`{}` is private to the plugin that made it; use components of one plugin together",
                T::TYPE_ID
            ))
        })
    }

    fn check_type(&self, id: &str, version: u32) -> Result<()> {
        if self.0.type_id.as_str() == id && self.0.version == version {
            return Ok(());
        }
        Err(Code::Unsupported.error(format!(
            "expected `{id}` version {version} but got `{}` version {}; use components that fit \
             each other",
            self.0.type_id, self.0.version
        )))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    #[derive(Debug, PartialEq, Serialize, serde::Deserialize)]
    struct Plain<const V: u32>(u8);
    impl<const V: u32> ParcelType for Plain<V> {
        const TYPE_ID: &'static str = "plain";
        const VERSION: u32 = V;
    }

    struct Lease(Arc<()>);
    impl ParcelType for Lease {
        const TYPE_ID: &'static str = "lease";
        const VERSION: u32 = 1;
    }

    #[test]
    fn another_version_is_refused_with_both_named() {
        let parcel = Parcel::portable(&Plain::<1>(7)).unwrap();
        assert_eq!(parcel.decode(), Ok(Plain::<1>(7)));
        let error = parcel.decode::<Plain<2>>().unwrap_err();
        assert_eq!(error.code(), Code::Unsupported);
        assert!(error.message().contains("version 2 but got `plain` version 1"), "{error}");
    }

    #[test]
    fn a_private_value_is_dropped_exactly_once() {
        let count = Arc::new(());
        drop(Parcel::private(Lease(count.clone())));
        assert!(Parcel::private(Lease(count.clone())).take::<Plain<1>>().is_err());
        let taken: Lease = Parcel::private(Lease(count.clone())).take().unwrap();
        assert_eq!(Arc::strong_count(&taken.0), 2);
    }
}
