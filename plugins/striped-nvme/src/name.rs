//! The text after `striped://`: `NAME`, or `NAME?devs=DIR0,DIR1,...&unit=U[&rot=R]`.

use tutti_sdk::{Code, Error, Result};

/// A name, split up but not yet compared with any drive.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Name<'a> {
    pub(crate) path: &'a str,
    pub(crate) query: Option<Query<'a>>,
}

/// What the long form adds.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Query<'a> {
    pub(crate) devs: Vec<&'a str>,
    pub(crate) unit_bytes: u64,
    /// Cut to 32 bits, as in Tutti C++.
    pub(crate) rotation: Option<u32>,
}

impl<'a> Name<'a> {
    pub(crate) fn parse(text: &'a str) -> Result<Self> {
        let Some((path, query)) = text.split_once('?') else {
            return Ok(Self { path: text, query: None });
        };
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
        Ok(Self { path, query: Some(Query { devs, unit_bytes, rotation }) })
    }
}

/// The long form, unless a directory has a character that it cannot hold.
pub(crate) fn long(path: &str, devs: &[String], unit_bytes: u64, rotation: u64) -> Option<String> {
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
        let name = Name::parse("x/%41?rot=4294967301&unit=4096&devs=/a,/b=?").unwrap();
        assert_eq!(name, Name { path: "x/%41", query: Some(query) });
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
            let error = Name::parse(&format!("a?{query}")).unwrap_err();
            assert!(error.message().contains(fault), "{error}");
        }
    }
}
