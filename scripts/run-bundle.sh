#!/usr/bin/env bash
# Usage: run [PROGRAM...]
# Runs the named programs of bin/, or all of them, on the GPU. Without a GPU they fail.
#
# COLI_TEST_QUICK=1  makes only a few hundred calls in each program but `large`
# COLI_TEST_ONLY     runs only the sections whose name contains this
# COLI_TEST_SECONDS  is the length of `thread_mix`: 60 if it is named, and otherwise 2
# runner.sh has the settings for timeouts and wrappers.
set -u
bundle=$(dirname "$0")
default_timeout=120
source "$bundle/runner.sh"

export COLI_CUDA_BACKEND=cuda
on_skip=fail

(($# > 0)) || export COLI_TEST_SECONDS=${COLI_TEST_SECONDS:-2}
(($# > 0)) || set -- "$bundle"/bin/*
for name in "${@##*/}"; do
    case $name in
    coli-cuda) run_program GPU "$bundle/bin/$name" check ;;
    runtime_host) on_skip=skip run_program GPU "$bundle/bin/$name" ;; # It needs libcudart too.
    *) run_program GPU "$bundle/bin/$name" ;;
    esac
done

summarize
