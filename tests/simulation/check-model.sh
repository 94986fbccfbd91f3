#!/bin/sh
# Checks docs/internals/handoff.pml exhaustively: it must hold, and each broken variant must yield a counterexample.
set -eu
command -v spin >/dev/null || { echo "spin is not installed (Debian: apt-get install spin)" >&2; exit 1; }
model=$(cd "$(dirname "$0")/../.." && pwd)/docs/internals/handoff.pml
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$folder"
for broken in 0 1 2 3 4 5 6 7 8 9; do
    cp "$model" .
    spin -DBREAK=$broken -a handoff.pml
    cc -O2 -w -DSAFETY -o pan pan.c
    ./pan -m100000 -w26 >result
    states=$(awk '/states, stored/ { print $1 }' result)
    if [ $broken = 0 ]; then
        grep -q 'errors: 0' result && ! grep -qE 'depth too small|not completed' result || { cat result; exit 1; }
        echo "the protocol holds in all $states states"
    else
        violated=$(grep -m1 -o 'assertion violated.*' result) || { echo "variant $broken was not caught" >&2; exit 1; }
        echo "variant $broken: $violated"
    fi
done
