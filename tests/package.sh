#!/usr/bin/env bash
# Installs the last commit from a crate archive and from a git URL. Each binary must pass the tests
# of demo, init and run, which work in a temporary directory. ./dev package runs this.
set -euo pipefail

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cargo package --locked --no-verify --target-dir "$scratch"
tar -xzf "$scratch"/package/walpost-*.crate -C "$scratch"

install=(cargo install --locked --target-dir "$scratch/target")
"${install[@]}" --root "$scratch/from-archive" --path "$scratch"/walpost-*
"${install[@]}" --root "$scratch/from-git" --git "file://$PWD" walpost
rm -rf "$scratch"/walpost-* "$scratch/target"

for root in "$scratch"/from-*; do
  WALPOST_TEST_BINARY=$root/bin/walpost cargo test --locked --release --test e2e -- demo:: record::
done
