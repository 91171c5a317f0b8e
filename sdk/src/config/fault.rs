//! What went wrong in a config, and where.

use std::fmt::{self, Display};

use serde::de::{self, Expected, Unexpected};

use crate::{Code, Error};

/// The remedy for a name that is not known: "did you mean `x`?" if one of `known` is close,
/// otherwise the list of them.
pub fn suggest<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let known: Vec<_> = known.into_iter().collect();
    match nearest(name, &known) {
        Some(near) => format!("did you mean `{near}`?"),
        None if known.is_empty() => "remove it, as none is taken here".into(),
        None => format!("use one of `{}`", known.join("`, `")),
    }
}

/// The one of `known` that `name` is likely a misspelling of.
#[doc(hidden)]
pub fn nearest<'a>(name: &str, known: &[&'a str]) -> Option<&'a str> {
    // Names are short, and the distance costs the product of both lengths.
    let name = name.chars().take(80).collect::<String>().to_lowercase();
    let distance = |other: &str| strsim::osa_distance(&name, &other.to_lowercase());
    let nearest = known.iter().copied().min_by_key(|other| distance(other));
    nearest.filter(|near| distance(near) <= near.len().max(name.len()).div_ceil(3))
}

#[derive(Debug)]
pub(super) struct Fault {
    /// The steps from the parsed node down to the fault, such as `.paths[2]`.
    steps: String,
    message: String,
}

impl Fault {
    pub(super) fn under(mut self, step: impl Display) -> Self {
        self.steps.insert_str(0, &step.to_string());
        self
    }

    pub(super) fn into_error(self, path: &str) -> Error {
        let full = format!("{path}{}", self.steps);
        let place = if full.is_empty() { "root" } else { full.trim_start_matches('.') };
        Code::InvalidArgument.error(format!("{place}: {}", self.message))
    }

    pub(super) fn unknown_key(key: &str, known: &[&str]) -> Self {
        de::Error::custom(format!("unknown key `{key}`; {}", suggest(key, known.iter().copied())))
    }
}

impl de::Error for Fault {
    fn custom<T: Display>(message: T) -> Self {
        Self { steps: String::new(), message: message.to_string() }
    }

    fn invalid_type(found: Unexpected<'_>, expected: &dyn Expected) -> Self {
        Self::custom(match found {
            Unexpected::Unit => format!("the value is empty; write {expected}"),
            Unexpected::Seq => format!("found a list; write {expected}"),
            Unexpected::Map => format!("found a mapping; write {expected}"),
            found => format!("found {found}; write {expected}"),
        })
    }

    fn invalid_value(found: Unexpected<'_>, expected: &dyn Expected) -> Self {
        Self::invalid_type(found, expected)
    }

    fn unknown_variant(value: &str, known: &'static [&'static str]) -> Self {
        Self::custom(format!("unknown value `{value}`; {}", suggest(value, known.iter().copied())))
    }

    fn unknown_field(key: &str, known: &'static [&'static str]) -> Self {
        Self::unknown_key(key, known)
    }

    fn missing_field(key: &'static str) -> Self {
        Self::custom(format!("missing key `{key}`; add it"))
    }
}

impl Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Fault {}
