//! What a factory's `check` hook is given.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::path::parse_directory;
use crate::abi::message::{Checked, Component};
use crate::error::{Code, Error, Result};

/// Lets a `check` hook report errors and notes by YAML path, and resolve relative paths.
///
/// A `key` is a path inside the config, such as `provider.paths[2]`, or empty for the whole config.
#[derive(Debug)]
pub struct Check {
    path: String,
    base_dir: Option<PathBuf>,
    notes: Vec<String>,
    slices: u32,
}

impl Check {
    pub(crate) fn new(component: &Component) -> Self {
        Self {
            path: component.path.clone(),
            base_dir: component.base_dir.clone(),
            notes: Vec::new(),
            slices: component.slices.max(1),
        }
    }

    pub(crate) fn finish(self, effective: Value) -> Checked {
        Checked { effective, notes: self.notes, slices: self.slices }
    }

    /// An [`InvalidArgument`](Code::InvalidArgument) error that starts with the YAML path of `key`.
    pub fn invalid(&self, key: &str, cause_and_remedy: impl Display) -> Error {
        Code::InvalidArgument.error(self.at_key(key, &cause_and_remedy))
    }

    /// Tells the user something about a valid `key`, such as that it has no effect.
    pub fn note(&mut self, key: &str, remark: impl Display) {
        self.notes.push(self.at_key(key, &remark));
    }

    /// Whether the spec was read from YAML, and not built in code.
    #[doc(hidden)]
    pub fn is_from_yaml(&self) -> bool {
        self.base_dir.is_some()
    }

    /// Makes the path at `key` absolute: from the config file's directory or, for a spec built in
    /// code, from the working directory.
    ///
    /// It expands `~/a` and `file:///a`. It refuses an empty path. It also refuses a path that does
    /// not exist and looks like a mistake, such as `$HOME/a` or `/a,/b`.
    pub fn absolute(&self, key: &str, path: &Path) -> Result<PathBuf> {
        let base = self.base_dir.as_deref().unwrap_or(Path::new(""));
        let path = parse_directory(path, base).map_err(|error| self.invalid(key, error))?;
        std::path::absolute(base.join(path))
            .map_err(|error| self.invalid(key, format!("{error}; write an absolute path")))
    }

    /// For a contract, how many slices its resource has.
    pub fn slices(&self) -> u32 {
        self.slices
    }

    /// For a resource, declares how many slices it will grant, if not 1.
    pub fn set_slices(&mut self, slices: u32) {
        self.slices = slices;
    }

    fn at_key(&self, key: &str, text: &dyn Display) -> String {
        let dot = if key.is_empty() { "" } else { "." };
        format!("{}{dot}{key}: {text}", self.path)
    }
}
