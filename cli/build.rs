//! Records how the program was compiled, which benchmark reports disclose.

use std::env;
use std::process::Command;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let compiler = Command::new(env::var("RUSTC")?).arg("--version").output()?.stdout;
    let description = format!(
        "{}, opt-level {} {}",
        String::from_utf8(compiler)?.trim(),
        env::var("OPT_LEVEL")?,
        env::var("CARGO_ENCODED_RUSTFLAGS")?.replace('\x1f', " ")
    );
    println!("cargo::rustc-env=TUTTI_BUILD={}", description.trim());
    println!("cargo::rerun-if-changed=build.rs");
    Ok(())
}
