//! Byte sizes, as people write them.

use std::fmt;
use std::str::FromStr;

use serde::de::{self, Unexpected, Visitor};
use serde::{Deserialize, Serialize};

use crate::{Code, Error};

const FORM: &str = "a byte count or a size such as `512KiB`, below 16EiB";
const PREFIXES: [char; 6] = ['K', 'M', 'G', 'T', 'P', 'E'];

/// A number of bytes, written as an integer or as text such as `512KiB`, `1.5 GiB` or `10MB`.
///
/// `KiB` and a bare `K` are 1024 bytes, `KB` is 1000, and case does not matter. The arithmetic is
/// exact: a size that is not a whole number of bytes is refused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(transparent)]
pub struct ByteSize(
    /// The bytes.
    pub u64,
);

fn parse(text: &str) -> Option<u64> {
    let text = text.trim().to_ascii_uppercase();
    let (number, unit) =
        text.split_at(text.find(|c: char| c.is_alphabetic()).unwrap_or(text.len()));
    let scale: u128 = if matches!(unit, "" | "B") {
        1
    } else {
        let power = PREFIXES.iter().position(|&prefix| unit.starts_with(prefix))? as u32 + 1;
        match &unit[1..] {
            "" | "I" | "IB" => 1024_u128.pow(power),
            "B" => 1000_u128.pow(power),
            _ => return None,
        }
    };
    let number = number.trim_end();
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let scaled = format!("{whole}{fraction}").parse::<u128>().ok()?.checked_mul(scale)?;
    let divisor = 10_u128.checked_pow(u32::try_from(fraction.len()).ok()?)?;
    scaled.is_multiple_of(divisor).then(|| u64::try_from(scaled / divisor).ok())?
}

impl FromStr for ByteSize {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        parse(text).map(Self).ok_or_else(|| {
            Code::InvalidArgument.error(format!("`{text}` is not a whole size; write {FORM}"))
        })
    }
}

/// Rounded for reading, as in `1.5 GiB`.
impl fmt::Display for ByteSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = self.0.max(1).ilog(1024);
        let unit = 1024_u64.pow(power);
        let decimals = usize::from(!self.0.is_multiple_of(unit));
        f.pad(&match power.checked_sub(1) {
            None => format!("{} B", self.0),
            Some(index) => {
                format!("{:.decimals$} {}iB", self.0 as f64 / unit as f64, PREFIXES[index as usize])
            }
        })
    }
}

impl<'de> Deserialize<'de> for ByteSize {
    fn deserialize<D: de::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(SizeVisitor)
    }
}

struct SizeVisitor;

impl Visitor<'_> for SizeVisitor {
    type Value = ByteSize;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(FORM)
    }

    fn visit_u64<E: de::Error>(self, bytes: u64) -> Result<ByteSize, E> {
        Ok(ByteSize(bytes))
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<ByteSize, E> {
        parse(text).map(ByteSize).ok_or_else(|| E::invalid_value(Unexpected::Str(text), &self))
    }
}
