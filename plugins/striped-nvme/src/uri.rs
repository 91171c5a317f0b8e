//! Parses the text after `striped://`: the short form `NAME`, or the long form
//! `NAME?devs=DIR0,DIR1,...&unit=U[&rot=R]`.

use tutti_sdk::{Code, Error, Result};

/// The part of the long form after `?`.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Query<'a> {
    pub(crate) devs: Vec<&'a str>,
    pub(crate) unit_bytes: u64,
    /// Truncated to 32 bits, as in Tutti C++.
    pub(crate) rotation: Option<u32>,
}

/// Returns the object's path, and the query if `text` has the long form.
pub(crate) fn parse(text: &str) -> Result<(&str, Option<Query<'_>>)> {
    let Some((path, query)) = text.split_once('?') else { return Ok((text, None)) };
    let (mut devs, mut unit, mut rot) = (None, None, None);
    for pair in query.split('&') {
        let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
        let slot = match key {
            "devs" => &mut devs,
            "unit" => &mut unit,
            "rot" => &mut rot,
            _ => return Err(malformed(format!("`{key}` is not a key"))),
        };
        if slot.replace(value).is_some() {
            return Err(malformed(format!("`{key}` is given twice")));
        }
    }
    let missing = |key| malformed(format!("`{key}` is missing"));
    let devs: Vec<_> = devs.ok_or_else(|| missing("devs"))?.split(',').collect();
    if let Some(dev) = devs.iter().find(|dev| !dev.starts_with('/')) {
        return Err(malformed(format!("`{dev}` in `devs` is not an absolute path")));
    }
    let unit_bytes = decimal("unit", unit.ok_or_else(|| missing("unit"))?)?;
    let rotation = rot.map(|rot| decimal("rot", rot)).transpose()?.map(|rot| rot as u32);
    Ok((path, Some(Query { devs, unit_bytes, rotation })))
}

/// Formats the long form. It has no escapes, so this is `None` if a directory has a `,` or `&`.
pub(crate) fn long_name(
    path: &str,
    devs: &[String],
    unit_bytes: u64,
    rotation: u64,
) -> Option<String> {
    let is_plain = !devs.iter().any(|dev| dev.contains([',', '&']));
    is_plain.then(|| format!("{path}?devs={}&unit={unit_bytes}&rot={rotation}", devs.join(",")))
}

fn decimal(key: &str, text: &str) -> Result<u64> {
    let number = text.parse().ok().filter(|_| !text.starts_with('+'));
    number.ok_or_else(|| malformed(format!("`{key}` is `{text}`, not a decimal number")))
}

fn malformed(cause: String) -> Error {
    Code::InvalidArgument
        .error(format!("{cause}; write NAME, or NAME?devs=DIR0,DIR1,...&unit=BYTES[&rot=NUMBER]"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_come_in_any_order_and_the_rotation_is_cut_to_32_bits() {
        let query = Query { devs: vec!["/a", "/b=?"], unit_bytes: 4096, rotation: Some(5) };
        let name = parse("x/%41?rot=4294967301&unit=4096&devs=/a,/b=?").unwrap();
        assert_eq!(name, ("x/%41", Some(query)));
    }

    #[test]
    fn each_fault_is_named() {
        for (query, fault) in [
            ("", "`` is not a key"),
            ("devs=/a,/b", "`unit` is missing"),
            ("unit=1", "`devs` is missing"),
            ("devs=/a,&unit=1", "`` in `devs`"),
            ("devs=/a,b&unit=1", "`b` in `devs`"),
            ("devs=/a&unit=4K", "`unit` is `4K`"),
            ("devs=/a&unit=+1", "`unit` is `+1`"),
            ("devs=/a&unit=1&rot=-1", "`rot` is `-1`"),
            ("devs=/a&unit=1&unit=1", "`unit` is given twice"),
            ("devs=/a&unit=1&units=1", "`units` is not a key"),
        ] {
            let error = parse(&format!("a?{query}")).unwrap_err();
            assert!(error.message().contains(fault), "{error}");
        }
    }
}
