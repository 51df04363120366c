#!/usr/bin/env bash
# Usage: fetch-nvcc.sh FOLDER. Unpacks NVIDIA's compiler wheels there.
set -euo pipefail

readonly WHEELS=(
    nvidia-cuda-nvcc==13.0.88
    nvidia-cuda-crt==13.0.88
    nvidia-nvvm==13.0.88
    nvidia-cuda-runtime==13.0.96
    nvidia-cuda-cccl==13.0.85
)

folder=$1
# The compiler moves into place last, so an interrupted fetch is never taken for a finished one.
staging=$folder/partial
rm -rf "$staging" "$folder/nvidia"
mkdir -p "$staging"

echo "No nvcc is installed: fetching NVIDIA's into $folder"
python=python3
if ! python3 -m pip --version >/dev/null 2>&1; then
    python=$staging/venv/bin/python
    python3 -m venv "$staging/venv" || {
        echo "Python has no pip. Install pip or the CUDA toolkit, or set COLI_CUDA_ARCHS=none." >&2
        exit 1
    }
fi
"$python" -m pip install --quiet --disable-pip-version-check --no-deps \
    --target "$staging/wheels" "${WHEELS[@]}"
mv "$staging/wheels/nvidia" "$folder/nvidia"
rm -rf "$staging"
