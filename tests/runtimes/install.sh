#!/usr/bin/env bash
# Installs the other runtimes under FOLDER: one folder for each Python one, to put on PYTHONPATH, and node's.
set -euo pipefail
pip=$1 folder=$2 here=$(dirname "$0")
versions=(1.22 1.23 1.26)
[ -n "${COVERING-}" ] || versions+=(1.24 1.25 1.27 1.28 1.29 1.30 1.31)
for version in "${versions[@]}"; do
  "$pip" install --quiet --no-deps --upgrade --target "$folder/onnxruntime-$version" "onnxruntime==$version.*"
done
"$pip" install --quiet --no-deps --upgrade --target "$folder/openvino" "openvino>=2026.5"
"$pip" install --quiet --no-deps --upgrade --target "$folder/tokenizers-1" "tokenizers>=1.0"
mkdir -p "$folder/node"
cp "$here/package.json" "$folder/node"
# The packages' install scripts only fetch GPU libraries.
npm install --prefix "$folder/node" --ignore-scripts --no-audit --no-fund --loglevel=error
