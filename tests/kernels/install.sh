#!/usr/bin/env bash
# Installs under FOLDER what sweep.sh needs: SIMDe, onnxruntime's header and its DLL, and a Python for Arm.
set -euo pipefail
pip=$1 folder=$2
create() { micromamba create --quiet --yes --channel conda-forge "$@" >/dev/null; }
create --prefix "$folder/headers" --no-deps "simde>=0.8" onnxruntime-cpp
create --prefix "$folder/arm" --platform linux-aarch64 python=3.11
"$pip" install --quiet --upgrade --target "$folder/arm/lib/python3.11/site-packages" --only-binary :all: \
  --python-version 3.11 --platform={manylinux_2_31,manylinux_2_28,manylinux2014}_aarch64 \
  $(sed -n '/^install_requires/,/^$/s/^ *\([A-Za-z0-9_-]*>=.*\)/\1/p' setup.cfg) hypothesis pytest
"$pip" install --quiet --upgrade --target "$folder/windows" --only-binary :all: --no-deps --platform win_amd64 onnxruntime
# qemu looks in this folder first. onnxruntime crashes if it finds the host's processor in /proc/cpuinfo.
mkdir -p "$folder/root/proc"
cp -r /usr/aarch64-linux-gnu/lib "$folder/root"
for core in $(seq 0 $(($(nproc --all) - 1))); do
  printf 'processor\t: %d\nFeatures\t: fp asimd asimddp\nCPU implementer\t: 0x41\nCPU part\t: 0xd0c\n\n' "$core"
done >"$folder/root/proc/cpuinfo"
