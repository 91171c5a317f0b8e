#!/usr/bin/env bash
# Runs the erasure codec's tests, the NEON engine's among them, as 64-bit Arm code under qemu-user.
#
# Needs Debian's qemu-user, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross, which it installs if
# run as root. Rust's Arm library comes from `rustup target add aarch64-unknown-linux-gnu` or, if
# that has not been run, from conda-forge through micromamba. Arguments go to `cargo test`.
set -euo pipefail
cd "$(dirname "$0")/.."
target=aarch64-unknown-linux-gnu

if ! { command -v qemu-aarch64 && command -v aarch64-linux-gnu-gcc; } >/dev/null; then
    packages=(qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross)
    if [ "$(id -u)" != 0 ]; then
        echo "error: no Arm emulator or linker; run: sudo apt-get install ${packages[*]}" >&2
        exit 1
    fi
    apt-get update -qq
    apt-get install -qq --no-remove --no-install-recommends "${packages[@]}"
fi

if [ ! -d "$(rustc --print target-libdir --target $target)" ]; then
    # A library works only with the compiler that built it, so that comes along.
    version=1.94.0
    prefix=$PWD/target/arm-rust-$version
    if [ ! -d "$prefix/lib/rustlib/$target" ]; then
        if ! command -v micromamba >/dev/null; then
            echo "error: Rust has no library for Arm; run: rustup target add $target" >&2
            exit 1
        fi
        micromamba create --quiet --yes --no-deps --prefix "$prefix" --channel conda-forge \
            {rust,rust-std-x86_64-unknown-linux-gnu,rust-std-$target}=$version
    fi
    export RUSTC=$prefix/bin/rustc
    set -- --ignore-rust-version "$@"
fi

export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER="qemu-aarch64 -cpu neoverse-n1 -L /usr/aarch64-linux-gnu"
exec cargo test --locked --package tutti-ec --test codec --target $target --target-dir target/arm "$@"
