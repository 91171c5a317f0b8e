//! Config errors, each with its YAML path and a suggested remedy.

use std::fmt::{self, Display};

use serde::de::{self, Expected, Unexpected};

use crate::error::{Code, Error};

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

/// The name in `known` of which `name` is probably a misspelling.
#[doc(hidden)]
pub fn nearest<'a>(name: &str, known: &[&'a str]) -> Option<&'a str> {
    // The distance takes time in proportion to both lengths, so a very long input is cut short.
    let name = name.chars().take(80).collect::<String>().to_lowercase();
    let distance = |other: &str| strsim::osa_distance(&name, &other.to_lowercase());
    let nearest = known.iter().copied().min_by_key(|other| distance(other));
    nearest.filter(|near| distance(near) <= near.len().max(name.len()).div_ceil(3))
}

#[derive(Debug)]
pub(super) struct ParseError {
    /// The YAML path from the parsed node down to the error, such as `.paths[2]`.
    path: String,
    message: String,
}

impl ParseError {
    /// Prepends a segment to the path, as the error passes up through a list or a mapping.
    pub(super) fn under(mut self, segment: fmt::Arguments<'_>) -> Self {
        self.path.insert_str(0, &segment.to_string());
        self
    }

    pub(super) fn into_error(self, path: &str) -> Error {
        let full = format!("{path}{}", self.path);
        let place = if full.is_empty() { "root" } else { full.trim_start_matches('.') };
        Code::InvalidArgument.error(format!("{place}: {}", self.message))
    }
}

impl de::Error for ParseError {
    fn custom<T: Display>(message: T) -> Self {
        Self { path: String::new(), message: message.to_string() }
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
        Self::custom(format!("unknown key `{key}`; {}", suggest(key, known.iter().copied())))
    }

    fn missing_field(key: &'static str) -> Self {
        Self::custom(format!("missing key `{key}`; add it"))
    }
}

impl Display for ParseError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for ParseError {}
