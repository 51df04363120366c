#!/usr/bin/env bash
# Usage: run [PROGRAM...]
# Runs the named programs of bin/, or all of them, on the GPU. Without a GPU they fail.
#
# COLI_TEST_QUICK=1  makes only a few hundred calls in each program but `large`
# COLI_TEST_ONLY     runs only the sections whose name contains this
# runner.sh has the settings for timeouts and wrappers.
set -u
bundle=$(dirname "$0")
default_timeout=120
source "$bundle/runner.sh"

export COLI_CUDA_BACKEND=cuda
on_skip=fail

(($# > 0)) || set -- "$bundle"/bin/*
for name in "${@##*/}"; do
    case $name in
    coli-cuda) run_program GPU "$bundle/bin/$name" check ;;
    *) run_program GPU "$bundle/bin/$name" ;;
    esac
done

summarize
