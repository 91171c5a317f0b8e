//! Byte sizes, as people write them.

use std::fmt;
use std::str::FromStr;

use serde::de::{self, Unexpected, Visitor};
use serde::{Deserialize, Serialize};

use crate::error::{Code, Error};

const EXPECTED: &str = "a byte count or a size such as `512KiB`, below 16EiB";
const PREFIXES: [char; 6] = ['K', 'M', 'G', 'T', 'P', 'E'];
/// A fractional size with no unit, such as `447.1`, is refused below this and rounded above it.
const ROUNDED_BYTES_MIN: u64 = 1 << 20;

/// A number of bytes, written as a number or as text such as `512KiB`, `1.8 T`, `10MB` or `5e11`.
///
/// `KiB` and a bare `K` are 1024 bytes, `KB` is 1000, and case does not matter. The arithmetic is
/// exact, and the result is rounded down to a whole byte. Text that could mean two sizes, such as
/// `1,024MiB`, is refused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(transparent)]
pub struct ByteSize(
    /// The bytes.
    pub u64,
);

/// Why some text is not a size.
enum SizeError {
    Malformed,
    AmbiguousComma,
    /// A small fractional number of bytes, which probably means that a unit was left out.
    PartOfAByte,
}

impl SizeError {
    fn describe(&self, text: &str) -> String {
        match self {
            Self::Malformed => format!("`{text}` is not a size; write {EXPECTED}"),
            Self::AmbiguousComma => format!(
                "the comma in `{text}` could mark thousands or decimals; leave it out, or write a \
                 point"
            ),
            Self::PartOfAByte => {
                format!("`{text}` is not a whole number of bytes; add a unit, such as `GiB`")
            }
        }
    }
}

fn parse(text: &str) -> Result<u64, SizeError> {
    let text = text.trim().to_ascii_uppercase().replace('_', "");
    let number = text.trim_end_matches(char::is_alphabetic);
    let unit_bytes = unit_bytes(&text[number.len()..]).ok_or(SizeError::Malformed)?;
    let number = number.strip_prefix('+').unwrap_or(number).trim_end();
    let (mantissa, exponent) = number.split_once('E').unwrap_or((number, "0"));
    let (whole, fraction) = split_decimals(mantissa, unit_bytes)?;
    let (bytes, is_exact) =
        multiply(whole, fraction, exponent, unit_bytes).ok_or(SizeError::Malformed)?;
    let is_too_small_to_round =
        if unit_bytes == 1 { bytes < ROUNDED_BYTES_MIN } else { bytes == 0 };
    if !is_exact && is_too_small_to_round {
        return Err(SizeError::PartOfAByte);
    }
    Ok(bytes)
}

fn unit_bytes(unit: &str) -> Option<u128> {
    if matches!(unit, "" | "B" | "BYTE" | "BYTES") {
        return Some(1);
    }
    let power = PREFIXES.iter().position(|&prefix| unit.starts_with(prefix))? as u32 + 1;
    match &unit[1..] {
        "" | "I" | "IB" => Some(1024_u128.pow(power)),
        "B" => Some(1000_u128.pow(power)),
        _ => None,
    }
}

/// Splits a number at its decimal point, or at its decimal comma, as `df -h` prints in many locales.
fn split_decimals(number: &str, unit_bytes: u128) -> Result<(&str, &str), SizeError> {
    let at_lone_comma = number.split_once(',').filter(|(_, rest)| !rest.contains(','));
    match (number.split_once('.'), at_lone_comma) {
        (Some(parts), _) => Ok(parts),
        (None, Some(parts)) if strip_separators(number).is_none() => Ok(parts),
        (None, Some(_)) if unit_bytes > 1 => Err(SizeError::AmbiguousComma),
        (None, _) => Ok((number, "")),
    }
}

/// Removes the thousands separators from a whole number. `None` if one is misplaced.
fn strip_separators(whole: &str) -> Option<String> {
    let groups: Vec<_> = whole.split(|c: char| c == ',' || c.is_whitespace()).collect();
    let (first, rest) = groups.split_first()?;
    let starts_well = (1..=3).contains(&first.len()) && !first.starts_with('0');
    (rest.is_empty() || starts_well && rest.iter().all(|group| group.len() == 3))
        .then(|| groups.concat())
}

/// The size in bytes, rounded down, and whether it is exact.
fn multiply(whole: &str, fraction: &str, exponent: &str, unit_bytes: u128) -> Option<(u64, bool)> {
    let digits =
        Some(strip_separators(whole)? + fraction).filter(|digits| !digits.starts_with('+'))?;
    let product = digits.parse::<u128>().ok()?.checked_mul(unit_bytes)?;
    let exponent = exponent.parse::<i32>().ok()?.checked_sub(fraction.len().try_into().ok()?)?;
    let power = 10_u128.checked_pow(exponent.unsigned_abs())?;
    let (bytes, is_exact) = match exponent {
        0.. => (product.checked_mul(power)?, true),
        _ => (product / power, product.is_multiple_of(power)),
    };
    Some((bytes.try_into().ok()?, is_exact))
}

impl FromStr for ByteSize {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        parse(text).map(Self).map_err(|error| Code::InvalidArgument.error(error.describe(text)))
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
        f.write_str(EXPECTED)
    }

    fn visit_u64<E: de::Error>(self, bytes: u64) -> Result<ByteSize, E> {
        Ok(ByteSize(bytes))
    }

    fn visit_f64<E: de::Error>(self, bytes: f64) -> Result<ByteSize, E> {
        self.visit_str(&bytes.to_string())
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<ByteSize, E> {
        parse(text).map(ByteSize).map_err(|error| match error {
            SizeError::Malformed => E::invalid_value(Unexpected::Str(text), &self),
            error => E::custom(error.describe(text)),
        })
    }
}
