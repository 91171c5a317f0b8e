use super::*;

#[test]
fn the_commands_of_the_guide_run() {
    let sandbox = sandbox();
    fill(&open(&sandbox, "data/0 data/1", "tenant-a"), 2);
    let blocks = crate::manual::blocks("docs/operate/store.md", "sh").concat();
    let lines: Vec<_> = blocks.lines().filter(|line| line.starts_with("tutti store")).collect();
    let script = lines.join("\n").replace("/mnt/nvme", "data/").replace("/kv", "");
    sandbox.shell(&format!("set -e\n{}", script.replace("tutti ", "$TUTTI ")), 0, "");
    let status = sandbox.json("store stat data/0 data/1");
    assert_eq!((&status["keys"], &status["capacity_bytes"]), (&0.into(), &(1_u64 << 40).into()));
}
