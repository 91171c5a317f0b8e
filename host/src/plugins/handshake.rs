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
