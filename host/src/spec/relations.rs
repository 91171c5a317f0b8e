//! The rules that span several entries: ids, references, contracts and schemes.

use std::collections::HashMap;

use tutti_sdk::abi::message::ContractRow;
use tutti_sdk::config::suggest;

use super::schema::{Entries, Entry, has_scheme};
use super::{cpp_compat, invalid};
use crate::Result;

/// The indexes of a backend's resource, resolver and datapath, each in its own list.
pub(super) type Links = [usize; 3];

/// The positions of the first value that occurs twice.
fn first_repeat<'a>(values: impl IntoIterator<Item = &'a String>) -> Option<(usize, usize)> {
    let mut seen = HashMap::new();
    values.into_iter().enumerate().find_map(|(at, value)| Some((seen.insert(value, at)?, at)))
}

pub(super) fn check_unique_ids(entries: &Entries) -> Result<()> {
    for list in [&entries.resources, &entries.resolvers, &entries.datapaths, &entries.backends] {
        if let Some((first, second)) = first_repeat(list.iter().map(|entry| &entry.id)) {
            let (first, second) = (&list[first], &list[second]);
            let message = format!("`{}` is also the id of {}; rename one", first.id, first.path);
            return Err(invalid(format!("{}.id", second.path), message));
        }
    }
    Ok(())
}

/// Resolves the ids that each backend names to indexes.
pub(super) fn link(entries: &Entries) -> Result<Vec<Links>> {
    let [resources, resolvers, datapaths] = entries.components();
    let links = entries.backends.iter().zip(&entries.references).map(|(backend, ids)| {
        let find = |list, id| find_id(list, id, &backend.path);
        Ok([find(resources, &ids[0])?, find(resolvers, &ids[1])?, find(datapaths, &ids[2])?])
    });
    links.collect()
}

fn find_id((key, list): (&str, &[Entry]), id: &str, backend_path: &str) -> Result<usize> {
    list.iter().position(|entry| entry.id == id).ok_or_else(|| {
        let remedy = match list {
            [] => format!("declare it in `storage.{key}s`"),
            _ => suggest(id, list.iter().map(|entry| &*entry.id)),
        };
        invalid(format!("{backend_path}.{key}"), format!("no {key} has the id `{id}`; {remedy}"))
    })
}

/// Checks the backend at `path`, whose resource has `slices` slices, against its contract.
pub(super) fn check_contract(
    path: &str,
    row: &ContractRow,
    entries: &Entries,
    [resource, resolver, datapath]: Links,
    slices: u32,
) -> Result<()> {
    let violation = |key: &str, need: String, found: String| {
        let cause = format!("the contract `{}` needs {need}, but {found}", row.name);
        Err(invalid(format!("{path}.{key}"), format!("{cause}; change that or the contract")))
    };
    let scheme = &entries.schemes[resolver];
    let (resource, resolver) = (&entries.resources[resource], &entries.resolvers[resolver]);
    for (key, wanted, Entry { path, type_name, .. }) in [
        ("resource", &row.resource, resource),
        ("resolver", &row.resolver, resolver),
        ("datapath", &row.datapath, &entries.datapaths[datapath]),
    ] {
        if wanted != type_name {
            let found = format!("{path}.type is `{type_name}`");
            return violation(key, format!("a `{wanted}` {key}"), found);
        }
    }
    if !(row.min_slices..=row.max_slices).contains(&slices) {
        return violation("resource", slice_range(row), format!("{} has {slices}", resource.path));
    }
    if !has_scheme(scheme, &row.scheme) && !cpp_compat::is_later_scheme(&row.name, scheme) {
        let need = format!("the scheme `{0}` or `{0}+suffix`", row.scheme);
        return violation("resolver", need, format!("{}.scheme is `{scheme}`", resolver.path));
    }
    Ok(())
}

fn slice_range(row: &ContractRow) -> String {
    match (row.min_slices, row.max_slices) {
        (1, 1) => "1 slice".into(),
        (min, max) if min == max => format!("{min} slices"),
        (min, u32::MAX) => format!("{min} or more slices"),
        (min, max) => format!("{min} to {max} slices"),
    }
}

pub(super) fn check_schemes(Entries { resolvers, schemes, .. }: &Entries) -> Result<()> {
    let path = |index: usize| format!("{}.scheme", resolvers[index].path);
    if let Some(index) = schemes.iter().position(|scheme| !is_scheme(scheme)) {
        let remedy = "start with a-z, and go on with a-z, 0-9, `+`, `.` or `-`";
        let message = format!("`{}` is not a URI scheme; {remedy}", schemes[index]);
        return Err(invalid(path(index), message));
    }
    if let Some((first, second)) = first_repeat(schemes) {
        let (other, scheme) = (&resolvers[first].path, &schemes[first]);
        let remedy = format!("add a suffix, as in `{scheme}+b`");
        let message = format!("`{scheme}` is also the scheme of {other}; {remedy}");
        return Err(invalid(path(second), message));
    }
    Ok(())
}

fn is_scheme(text: &str) -> bool {
    text.starts_with(|first: char| first.is_ascii_lowercase())
        && text.chars().all(|c| matches!(c, 'a'..='z' | '0'..='9' | '+' | '.' | '-'))
}

/// No component may serve two backends: a resolver or a datapath is built for one backend's
/// contract and config, and a resource's grant is sized for one datapath.
pub(super) fn check_nothing_shared(entries: &Entries, links: &[Links]) -> Result<()> {
    for (slot, (key, list)) in entries.components().into_iter().enumerate() {
        if let Some((first, second)) = first_repeat(links.iter().map(|it| &list[it[slot]].id)) {
            let (id, other) = (&list[links[first][slot]].id, &entries.backends[first].path);
            let message = format!("`{id}` already serves {other}; give each backend its own {key}");
            return Err(invalid(format!("{}.{key}", entries.backends[second].path), message));
        }
    }
    Ok(())
}

pub(super) fn check_all_used(entries: &Entries, links: &[Links]) -> Result<()> {
    for (slot, (_, list)) in entries.components().into_iter().enumerate() {
        let is_unused = |&index: &usize| links.iter().all(|links| links[slot] != index);
        if let Some(Entry { path, id, .. }) = (0..list.len()).find(is_unused).map(|at| &list[at]) {
            let message = format!("no backend uses `{id}`; remove it, or name it in a backend");
            return Err(invalid(path, message));
        }
    }
    Ok(())
}
