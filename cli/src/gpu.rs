//! Choosing a GPU, and telling a missing one from a failure.

use tutti::{Profile, Spec};

use crate::failure::{Failure, Outcome};

/// Makes `spec` use a GPU: the one asked for, or else its own, or else the first.
pub(crate) fn require(spec: Spec, asked: Option<u16>) -> Outcome<Spec> {
    let own = spec.validate()?.accel_id();
    let id = asked.map_or(own.max(0), i32::from);
    let cause = match tutti::accelerators()?.len() {
        0 => "none was found; run it on a machine with an NVIDIA GPU and driver".into(),
        present if id as usize >= present => format!("{present} were found; pass a lower --gpu"),
        _ => return Ok(spec.profile(Profile::Cuda).accel_id(id)),
    };
    Err(Failure::Skipped(format!("this needs GPU {id}: {cause}")))
}
