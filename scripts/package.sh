#!/usr/bin/env bash
# Builds dist/tutti-VERSION-MACHINE-linux.tar.gz, and prints its path. It runs wherever it is unpacked,
# or installs with `tar -C /usr/local --strip-components=1 -xf`.
set -euo pipefail
cd "$(dirname "$0")/.."
cargo build --release --locked
built=${CARGO_TARGET_DIR:-target}/release
name=tutti-$("$built/tutti" --version | cut -d' ' -f2)-$(uname -m)-linux
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
root=$work/$name
umask 022

install -Ds -t "$root/bin" "$built/tutti"
install -Ds -t "$root/lib/tutti/plugins" "$built"/deps/libtutti_plugin_{erasure,local_nvme,memfs,s3,striped_nvme}.so
install -D -m 644 -t "$root/lib/systemd/system" daemon/tutti-daemon.service
"$built/tutti" generate "$root/share"
shopt -s globstar
for file in LICENSE README.md CHANGELOG.md docs/**/*.* config/*.yaml config/{daemon,nvme}/*.yaml \
    examples/{grafana,kubernetes}/*; do
    install -D -m 644 "$file" "$root/share/doc/tutti/$file"
done
# The source is not in the tarball, so a link to it becomes plain text.
find "$root/share/doc/tutti" -name '*.md' -execdir \
    perl -0pi -e 's{\[([^][]*)\]\(([^):#\s]+)(?:#[^)]*)?\)}{-e $2 ? $& : $1}ge' {} +

mkdir -p dist
tar -C "$work" --owner=0 --group=0 --sort=name -czf "dist/$name.tar.gz" "$name"
echo "$PWD/dist/$name.tar.gz"
