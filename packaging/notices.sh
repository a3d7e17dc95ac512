#!/usr/bin/env bash
# Prints the licence of each crate that is compiled into the binary, and those of the C libraries that they bundle.
set -euo pipefail

sources=$(mktemp -d)
trap 'rm -rf "$sources"' EXIT
cargo vendor --quiet --locked --versioned-dirs "$sources" >/dev/null

cargo tree --locked --edges normal,no-proc-macro --prefix none --no-dedupe --format '{p} {l}' |
  grep -v '^walpost ' | sort -u | while read -r crate version licence; do
  printf '\n\n==== %s %s: %s\n' "$crate" "$version" "$licence"
  find "$sources/$crate-${version#v}" -maxdepth 4 -type f \
    \( -iname 'licen[cs]e*' -o -iname 'copying*' -o -iname 'notice*' \) -print0 | sort -z | xargs -0 -r cat
done
