#!/usr/bin/env bash
# Usage: exports.sh LIBRARY. The library exports the header's functions and nothing else.
set -euo pipefail

declared=$("${CC:-cc}" -E -P include/coli_cuda.h | grep -oE '\bcoli_cuda_\w+' | sort -u)
exported=$(nm -D --defined-only "$1" | awk '{ print $NF }' | sort -u)
diff -U0 --label declared --label exported <(echo "$declared") <(echo "$exported")
