#!/usr/bin/env bash
# Runs the daemon on the kernel's real NVMe driver, in a guest with two emulated drives. One has a
# namespace id of 3, and the other is behind native multipath.
#
#   scripts/check_daemon_in_qemu.sh TUTTI KERNEL [QEMU FLAG...]
#
# Needs qemu-system-x86_64, a static busybox, mkfs.ext4, and a kernel with NVMe and ext4 built in,
# such as Debian's cloud kernel.
set -euo pipefail
tutti=$(realpath "$1") kernel=$(realpath "$2")
shift 2
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$work"/root/{bin,dev,proc,sys}
cd "$work/root"
cp "$(command -v busybox)" bin/
strip -o bin/tutti "$tutti"
ldd "$tutti" | grep -o '/[^ ]*' | xargs cp --parents -L -t .

cat >daemon.yaml <<'YAML'
grpc: {endpoint: "unix:/sock"}
accelerators: [{accel_id: -1, view_root: /views}]
nvmes:
  - {device_id: 0, pci_addr: "0000:00:09.0", backing_mount_path: /mnt/0}
  - {device_id: 1, pci_addr: "0000:00:05.0", backing_mount_path: /mnt/1, namespace_id: 3}
  - {device_id: 2, pci_addr: "0000:00:00.0", backing_mount_path: /mnt/2}
YAML
cat >check <<'SH'
set -ex
tutti daemon -c /daemon.yaml >/ready & daemon=$!
until [ -s /ready ]; do kill -0 $daemon; sleep 1; done
tutti devices --endpoint unix:/sock --device 1 --device 0 >/report
cat /report
grep -q validated_available=true /report
grep -q 'device_id=2 .*not run by the kernel' /report
[ "$(cat /mnt/0/name) $(cat /mnt/1/name)" = "multipath plain" ]
kill $daemon
wait $daemon
[ "$(grep -c ext4 /proc/mounts)" = 0 ]
SH
cat >init <<'SH'
#!/bin/busybox sh
/bin/busybox --install -s /bin
mount -t proc none /proc; mount -t sysfs none /sys; mount -t devtmpfs none /dev
until [ "$(ls /dev/nvme?n? 2>/dev/null | wc -l)" = 2 ]; do sleep 1; done
sh /check && echo GUEST PASSED
poweroff -f
SH
chmod +x init
find . | busybox cpio -o -H newc >../initramfs
cd ..
for name in plain multipath; do
    mkdir $name && echo $name >$name/name
    mkfs.ext4 -q -b 4096 -d $name $name.img 32M
done
blocks=logical_block_size=4096,physical_block_size=4096
timeout 300 qemu-system-x86_64 "$@" -machine q35 -cpu max -m 512 -nodefaults -display none -no-reboot \
    -serial stdio -kernel "$kernel" -initrd initramfs -append "console=ttyS0 quiet panic=-1" \
    -drive id=plain,file=plain.img,format=raw,if=none \
    -drive id=multipath,file=multipath.img,format=raw,if=none \
    -device nvme,id=a,serial=a,addr=5 -device nvme-ns,bus=a,drive=plain,nsid=3,$blocks \
    -device nvme-subsys,id=shared,nqn=shared -device nvme,id=b,serial=b,addr=9,subsys=shared \
    -device nvme-ns,bus=b,drive=multipath,nsid=1,$blocks </dev/null | tee console
grep -q "GUEST PASSED" console
