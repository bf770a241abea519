#!/usr/bin/env bash
# on_device.sh PYTHON FOLDER ARGUMENT... runs Python where the WebGPU provider has a device.
# That is this machine's card, or else a software device, which is set up under FOLDER.
set -euo pipefail
python=$1 folder=$(realpath -m "$2") here=$(dirname "$0")
shift 2
if "$python" -c 'from graphbuilder.runtime.backends import choose_device; choose_device("webgpu")' 2>/dev/null; then
  exec "$python" "$@"
fi

# The provider refuses the older lavapipe that distributions ship.
if [ ! -d "$folder/mesa" ]; then
  micromamba create --quiet --yes --channel conda-forge --prefix "$folder/mesa" mesa-lavapipe libvulkan-headers >&2
fi
if [ "$here/without_subgroups.c" -nt "$folder/driver.so" ]; then
  cc -shared -fPIC -I "$folder/mesa/include" -DLAVAPIPE="\"$folder/mesa/lib/libvulkan_lvp.so\"" \
    "$here/without_subgroups.c" -ldl -o "$folder/driver.so"
  cp "$here/driver.json" "$folder"
fi
echo "No card was found, so WebGPU runs on a software device, with subgroups hidden." >&2
export VK_DRIVER_FILES=$folder/driver.json MESA_SHADER_CACHE_DIR=$folder/shaders
export XDG_RUNTIME_DIR=${XDG_RUNTIME_DIR:-$folder} ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER=1
exec "$python" "$@"
