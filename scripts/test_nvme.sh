#!/usr/bin/env bash
# Runs tests/tests/guest on the kernel's real NVMe driver, in QEMU guests with emulated drives of 512
# and of 4096 byte sectors. The drives are files under target/, and no root is needed.
#
#   scripts/test_nvme.sh [FILTER]    the tests whose names contain FILTER
#   scripts/test_nvme.sh --bench     a release build beside fio's io_uring_cmd engine
#   scripts/test_nvme.sh --run FILE  a shell script of your own, with `tutti` and the drives
#
# It needs x86-64 Debian with apt's package lists, and unpacks the packages that it lacks under
# target/. TUTTI_GUEST_KERNEL names another kernel package, and TUTTI_GUEST_SECTORS one size.
set -euo pipefail
mode=test filter=${1:-} profile=dev folder=debug
case $filter in
--bench) mode=bench profile=release folder=release ;;
--run) mode=run own=$(realpath "$2") ;;
esac
cd "$(dirname "$0")/.."
cache=$PWD/target/guest
export PATH=$cache/tools/usr/bin:$cache/tools/bin:$cache/tools/sbin:$cache/tools/usr/sbin:$PATH:/usr/sbin:/sbin
libraries=$cache/tools/usr/lib/x86_64-linux-gnu:$cache/tools/lib/x86_64-linux-gnu
libraries+=:$cache/tools/usr/lib/x86_64-linux-gnu/ceph

# unpack DIRECTORY PACKAGE...
unpack() {
    local into=$1 downloads
    shift
    downloads=$(mktemp -d)
    (cd "$downloads" && apt-get download -qq -o APT::Sandbox::User="$(id -un)" "$@")
    mkdir -p "$into"
    for package in "$downloads"/*.deb; do dpkg-deb -x "$package" "$into"; done
    rm -r "$downloads"
}

# Installing these could remove other packages, so they are only unpacked.
fetch_tools() {
    local stamp="$cache/tools/.has-$1" missing
    [ -e "$stamp" ] && return
    missing=$(apt-get install -s --no-install-recommends "$@" | awk '$1 == "Inst" {print $2}')
    # shellcheck disable=SC2086
    unpack "$cache/tools" "$@" $missing
    touch "$stamp"
}

fetch_kernel() {
    local package=${TUTTI_GUEST_KERNEL:-linux-image-6.12-cloud-amd64} image
    if [ -z "${TUTTI_GUEST_KERNEL:-}" ] && ! apt-cache show "$package" >/dev/null 2>&1; then
        echo "apt does not list $package, so the guest runs Debian's default kernel" >&2
        package=linux-image-cloud-amd64
    fi
    kernel=$cache/$package
    [ -e "$kernel/.unpacked" ] && return
    image=$(apt-cache depends "$package" | awk '/Depends: linux-image/ {print $2}')
    unpack "$kernel" "${image:-$package}"
    touch "$kernel/.unpacked"
}

# add PROGRAM [NAME]: copies it into the guest, with its libraries.
add() {
    local library
    strip -o "$work/root/bin/${2:-$(basename "$1")}" "$1"
    for library in $(LD_LIBRARY_PATH=$libraries ldd "$1" | grep -o '/[^ ]*'); do
        case $library in
        /lib64/*) install -D "$library" "$work/root$library" ;;
        *) cp -L "$library" "$work/root/lib/" ;;
        esac
    done
}

make_initramfs() {
    local modules release module program tests
    mkdir -p "$work"/root/{bin,lib,dev,proc,sys,tmp,plugins,etc}
    # Built as `tests/run` builds, so that nothing is compiled twice.
    if [ $mode = test ]; then
        tests=$(cargo test --workspace --locked --no-run 2>&1 | tee "$work/build" |
            sed -n 's|.*tests/guest/main.rs (\(.*\))|\1|p') || { cat "$work/build" >&2 && exit 1; }
        add "$tests" guest-tests
    else
        cargo build --quiet --locked --profile $profile
    fi
    add "target/$folder/tutti"
    for module in "target/$folder"/deps/libtutti_plugin_{local_nvme,striped_nvme,erasure}.so; do
        strip -o "$work/root/plugins/$(basename "$module")" "$module"
    done
    for program in mkfs.ext4 e2fsck mkfs.xfs xfs_repair; do add "$(command -v $program)" $program; done
    cp "$cache/tools/etc/mke2fs.conf" "$work/root/etc/"
    cp "$(command -v busybox)" "$work/root/bin/"
    modules=$(find "$kernel" -type d -path '*lib/modules/*' -prune)
    release=$work/root/lib/modules/$(basename "$modules")
    mkdir -p "$release"
    find "$modules" -regextype egrep \
        -regex '.*/(configfs|[cx]ts|libcrc32c|xfs|nvme-(fabrics|tcp|keyring|auth)|nvmet(-tcp)?)\.ko(\.xz)?' \
        -exec cp {} "$release" \;
    find "$release" -name '*.xz' -exec busybox unxz {} \;
    case $mode in
    test) echo 'exec guest-tests --color never --test-threads 1 "$(cat /filter)"' >"$work/root/job" ;;
    bench) add "$(command -v fio)" && cp benchmarks/passthrough.sh "$work/root/job" ;;
    run) cp "$own" "$work/root/job" ;;
    esac
    echo "$filter" >"$work/root/filter"
    install /dev/stdin "$work/root/init" <<'INIT'
#!/bin/busybox sh
/bin/busybox --install -s /bin
export PATH=/bin TUTTI_PLUGIN_PATH=/plugins
mount -t proc none /proc; mount -t sysfs none /sys; mount -t devtmpfs none /dev
depmod; modprobe -a xfs nvmet-tcp nvme-tcp xts cts; mount -t configfs none /sys/kernel/config
ip link set lo up
until [ "$(ls /dev/nvme*n? 2>/dev/null | wc -l)" = 10 ]; do sleep 0.2; done
sh /job && echo GUEST PASSED
poweroff -f -n
INIT
    (cd "$work/root" && find . | busybox cpio -o -H newc 2>/dev/null >../initramfs)
}

# boot SECTOR_BYTES BOOT_NUMBER SLOT...: drive N has the serial number tutti-N and the Nth slot.
boot() {
    local sector=$1 number=$2 drive=0 slot flags=() image controller namespace
    local options="console=ttyS0 loglevel=1 panic=-1 TUTTI_GUEST_BOOT=$number"
    # Every test runs with poll queues in one guest, and without them in the other.
    [ "$sector" = 512 ] || options+=" nvme.poll_queues=1"
    shift 2
    for slot in "$@"; do
        image=$work/$sector-$drive.img controller="" namespace=""
        truncate -s $((drive == 9 ? 48 : 320))M "$image"
        case $drive in
        1) namespace=,nsid=3 ;;
        2) flags+=(-device "nvme-subsys,id=shared,nqn=shared") controller=,subsys=shared ;;
        3) controller=,mdts=4 ;;
        6) image=blkdebug:$work/faults:$image ;;
        esac
        flags+=(-drive "id=d$drive,file=$image,format=raw,if=none,cache=unsafe,discard=unmap")
        flags+=(-device "nvme,id=c$drive,serial=tutti-$drive,addr=$slot$controller")
        namespace+=,logical_block_size=$sector,physical_block_size=$sector
        flags+=(-device "nvme-ns,bus=c$drive,drive=d$drive$namespace")
        drive=$((drive + 1))
    done
    # With room for only one processor, QEMU 7.2 drops the guest's memory barriers. Its drives then
    # miss doorbells, and sit on commands until the kernel resets them.
    flags+=(-smp "1,maxcpus=2")
    LD_LIBRARY_PATH=$libraries QEMU_MODULE_DIR=$cache/tools/usr/lib/x86_64-linux-gnu/qemu \
        timeout 1200 qemu-system-x86_64 -accel tcg -machine q35 -cpu max -m 2048 -nodefaults \
        -L "$cache/tools/usr/share/qemu" -L "$cache/tools/usr/share/seabios" -L /usr/share/seabios \
        -display none -no-reboot -serial stdio -kernel "$kernel"/boot/vmlinuz-* -initrd "$work/initramfs" \
        -append "$options" "${flags[@]}" </dev/null |
        sed -u "s/\r//; s/^/[$sector] /" | tee "$work/$sector-$number.log"
    grep -q "GUEST PASSED" "$work/$sector-$number.log"
}

guest() {
    boot "$1" 1 9 5 c 3 a 7 4 d 6 b || return
    # The same drives in other slots, so that the kernel names them differently.
    [ $mode != test ] || boot "$1" 2 3 4 5 6 7 9 a d c b
}

fetch_tools qemu-system-x86 busybox-static e2fsprogs xfsprogs
[ $mode != bench ] || fetch_tools fio
fetch_kernel
work=$(mktemp -d "$cache/run.XXXXXX")
trap 'rm -rf "$work"' EXIT
make_initramfs
# Drive 6 fails every read and write of the sector at 256 MiB.
for event in read write; do
    printf '[inject-error]\nevent = "%s_aio"\niotype = "%s"\nerrno = "5"\nsector = "524288"\n' $event $event
done >"$work/faults"
guests=() status=0
for sector in ${TUTTI_GUEST_SECTORS:-512 4096}; do
    guest "$sector" &
    guests+=($!)
    # A benchmark has the machine to itself.
    [ $mode = test ] || wait $! || exit 1
done
for job in "${guests[@]}"; do wait "$job" || status=1; done
exit $status
