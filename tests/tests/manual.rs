//! Checks the manual's links, and holds a copy of each of its Rust examples. The examples that need
//! a GPU are only compiled.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs};

use tutti::{Memory, Result, Stream, Target};

#[rustfmt::skip]
fn first_writes() -> Result<()> {
    use tutti::{MemoryKind, Request, StorageRuntime};

    let runtime = StorageRuntime::from_file("config/local.yaml")?;
    let target = runtime.create("file://cache/layer0", 1 << 20)?;
    let mut memory = runtime.allocate(8192, MemoryKind::Host)?;
    memory.bytes_mut()?.fill(7);

    let batch = runtime.submit(&[
        Request::write(&target, 0, &memory, 0..4096),
        Request::write(&target, 65536, &memory, 4096..8192),
    ])?;
    batch.wait().status()?;
    target.flush()?;
    Ok(())
}

#[rustfmt::skip]
#[allow(dead_code)]
fn paged<'a>(target: &'a Target, cache: &'a Memory, block_table: &'a [u32]) -> tutti::Request<'a> {
    use tutti::Request;
    let (layer_offset, block_bytes, page_bytes) = (0, 4096, 8192);
    Request::read(target, layer_offset, cache, 0..block_bytes).paged(block_table, block_bytes as u64, page_bytes)
}

#[rustfmt::skip]
#[allow(dead_code)]
fn on_a_stream() -> Result<()> {
    use tutti::{MemoryKind, Request, StorageRuntime};
    let runtime = StorageRuntime::from_file("config/gpu.yaml")?;
    let target = runtime.open("file://cache/chunk7")?;
    let pages = runtime.allocate(64 << 20, MemoryKind::Device)?;   // or register_raw
    let stream = runtime.create_stream()?;                         // or stream_from_raw

    let batch = runtime.submit_on(&stream, &[
        Request::read(&target, 0, &pages, 32768..65536),
        Request::read(&target, 32768, &pages, 0..32768),
    ])?;
    // Kernels launched on `stream` from here on see the data.
    batch.wait().status()?;
    Ok(())
}

#[rustfmt::skip]
#[allow(dead_code)]
fn in_a_graph(runtime: tutti::StorageRuntime, stream: Stream, timeout: Duration) -> Result<()> {
    let requests = Vec::new();
    let load = runtime.prepare(&requests)?;     // before the capture
    // cuStreamBeginCapture, your kernels ...
    load.launch(&stream)?;
    // ... more kernels, cuStreamEndCapture, and any number of cuGraphLaunch
    load.wait(0, timeout)?.status()?;           // runs count from 0
    Ok(())
}

#[test]
fn the_first_example_stores_its_bytes() {
    let directory = tempfile::tempdir().unwrap();
    env::set_current_dir(&directory).unwrap();
    fs::create_dir("config").unwrap();
    fs::write("config/local.yaml", include_str!("../../config/local.yaml")).unwrap();
    first_writes().unwrap();
    assert_eq!(fs::read("config/data/local/cache/layer0").unwrap()[65535..65537], [0, 7]);
}

/// The path and text of each Markdown file in `directory`, at any depth.
fn pages_in(directory: &Path) -> Vec<(PathBuf, String)> {
    let mut pages = Vec::new();
    for entry in fs::read_dir(directory).unwrap().map(|entry| entry.unwrap()) {
        let (path, kind) = (entry.path(), entry.file_type().unwrap());
        if kind.is_dir() {
            pages.extend(pages_in(&path));
        } else if kind.is_file() && path.extension() == Some("md".as_ref()) {
            pages.push(read_page(path));
        }
    }
    pages
}

fn read_page(path: PathBuf) -> (PathBuf, String) {
    let text = fs::read_to_string(&path).unwrap();
    (path, text)
}

fn manual() -> Vec<(PathBuf, String)> {
    let repository = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
    let mut pages = pages_in(&repository.join("docs"));
    pages.extend(["README.md", "CHANGELOG.md"].map(|name| read_page(repository.join(name))));
    pages
}

fn without_code_blocks(text: &str) -> String {
    text.split("```").step_by(2).collect()
}

/// Whether GitHub gives one of the page's headings this anchor.
fn has_anchor(text: &str, anchor: &str) -> bool {
    without_code_blocks(text).lines().filter(|line| line.starts_with('#')).any(|heading| {
        let title = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        title.chars().filter(|&c| c.is_alphanumeric() || c == '-' || c == '_').eq(anchor.chars())
    })
}

#[test]
fn the_manual_has_these_examples_and_no_others() {
    let bare = |text: &str| text.replace([' ', '\n', '&'], "");
    let here = bare(include_str!("manual.rs"));
    // The `plugin_builds` test compares the plugin guide's code with `examples/mirror`.
    for (path, text) in manual().iter().filter(|(path, _)| !path.ends_with("writing-a-plugin.md")) {
        for example in text.split("```").filter_map(|block| block.strip_prefix("rust\n")) {
            assert!(here.contains(&bare(example)), "{}:\n{example}", path.display());
        }
    }
}

#[test]
fn every_relative_link_leads_to_a_file_and_a_heading() {
    let mut broken = Vec::new();
    for (path, text) in manual() {
        let prose = without_code_blocks(&text);
        let links = prose.split("](").skip(1).filter_map(|rest| rest.split(')').next());
        for link in links.filter(|link| !link.contains("://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let linked = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
            let has_heading = || has_anchor(&fs::read_to_string(&linked).unwrap(), anchor);
            if !(linked.exists() && (anchor.is_empty() || has_heading())) {
                broken.push(format!("{}: {link}", path.display()));
            }
        }
    }
    assert!(broken.is_empty(), "broken links:\n{}", broken.join("\n"));
}
