//! Erasure labels, headers, maps, logs and the catalog, and then every use of the set.
#![no_main]

use tutti_fuzz::{edit_seeds, edits, write_seeds};

libfuzzer_sys::fuzz_target!(init: write_seeds(edit_seeds()), |input: &[u8]| {
    tutti_erasure::fuzzing::run(edits(input));
});
