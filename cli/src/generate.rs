//! `tutti generate`: the man pages and shell completions that a package carries.

use std::path::PathBuf;
use std::{fs, io};

use clap::CommandFactory;
use clap_complete::Shell;
use tutti::Error;

use crate::Command;
use crate::failure::Outcome;
use crate::paths;

const COMPLETIONS: [(Shell, &str); 3] = [
    (Shell::Bash, "bash-completion/completions/tutti"),
    (Shell::Fish, "fish/vendor_completions.d/tutti.fish"),
    (Shell::Zsh, "zsh/site-functions/_tutti"),
];

#[derive(clap::Args)]
pub(crate) struct Generate {
    /// Where they go, such as ~/.local/share
    #[arg(value_parser = paths::directory())]
    share: PathBuf,
}

impl Generate {
    pub(crate) fn run(self) -> Outcome {
        let action = format!("cannot write into {}", self.share.display());
        Ok(self.write().map_err(|error| Error::io(action, &error))?)
    }

    fn write(&self) -> io::Result<()> {
        for (shell, name) in COMPLETIONS {
            let (path, mut script) = (self.share.join(name), Vec::new());
            clap_complete::generate(shell, &mut Command::command(), "tutti", &mut script);
            fs::create_dir_all(path.with_file_name(""))?;
            fs::write(path, script)?;
        }
        let pages = self.share.join("man/man1");
        fs::create_dir_all(&pages)?;
        clap_mangen::generate_to(Command::command(), pages)
    }
}
