//! Erasure labels, headers, maps, logs and the catalog, and then every use of the set.
#![no_main]

use tutti_fuzz::{edit_seeds, edits, sow};

libfuzzer_sys::fuzz_target!(init: sow(edit_seeds()), |input: &[u8]| {
    tutti_erasure::fuzzing::run(edits(input));
});
