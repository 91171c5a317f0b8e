//! Paths, as people type them in a config, on the command line and in Python.
//!
//! A path that exists is accepted as it is, however odd. One that does not exist is refused if it
//! looks like a mistake, because creating it would put data on the wrong drive. Each error gives a
//! cause and a remedy. Parsing a result again gives the same path.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use percent_encoding::percent_decode;

use super::home::home_of;

/// Expands `~`, `~user` and `file:` URIs, and trims the spaces around a path. A relative result
/// stays relative; `base` is only where its existence is tested.
pub fn parse_path(typed: &Path, base: &Path) -> Result<PathBuf, String> {
    let text = bytes(typed).trim_ascii();
    let first_name = text.split(|&byte| byte == b'/').next().unwrap_or_default();
    if text.is_empty() {
        return Err("the path is empty; write one".into());
    }
    if first_name != b"~" && exists(base, typed) {
        return Ok(typed.into());
    }
    if let Some(user) = first_name.strip_prefix(b"~") {
        let home = home_of(user).ok_or_else(|| {
            let tilde = path(first_name).display();
            format!(
                "`{tilde}` has no home directory; write the path in full, or start it with `./`"
            )
        })?;
        return Ok(path(&[bytes(&home), &text[first_name.len()..]].concat()).into());
    }
    match (first_name.strip_suffix(b":"), &text[first_name.len()..]) {
        (Some(scheme), rest @ [b'/', ..]) if scheme.eq_ignore_ascii_case(b"file") => {
            decode_file_uri(rest).map_err(|cause| format!("`{}` {cause}", typed.display()))
        }
        (Some(_), [b'/', b'/', ..]) => {
            Err(format!("`{}` is a URI; write a path on this machine", typed.display()))
        }
        _ if text.starts_with(b"$") && !exists(base, path(first_name)) => Err(unexpanded(typed)),
        _ => Ok(path(text).into()),
    }
}

/// As [`parse_path`], for a directory or a device. It also refuses a component that does not exist
/// and looks like a list, a shell pattern or a shell variable.
pub fn parse_directory(typed: &Path, base: &Path) -> Result<PathBuf, String> {
    let directory = parse_path(typed, base)?;
    let new = directory.ancestors().take_while(|ancestor| !exists(base, ancestor));
    for (depth, ancestor) in new.enumerate() {
        let name = ancestor.file_name().unwrap_or_default().as_bytes();
        let (is_first, is_last) = (bytes(ancestor) == name, depth == 0);
        let cause = match name {
            _ if has_variable(name) && !bytes(&directory).starts_with(b"./") => {
                return Err(unexpanded(typed));
            }
            [mark @ (b'[' | b'"' | b'\''), ..] if is_first => {
                format!("starts with `{}`", char::from(*mark))
            }
            _ if name.iter().any(|byte| b"*?".contains(byte)) || ends_in_a_range(name) => {
                "has a shell's pattern, which is not expanded".into()
            }
            _ if name.contains(&b',') => "has a comma".into(),
            _ if name.contains(&b';') => "has a semicolon".into(),
            [.., b':'] | [.., b':', b'~'] if !is_last => "has a colon before a path".into(),
            [.., b' ' | b'\n'] | [.., b' ', b'~'] if !is_last => "has a space before a path".into(),
            _ => continue,
        };
        return Err(format!(
            "`{}` {cause}, so it may not be one path; give each drive as an item of a list, or make \
             the directory first if that is its name",
            typed.display()
        ));
    }
    Ok(directory)
}

/// As [`parse_directory`] from the working directory, but also accepts several absolute paths with
/// commas between them.
pub fn parse_directories(typed: &Path) -> Result<Vec<PathBuf>, String> {
    let parse = |typed| parse_directory(typed, Path::new(""));
    parse(typed).map(|one| vec![one]).or_else(|cause| {
        let items = bytes(typed).split(|&byte| byte == b',');
        let full = items.map(|item| parse(path(item)).ok().filter(|path| path.is_absolute()));
        full.collect::<Option<_>>().ok_or(cause)
    })
}

/// `rest` is what follows `file:`.
fn decode_file_uri(rest: &[u8]) -> Result<PathBuf, String> {
    let (host, encoded) = rest.strip_prefix(b"//").map_or((&[][..], rest), |rest| {
        rest.split_at(rest.iter().position(|&byte| byte == b'/').unwrap_or(rest.len()))
    });
    if !(host.is_empty() || host.eq_ignore_ascii_case(b"localhost")) || encoded.is_empty() {
        let host = path(host).display();
        return Err(format!("is a URI with the host `{host}`; write a path, or `file:///PATH`"));
    }
    if encoded.contains(&b'?') || encoded.contains(&b'#') {
        return Err("is a URI with a query or a fragment; write a plain path".into());
    }
    Ok(path(&percent_decode(encoded).collect::<Vec<_>>()).into())
}

fn has_variable(name: &[u8]) -> bool {
    let starts_one = |pair: &[u8]| matches!(pair, [b'$', b'{' | b'(' | b'_' | b'A'..=b'Z']);
    name.starts_with(b"$") || name.windows(2).any(starts_one)
}

/// Whether `name` ends in digits or a range in brackets or braces, as `nvme[01]` and `nvme{0..3}` do.
fn ends_in_a_range(name: &[u8]) -> bool {
    let [start @ .., b']' | b'}'] = name else { return false };
    let inside = start.iter().rev().take_while(|byte| b"0123456789.-".contains(byte)).count();
    inside > 0 && matches!(start[..start.len() - inside], [.., b'[' | b'{'])
}

fn unexpanded(typed: &Path) -> String {
    format!("`$` is not expanded in `{}`; write the path in full", typed.display())
}

fn exists(base: &Path, path: &Path) -> bool {
    base.join(path).symlink_metadata().is_ok()
}

fn bytes(path: &Path) -> &[u8] {
    path.as_os_str().as_bytes()
}

fn path(bytes: &[u8]) -> &Path {
    OsStr::from_bytes(bytes).as_ref()
}
