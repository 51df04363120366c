#!/usr/bin/env bash
# Usage: test.sh LIBRARY EXAMPLE PROGRAM... Runs every test that this machine can; see `make test`.
set -u
cd "$(dirname "$0")/.." || exit
default_timeout=600
source scripts/runner.sh

library=$1
example=$2
shift 2

run_step "cargo test" cargo test --release
run_step "header as C99 and C++" c_tests/header.sh
run_step "exported symbols" c_tests/exports.sh "$library"

for program in "$@"; do
    case ${program##*/} in
    large | tiers) ;; # These need a GPU.
    *) COLI_CUDA_BACKEND=cpu on_skip=fail run_program "CPU backend" "$program" ;;
    esac
done

unset COLI_CUDA_BACKEND
for program in "$@"; do
    run_program GPU "$program"
done

run_program "best device" "$example"

if command -v go >/dev/null; then
    # Go's test cache does not notice a rebuilt library.
    LD_LIBRARY_PATH=$PWD/${library%/*}${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} \
        run_step "Go tests" env -C bindings/go go test -count=1 ./...
else
    skip "Go tests (Go is not installed)"
fi

summarize
