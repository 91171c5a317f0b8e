//! The kind of accelerator, and the rule that ties it to `accel_id`.

use std::fmt;

use serde::Deserialize;
use tutti_sdk::config::parse;

use super::invalid;
use crate::Result;

/// The kind of accelerator that a runtime serves: `accelerator.profile`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
#[non_exhaustive]
pub enum Profile {
    /// No accelerator: host memory only.
    #[default]
    Host,
    /// An NVIDIA GPU.
    Cuda,
    /// A Moore Threads GPU. A spec with it validates, but no runtime can be created from it.
    Musa,
    /// A MetaX GPU. A spec with it validates, but no runtime can be created from it.
    Maca,
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Host => "HOST",
            Self::Cuda => "CUDA",
            Self::Musa => "MUSA",
            Self::Maca => "MACA",
        })
    }
}

/// Fills in the defaults of the profile and `accel_id`, and fails if the two contradict each other.
pub(super) fn accelerator(profile: Option<&str>, accel_id: Option<i32>) -> Result<(Profile, i32)> {
    let profile: Option<Profile> = parse("accelerator.profile", &profile.into())?;
    let names_a_gpu = accel_id.is_some_and(|id| id >= 0);
    let profile = profile.unwrap_or(if names_a_gpu { Profile::Cuda } else { Profile::Host });
    let message = match (profile, accel_id) {
        (Profile::Host, None | Some(-1)) => return Ok((profile, -1)),
        (_, Some(id @ ..-1)) => {
            format!("{id} is below -1; write an accelerator's index, or -1 with the HOST profile")
        }
        (Profile::Host, Some(id)) => format!(
            "{id} names an accelerator, but the profile is HOST; write -1, or set \
             `accelerator.profile` to CUDA"
        ),
        (_, Some(-1)) => format!(
            "-1 means no accelerator, but the profile is {profile}; write an index from 0, or set \
             `accelerator.profile` to HOST"
        ),
        (_, id) => return Ok((profile, id.unwrap_or(0))),
    };
    Err(invalid("runtime.accel_id", message))
}
