//! `tutti generate`: writes man pages and shell completions.

use std::path::PathBuf;
use std::{fs, io};

use clap::Command;
use clap_complete::Shell;
use tutti::Error;

use crate::args;
use crate::failure::CommandResult;

const COMPLETIONS: [(Shell, &str); 3] = [
    (Shell::Bash, "bash-completion/completions/tutti"),
    (Shell::Fish, "fish/vendor_completions.d/tutti.fish"),
    (Shell::Zsh, "zsh/site-functions/_tutti"),
];

#[derive(clap::Args)]
pub(crate) struct Generate {
    /// The directory to write them under, such as ~/.local/share
    #[arg(value_parser = args::directory())]
    share: PathBuf,
}

impl Generate {
    pub(crate) fn run(self, tutti: Command) -> CommandResult {
        let action = format!("cannot write into {}", self.share.display());
        Ok(self.write(tutti).map_err(|error| Error::io(action, &error))?)
    }

    fn write(&self, tutti: Command) -> io::Result<()> {
        for (shell, name) in COMPLETIONS {
            let (path, mut script) = (self.share.join(name), Vec::new());
            clap_complete::generate(shell, &mut tutti.clone(), "tutti", &mut script);
            fs::create_dir_all(path.with_file_name(""))?;
            fs::write(path, script)?;
        }
        let pages = self.share.join("man/man1");
        fs::create_dir_all(&pages)?;
        clap_mangen::generate_to(tutti, pages)
    }
}
