#!/usr/bin/env bash
# Runs a config in the style of Tutti C++ (CUDA, nvme-service, striped) on GPU 0, from two processes
# at once, and checks that the daemon never holds a compute context.
#
#   scripts/check_daemon_on_gpu.sh [TUTTI]    # scratch files go under $TMPDIR
set -euo pipefail
tutti=$(realpath "$(command -v "${1:-tutti}")")
nvidia-smi -L || { echo "skipped: no GPU" >&2; exit 77; }
work=$(mktemp -d)
trap 'kill $(jobs -p) 2>/dev/null || true; wait; rm -rf "$work"' EXIT
cd "$work"
fail() { echo "FAILED: $1" >&2; exit 1; }

cat >daemon.yaml <<YAML
grpc: {endpoint: "127.0.0.1:0"}
accelerators: [{accel_id: 0, view_root: gpu0}]
nvmes:
  - {device_id: 2, backing_mount_path: d2, create: true}
  - {device_id: 5, backing_mount_path: d5, create: true}
YAML
"$tutti" daemon --config daemon.yaml >ready &
daemon=$!
until [ -s ready ]; do kill -0 $daemon || fail "the daemon did not start"; sleep 0.1; done
endpoint=$(cut -d' ' -f4 ready)

cat >client.yaml <<YAML
accelerator: {profile: CUDA}
runtime: {accel_id: 0}
storage:
  resources:
    - id: drives
      type: nvme
      provider: {type: nvme-service, endpoint: "$endpoint"}
      allocation: {selection: striped, device_ids: [5, 2], queues_per_controller: 8}
  resolvers: [{id: names, type: striped-file, scheme: striped}]
  datapaths: [{id: io, type: striped-local-nvme, config: {threads_per_block: 8}}]
  backends:
    - {id: kv, contract: striped-local-nvme, resource: drives, resolver: names, datapath: io,
       config: {stripe_unit: 131072}}
YAML
clients=()
for report in first second; do
    "$tutti" bench kv -c client.yaml --memory device >$report &
    clients+=($!)
done

# In a container nvidia-smi shows other PIDs, or none. So look at the process too: a context needs
# the driver's library and its device nodes.
uses_gpu() { grep -qsE 'libcuda|/dev/nvidia' "/proc/$1/maps" <(ls -l "/proc/$1/fd" 2>&1); }
client_was_seen=false
while kill -0 "${clients[0]}" 2>/dev/null || kill -0 "${clients[1]}" 2>/dev/null; do
    if uses_gpu "${clients[0]}"; then client_was_seen=true; fi
    if uses_gpu $daemon; then fail "the daemon has loaded CUDA"; fi
    nvidia-smi --query-compute-apps=pid --format=csv,noheader >>contexts
    sleep 0.1
done
for client in "${clients[@]}"; do wait "$client" || fail "bench kv"; done
cat first second
$client_was_seen || fail "no client was seen on the GPU, so the check of the daemon proves nothing"
if grep -qx $daemon contexts; then fail "nvidia-smi lists the daemon"; fi

"$tutti" conformance -c client.yaml >checks || { cat checks; fail "conformance"; }
tail -n 1 checks
"$tutti" devices --endpoint "$endpoint" --list-only >ledger
[ "$(grep -c ' reserved=0 ' ledger)" = 2 ] || fail "queues are still leased"
echo "passed: PIDs with contexts: $(sort -u contexts | xargs); the daemon's: $daemon"
