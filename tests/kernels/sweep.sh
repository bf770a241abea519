#!/usr/bin/env bash
# Runs the kernels' tests in one more way, on an x86 host. FOLDER is what install.sh filled.
set -euo pipefail
python=$1 folder=$(realpath "$2") way=$3
pytest=(-m pytest -q -p no:cacheprovider tests/kernels --ignore tests/kernels/loading)
echo "== The kernels: $way"
case $way in
  sanitized)
    # On AVX2, and on this processor's best. Python leaks by design, and onnxruntime throws C++ exceptions.
    export CC="gcc -g -fsanitize=address,undefined -fno-sanitize-recover=all" ASAN_OPTIONS=detect_leaks=0
    preload="$(gcc -print-file-name=libasan.so) $(gcc -print-file-name=libstdc++.so)"
    for isa in $(printf '%s\n' avx2 "$("$python" -c 'from graphbuilder.kernels.library import *; print(host_instruction_sets()[0].name)')" | uniq); do
      TEST_ISA=$isa LD_PRELOAD=$preload "$python" "${pytest[@]}" --capture=sys
    done
    ;;
  amx | avx_vnni | avx512_vnni)
    CPATH=$folder/headers/include TEST_ISA=$way TEST_EMULATOR=simde "$python" "${pytest[@]}"
    ;;
  avx512)
    # Only its integer products differ from those of avx512_vnni.
    CPATH=$folder/headers/include TEST_ISA=$way TEST_EMULATOR=simde "$python" "${pytest[@]}" -k 'test_matmul or narrow'
    ;;
  neon)
    export CC=aarch64-linux-gnu-gcc TEST_EMULATOR=qemu OMP_NUM_THREADS=1
    qemu-aarch64 -cpu neoverse-n1 -L "$folder/root" "$folder/arm/bin/python3.11" "${pytest[@]}"
    ;;
  neon_i8mm)
    # Only these differ from neon. The processor has no SVE, which is slow to emulate.
    export CC=aarch64-linux-gnu-gcc TEST_EMULATOR=qemu TEST_ISA=$way OMP_NUM_THREADS=1
    qemu-aarch64 -cpu max,sve=off,sme=off,pauth=off -L "$folder/root" "$folder/arm/bin/python3.11" "${pytest[@]}" \
      -k '(test_matmul and not float) or narrow'
    ;;
  header)
    CPATH=$folder/headers/include/onnxruntime/core/session "$python" "${pytest[@]}" -m header
    ;;
esac
