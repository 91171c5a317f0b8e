//! What the targets share. Any panic ends a run, even one that a plugin would have caught.

mod allocator;
mod sandbox;

pub use sandbox::Sandbox;

tutti_sdk::link_plugin!(tutti_local_nvme::plugin);
tutti_sdk::link_plugin!(tutti_memfs::plugin);
tutti_sdk::link_plugin!(tutti_striped_nvme::plugin);

const EDIT_BYTES: usize = 12;
const EDITS_MAX: usize = 16;

/// Writes a target's first inputs to the directory `TUTTI_FUZZ_CORPUS`, if that is set.
pub fn write_seeds(seeds: impl IntoIterator<Item = impl AsRef<[u8]>>) {
    let Some(corpus) = std::env::var_os("TUTTI_FUZZ_CORPUS") else { return };
    for (number, seed) in seeds.into_iter().enumerate() {
        std::fs::write(std::path::Path::new(&corpus).join(format!("seed-{number}")), seed).unwrap();
    }
}

/// Decodes `input` as edits to stored data: a kind, two selectors of what to edit, and a value. The
/// `scale` byte shifts and inverts the value, as bugs cluster near 0 and near the largest number.
pub fn edits(input: &[u8]) -> impl Iterator<Item = (u8, u8, u8, u64)> {
    let edits = input.as_chunks::<EDIT_BYTES>().0.iter().take(EDITS_MAX);
    edits.map(|&[kind, which, at, scale, value @ ..]| {
        let value = u64::from_le_bytes(value) >> (scale % 64);
        (kind, which, at, if scale < 128 { value } else { !value })
    })
}

/// Single edits of each kind, with 1 and with the largest number.
pub fn edit_seeds() -> impl Iterator<Item = [u8; EDIT_BYTES]> {
    let variants = [0, 2, 64].into_iter().flat_map(|which| [(which, 0), (which, 129)]);
    variants.flat_map(|(which, scale)| {
        (0..20).map(move |kind| [kind, which, 1, scale, 1, 0, 0, 0, 0, 0, 0, 0])
    })
}

/// A record of the striped or raw backend with a valid checksum. `#` in `json` stands for `drive`, so that
/// one mutation changes all drives alike.
pub fn record(kind: &str, json: &str, drive: usize) -> Vec<u8> {
    let json = json.trim_ascii_end().replace('#', &drive.to_string());
    format!("{kind} 1 {:08x} {json}\n", crc_fast::crc32_iscsi(json.as_bytes())).into_bytes()
}
