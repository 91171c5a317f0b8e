#!/bin/sh
# Passthrough on a file in ext4, beside fio's io_uring_cmd engine on a whole namespace, in interleaved
# pairs. It overwrites two drives, so it runs only in the guest of `scripts/test_nvme.sh --bench`.
set -eu
[ -n "${TUTTI_GUEST_BOOT:-}" ] || { echo "run scripts/test_nvme.sh --bench" >&2 && exit 2; }
PAIRS=5 SIZE=64M POLL_QUEUES=$(cat /sys/module/nvme/parameters/poll_queues)

drive() { basename "$(dirname "$(dirname "$(grep -lx "tutti-$1 *" /sys/block/*/device/serial)")")"; }
mkfs.ext4 -q -F -b 4096 "/dev/$(drive 0)"
mkdir /mnt
mount "/dev/$(drive 0)" /mnt
generic=/dev/$(drive 4 | sed s/nvme/ng/)
dd if=/dev/urandom of="/dev/$(drive 4)" bs=1M count=64 conv=fsync 2>/dev/null
cat >/tmp/config.yaml <<'YAML'
storage:
  resources: [{id: r, type: nvme, provider: {type: directory, paths: [/mnt]}}]
  resolvers: [{id: n, type: local-file, scheme: file}]
  datapaths: [{id: d, type: local-nvme, config: {io_engine: passthrough}}]
  backends: [{id: b, contract: ext4-local-nvme, resource: r, resolver: n, datapath: d}]
YAML

# Each takes the order, the block size and the depth, and prints requests a second.
ours() {
    tutti bench io -c /tmp/config.yaml --json --size ${SIZE}iB --seconds 1 --rw "$1" \
        --block-size "$2KiB" --depth "$3" 2>>/tmp/errors | sed -n 's/.*"iops": *\([0-9]*\).*/\1/p' | tail -1
}
peer() {
    # Where the driver has poll queues, Tutti polls for commands of up to 16 KiB, and so fio does too.
    hipri=$((POLL_QUEUES > 0 && $2 <= 16))
    # fio is fastest here when it submits half of its depth at a time.
    fio --name=peer --ioengine=io_uring_cmd --cmd_type=nvme --filename="$generic" --size=$SIZE \
        --rw="$1" --bs="$2k" --iodepth="$3" --iodepth_batch_submit=$((($3 + 1) / 2)) --thread \
        --iodepth_batch_complete_max="$3" --fixedbufs --registerfiles --norandommap --time_based \
        --hipri=$hipri --ramp_time=500ms --runtime=2 --output-format=terse 2>>/tmp/errors |
        awk -F';' 'NF > 49 && $5 == 0 {print $8 + $49}'
}
median() { cut -d' ' -f"$1" /tmp/pairs | sort -n | sed -n "$((PAIRS / 2 + 1))p"; }

echo "EMULATED drives and processor: Linux $(uname -r), $(fio --version), $POLL_QUEUES poll queues, medians of $PAIRS pairs"
for work in "randread 4 64" "randwrite 4 64" "randread 4 1" "read 256 16" "write 256 16"; do
    # shellcheck disable=SC2086
    for pair in $(seq $PAIRS); do
        if [ $((pair % 2)) = 1 ]; then
            mine=$(ours $work) theirs=$(peer $work)
        else
            theirs=$(peer $work) mine=$(ours $work)
        fi
        # A drive that the kernel had to reset spoils the figures.
        if dmesg | grep 'nvme.*timeout' >&2 || [ -z "$mine" ] || [ -z "$theirs" ]; then
            cat /tmp/errors >&2
            exit 1
        fi
        awk "BEGIN {printf \"%d %d %.2f\n\", $mine, $theirs, $mine / $theirs}"
    done >/tmp/pairs
    range=$(cut -d' ' -f3 /tmp/pairs | sort -n | sed -n '1p;$p' | xargs | sed 's/ / to /')
    echo "$work (order, KiB, depth): $(median 1) against $(median 2) a second: $(median 3) x ($range)"
done
