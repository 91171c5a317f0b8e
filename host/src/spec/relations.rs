//! The rules between entries: ids, references, contracts and schemes.

use std::collections::HashMap;
use std::hash::Hash;

use tutti_sdk::abi::message::ContractRow;
use tutti_sdk::config::suggest;

use super::schema::{At, Entries};
use super::{cpp, invalid};
use crate::Result;

/// The indexes of a backend's components in their lists.
#[derive(Clone, Copy)]
pub(super) struct Links {
    pub(super) resource: usize,
    pub(super) resolver: usize,
    pub(super) datapath: usize,
}

/// One of the three lists that backends refer to.
struct Group<'a> {
    /// The backend's key that refers to it.
    key: &'static str,
    ids: Vec<&'a str>,
    index: fn(&Links) -> usize,
}

fn groups(entries: &Entries) -> [Group<'_>; 3] {
    let resources = entries.resources.iter().map(|at| &*at.entry.id.0).collect();
    let resolvers = entries.resolvers.iter().map(|at| &*at.entry.id.0).collect();
    let datapaths = entries.datapaths.iter().map(|at| &*at.entry.id.0).collect();
    [
        Group { key: "resource", ids: resources, index: |links| links.resource },
        Group { key: "resolver", ids: resolvers, index: |links| links.resolver },
        Group { key: "datapath", ids: datapaths, index: |links| links.datapath },
    ]
}

impl Group<'_> {
    fn find(&self, backend: &str, id: &str) -> Result<usize> {
        let key = self.key;
        self.ids.iter().position(|known| *known == id).ok_or_else(|| {
            let remedy = if self.ids.is_empty() {
                format!("declare it in `storage.{key}s`")
            } else {
                suggest(id, self.ids.iter().copied())
            };
            invalid(format!("{backend}.{key}"), format!("no {key} has the id `{id}`; {remedy}"))
        })
    }
}

/// The positions of the first value that occurs twice.
fn first_repeat<T: Eq + Hash>(values: impl IntoIterator<Item = T>) -> Option<(usize, usize)> {
    let mut seen = HashMap::new();
    values.into_iter().enumerate().find_map(|(at, value)| Some((seen.insert(value, at)?, at)))
}

pub(super) fn ids_are_unique(entries: &Entries) -> Result<()> {
    let backends = ("backend", entries.backends.iter().map(|at| &*at.entry.id.0).collect());
    let lists = groups(entries).map(|group| (group.key, group.ids));
    for (key, ids) in lists.into_iter().chain([backends]) {
        if let Some((first, again)) = first_repeat(&ids) {
            return Err(invalid(
                format!("storage.{key}s[{again}].id"),
                format!("`{}` is also the id of storage.{key}s[{first}]; rename one", ids[first]),
            ));
        }
    }
    Ok(())
}

/// Follows every backend's references.
pub(super) fn link(entries: &Entries) -> Result<Vec<Links>> {
    let [resources, resolvers, datapaths] = groups(entries);
    let links = entries.backends.iter().map(|At { path, entry }| {
        Ok(Links {
            resource: resources.find(path, &entry.resource.0)?,
            resolver: resolvers.find(path, &entry.resolver.0)?,
            datapath: datapaths.find(path, &entry.datapath.0)?,
        })
    });
    links.collect()
}

/// Checks the backend at `path`, whose resource has `slices`, against its contract's row.
pub(super) fn contract_holds(
    path: &str,
    row: &ContractRow,
    entries: &Entries,
    links: Links,
    slices: u32,
) -> Result<()> {
    let broken = |key: &str, need: String, found: String| {
        let cause = format!("the contract `{}` needs {need}, but {found}", row.name);
        Err(invalid(format!("{path}.{key}"), format!("{cause}; change that or the contract")))
    };
    let resource = &entries.resources[links.resource];
    let resolver = &entries.resolvers[links.resolver];
    let datapath = &entries.datapaths[links.datapath];
    for (key, wanted, at, found) in [
        ("resource", &row.resource, &resource.path, &resource.entry.r#type.0),
        ("resolver", &row.resolver, &resolver.path, &resolver.entry.r#type.0),
        ("datapath", &row.datapath, &datapath.path, &datapath.entry.r#type.0),
    ] {
        if wanted != found {
            return broken(key, format!("a `{wanted}` {key}"), format!("{at}.type is `{found}`"));
        }
    }
    if !(row.min_slices..=row.max_slices).contains(&slices) {
        return broken("resource", slice_range(row), format!("{} has {slices}", resource.path));
    }
    let scheme = &resolver.entry.scheme.0;
    if !has_scheme(scheme, &row.scheme) && !cpp::is_later_scheme(&row.name, scheme) {
        let need = format!("the scheme `{0}` or `{0}+suffix`", row.scheme);
        return broken("resolver", need, format!("{}.scheme is `{scheme}`", resolver.path));
    }
    Ok(())
}

/// Whether `scheme` is `base`, with or without a suffix such as `+fast`.
pub(super) fn has_scheme(scheme: &str, base: &str) -> bool {
    let suffix = scheme.strip_prefix(base);
    suffix.is_some_and(|rest| rest.is_empty() || (rest.starts_with('+') && rest != "+"))
}

fn slice_range(row: &ContractRow) -> String {
    match (row.min_slices, row.max_slices) {
        (1, 1) => "1 slice".into(),
        (min, max) if min == max => format!("{min} slices"),
        (min, u32::MAX) => format!("{min} or more slices"),
        (min, max) => format!("{min} to {max} slices"),
    }
}

pub(super) fn schemes_are_sound(entries: &Entries) -> Result<()> {
    let resolvers = &entries.resolvers;
    if let Some(At { path, entry }) = resolvers.iter().find(|at| !is_scheme(&at.entry.scheme.0)) {
        let remedy = "start with a-z, and go on with a-z, 0-9, `+`, `.` or `-`";
        let message = format!("`{}` is not a URI scheme; {remedy}", entry.scheme.0);
        return Err(invalid(format!("{path}.scheme"), message));
    }
    if let Some((first, again)) = first_repeat(resolvers.iter().map(|at| &at.entry.scheme.0)) {
        let (other, scheme) = (&resolvers[first].path, &resolvers[first].entry.scheme.0);
        return Err(invalid(
            format!("{}.scheme", resolvers[again].path),
            format!("`{scheme}` is also the scheme of {other}; add a suffix, as in `{scheme}+b`"),
        ));
    }
    Ok(())
}

fn is_scheme(text: &str) -> bool {
    text.starts_with(|first: char| first.is_ascii_lowercase())
        && text.chars().all(|c| matches!(c, 'a'..='z' | '0'..='9' | '+' | '.' | '-'))
}

/// A resolver or a datapath is built for one backend's contract and config, and a resource's grant
/// is sized for one datapath.
pub(super) fn nothing_is_shared(entries: &Entries, links: &[Links]) -> Result<()> {
    for Group { key, ids, index } in groups(entries) {
        if let Some((first, again)) = first_repeat(links.iter().map(index)) {
            let (id, other) = (ids[index(&links[first])], &entries.backends[first].path);
            return Err(invalid(
                format!("{}.{key}", entries.backends[again].path),
                format!("`{id}` already serves {other}; give each backend its own {key}"),
            ));
        }
    }
    Ok(())
}

pub(super) fn everything_is_used(entries: &Entries, links: &[Links]) -> Result<()> {
    for Group { key, ids, index } in groups(entries) {
        if let Some(idle) = (0..ids.len()).find(|&at| links.iter().all(|links| index(links) != at))
        {
            return Err(invalid(
                format!("storage.{key}s[{idle}]"),
                format!("no backend uses `{}`; remove it, or name it in a backend", ids[idle]),
            ));
        }
    }
    Ok(())
}
