//! Specs, from a file's bytes to the effective dump, against plugins that exist only here.

mod built_in_code;
mod dump;
mod limits;
mod parser;
mod placement;
mod saved_files;
mod toy;
mod validator;

use tutti::{Code, Result, Spec};

/// A valid config, which tests break with [`edited`].
const BASE: &str = "\
storage:
  resources:
    - {id: rack, type: shelf, config: {bays: 1}}
  resolvers:
    - {id: names, type: labels, scheme: toy}
  datapaths:
    - {id: io, type: cart}
  backends:
    - {id: main, contract: narrow, resource: rack, resolver: names, datapath: io}
";

/// A text that occurs once, and its replacement.
type Edit<'a> = (&'a str, &'a str);

fn edited(edits: &[Edit<'_>]) -> String {
    edits.iter().fold(BASE.into(), |text, (old, new)| {
        assert_eq!(text.matches(old).count(), 1, "`{old}` in\n{text}");
        text.replace(old, new)
    })
}

fn dump_of(spec: Result<Spec>) -> Result<String> {
    Ok(spec?.validate()?.to_string())
}

/// The message of a failure, which for a config is always `InvalidArgument`.
#[track_caller]
fn refusal<T: std::fmt::Debug>(result: Result<T>) -> String {
    let error = result.unwrap_err();
    assert_eq!(error.code(), Code::InvalidArgument, "{error}");
    error.message().into()
}

#[track_caller]
fn assert_starts(message: &str, start: &str) {
    assert!(message.starts_with(start), "\n     got: {message}\nexpected: {start}");
    assert!(message.contains("; "), "no remedy in: {message}");
}
