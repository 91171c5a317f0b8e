#!/usr/bin/env bash
# Installs the committed code in each way that a user can, and uses it outside the checkout. That is
# several release builds, so it is run before a release and not by CI.
set -euo pipefail
cd "$(dirname "$0")/.."
url=file://$PWD
manual=$PWD/docs
tarball=$(scripts/package.sh)
export CARGO_TARGET_DIR=$PWD/target
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
main_job() { "$1" bench kv --layers 2; }

echo "== The tarball"
mkdir prefix
tar -C prefix --strip-components=1 -xf "$tarball"
main_job prefix/bin/tutti
[ "$(prefix/bin/tutti plugins --json | grep -c '"origin": ".*/lib/tutti/plugins/')" = 5 ]
# The packed manual differs only in its links, as those to source files are plain text.
cp -r "$manual" ours && cp -r prefix/share/doc/tutti/docs packed
find ours packed -name '*.md' -exec perl -0pi -e 's{\[([^][]*)\]\([^)]*\)}{$1}g' {} +
diff -r ours packed
cp prefix/share/doc/tutti/config/erasure.yaml .
prefix/bin/tutti put -c erasure.yaml "$tarball" ec://tarball
prefix/bin/tutti get -c erasure.yaml ec://tarball - | cmp - "$tarball"

echo "== cargo install"
cargo install --quiet --locked --root installed --git "$url" tutti-cli
main_job installed/bin/tutti

echo "== pip"
python3 -m venv venv
venv/bin/pip install --quiet --disable-pip-version-check "git+$url"
venv/bin/python -c 'import tutti_storage as tutti
with tutti.Store("kv", "64MiB") as store:
    assert store.put([b"k"], [b"v"]) == store.get([b"k"], [into := bytearray(1)]) and into == b"v"'

echo "== A plugin on the SDK, in a program on the host"
unset CARGO_TARGET_DIR
git clone --quiet "$url" clone
cp -r clone/examples/mirror .
sed -i '/^tutti-sdk/d' mirror/Cargo.toml
(cd mirror && cargo add --quiet --git "$url" tutti-sdk && cargo build --quiet)
mkdir -p mirror/data/{main,backup}
cargo new --quiet program
echo 'fn main() -> tutti::Result<()> {
    tutti::StorageRuntime::from_file("../mirror/mirror.yaml")?.create("mirror://made", 5)?.flush()
}' >program/src/main.rs
(cd program && cargo add --quiet --git "$url" tutti && cargo run --quiet)
cmp mirror/data/backup/made <(head -c 5 /dev/zero)
echo "Each way works"
