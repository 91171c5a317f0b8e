//! Whether a plugin's SDK and the host's agree on the binary interface.
#![allow(unsafe_code)]

use abi_stable::StableAbi;
use abi_stable::abi_stability::abi_checking::{
    CheckingGlobals, check_layout_compatibility_with_globals,
};
use abi_stable::library::LibHeader;
use abi_stable::type_layout::TypeLayout;
use tutti_sdk::VERSION;
use tutti_sdk::abi::RootRef;

use super::refusal;
use crate::Result;

/// The plugin's root module, if its SDK is this one, or an older or newer one of the same major.
pub(super) fn root_module(header: &LibHeader) -> Result<RootRef> {
    let theirs = header.version_strings().to_string();
    let mismatch = |cause: &str| {
        refusal(format!(
            "it was built with SDK {theirs} and this host with SDK {VERSION}, {cause}; rebuild it \
             with SDK {VERSION}"
        ))
    };
    if theirs.split('.').next() != VERSION.split('.').next() {
        return Err(mismatch("which is another major version"));
    }
    let layout = header.layout().ok_or_else(|| mismatch("and it hides its interface"))?;
    // The checker lets only its second argument have more methods, and either side may be newer.
    compare(RootRef::LAYOUT, layout)
        .or_else(|faults| compare(layout, RootRef::LAYOUT).map_err(|_| faults))
        .map_err(|faults| mismatch(&format!("and their interfaces differ ({faults})")))?;
    // SAFETY: the two layouts are equal but for appended fields and methods, whose presence
    // abi_stable tests at each use.
    let root = unsafe { header.init_root_module_with_unchecked_layout() };
    root.map_err(|_| mismatch("and it failed to start"))
}

fn compare(older: &'static TypeLayout, newer: &'static TypeLayout) -> Result<(), String> {
    // Shared globals would remember one plugin's layouts and hold the next plugin to them.
    let globals = CheckingGlobals::new();
    check_layout_compatibility_with_globals(older, newer, &globals).map_err(|errors| {
        // The whole report runs to tens of kilobytes.
        let report = errors.to_string();
        let mut faults: Vec<_> =
            report.lines().filter_map(|line| line.trim().strip_prefix("Error:")).collect();
        faults.dedup();
        faults.truncate(4);
        faults.join(", ")
    })
}

#[cfg(test)]
mod tests {
    use abi_stable::library::RootModule;
    use abi_stable::prefix_type::PrefixTypeTrait;
    use abi_stable::sabi_types::VersionStrings;

    use super::*;

    /// Why a plugin with this SDK version and a changed entry point is refused.
    macro_rules! refusal_of {
        ($version:literal) => {{
            #[repr(C)]
            #[derive(StableAbi)]
            #[sabi(kind(Prefix(prefix_ref = RootRef)))]
            struct Root {
                #[sabi(last_prefix_field)]
                plugin: u8,
            }
            impl RootModule for RootRef {
                abi_stable::declare_root_module_statics! {RootRef}
                const BASE_NAME: &'static str = "tutti_plugin";
                const NAME: &'static str = "tutti_plugin";
                const VERSION_STRINGS: VersionStrings = VersionStrings::new($version);
            }
            let header = LibHeader::from_module(Root { plugin: 0 }.leak_into_prefix());
            root_module(&header).err().unwrap().message().to_owned()
        }};
    }

    #[test]
    fn another_major_is_refused_with_both_versions() {
        let expected = format!(
            "it was built with SDK 10.1.0 and this host with SDK {VERSION}, which is another major \
             version; rebuild it with SDK {VERSION}"
        );
        assert_eq!(refusal_of!("10.1.0"), expected);
    }

    #[test]
    fn another_layout_is_refused_briefly_with_both_versions() {
        let reason = refusal_of!("1.99.0");
        assert!(
            reason.contains(&format!("SDK 1.99.0 and this host with SDK {VERSION}")),
            "{reason}"
        );
        assert!(reason.contains("their interfaces differ (") && !reason.contains("()"), "{reason}");
        assert!(reason.len() < 400, "{reason}");
    }
}
