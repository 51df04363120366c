#!/usr/bin/env bash
# Usage: test-crate.sh package|install. Tests `cargo package`, or `cargo install --git`.
set -euo pipefail

readonly EXIT_SKIPPED=77

# These builds have no kernels and no optimisation. They share a folder of their own, so that they
# never replace the real library.
export CARGO_TARGET_DIR=$PWD/target/crate-test COLI_CUDA_ARCHS=none
export CARGO_PROFILE_DEV_OPT_LEVEL=0 CARGO_PROFILE_DEV_DEBUG=false CARGO_INCREMENTAL=0

test_package() {
    local missing
    cargo package --quiet --locked --allow-dirty
    # The build that verifies the package does not read the kernels.
    missing=$(comm -23 <(find kernels include -type f ! -name '.*' | sort) \
        <(cargo package --quiet --allow-dirty --list | sort))
    [[ -z $missing ]] || {
        printf '%s\n' "The package lacks:" "$missing"
        exit 1
    }
}

# Usage: snapshot REPOSITORY. Makes one that holds the working tree, uncommitted changes included.
snapshot() (
    export GIT_DIR=$1 GIT_INDEX_FILE=$1/index
    export GIT_{AUTHOR,COMMITTER}_{NAME=test,EMAIL=test@example.invalid,DATE=2000-01-01T00:00:00Z}
    git init --quiet --bare
    git --work-tree=. add --all
    git update-ref HEAD "$(git commit-tree -m Snapshot "$(git write-tree)")"
)

test_install() {
    command -v git >/dev/null || {
        echo "git is not installed"
        exit "$EXIT_SKIPPED"
    }
    local repository=$CARGO_TARGET_DIR/coli-cuda.git root=$CARGO_TARGET_DIR/root
    rm -rf "$repository" "$root"
    mkdir -p "$repository"
    snapshot "$repository"
    cargo install --quiet --locked --debug --git "file://$repository" --root "$root"
    COLI_CUDA_BACKEND=cpu "$root/bin/coli-cuda" info | grep -i cpu
}

# Only the dependencies are reused: cargo would take one part's build of the crate for the other's.
cargo clean --quiet --package coli-cuda
"test_$1"
