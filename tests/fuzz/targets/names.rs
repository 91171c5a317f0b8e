//! URIs of files, striped objects and memfs: none may reach outside the granted directories.
//!
//! Each line of the input is a letter for a call, and its URIs.
#![no_main]

use std::sync::LazyLock;

use tutti_fuzz::{Sandbox, write_seeds};

static SANDBOX: LazyLock<Sandbox> = LazyLock::new(Sandbox::default);

fn seeds() -> impl Iterator<Item = String> {
    let uris = [
        "file://a/b",
        "file://@/local/./a",
        "file://@/outside/../local/a",
        "file://../outside/a",
        "file://up/a",
        "file://link",
        "striped://a/b",
        "striped://a.shard0/b",
        "striped://up/a?devs=@/d0,@/d1&unit=4096",
        "striped://a?devs=@/d0/x,@/d1/up&unit=4096&rot=1",
        "striped://a?devs=@/d0/x,@/d1/x&unit=4096&rot=1",
        "memfs://a",
        "MEMFS://4096",
    ];
    uris.into_iter().map(|uri| {
        let scheme = uri.split(':').next().unwrap_or_default();
        format!("c{uri}\no{uri}\nl{scheme}://\nl{uri}\nm{uri} {scheme}://z\nr{scheme}://z\nr{uri}")
    })
}

fn call(line: &str) -> Option<()> {
    let (runtime, (verb, uri)) = (&SANDBOX.runtime, line.split_at_checked(1)?);
    let check = |uri: &str, size| {
        // A name of digits there is a size.
        if !uri.to_ascii_lowercase().starts_with("memfs") {
            SANDBOX.expect_no_secret(size);
        }
    };
    match verb {
        "c" => {
            let target = runtime.create(uri, 1).ok()?;
            let reopened = runtime.open(target.long_uri()).and_then(|target| target.size());
            assert_eq!(reopened, Ok(1), "a new object's long URI does not open it");
        }
        "l" => runtime.list(uri).ok()?.iter().for_each(|object| check(uri, object.size)),
        "m" => uri.split_once(' ').and_then(|(from, to)| runtime.rename(from, to).ok())?,
        "r" => runtime.remove(uri).ok()?,
        _ => check(uri, runtime.open(uri).ok()?.size().ok()?),
    }
    Some(())
}

libfuzzer_sys::fuzz_target!(init: write_seeds(seeds()), |input: &[u8]| {
    let Some(text) = SANDBOX.expand(input) else { return };
    SANDBOX.reset();
    text.lines().take(8).for_each(|line| _ = call(line));
    SANDBOX.expect_confined();
});
