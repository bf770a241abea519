"""Runs a command on onnxruntime's real CUDA provider, on a machine with no GPU.

    python tests/cuda/standin.py pytest -m standin

The CUDA libraries are replaced by ones that report one card, keep its memory on the host, and launch nothing.
Node placement, shape checks, IO binding and graph capture are real. Every computed number is garbage.
It needs Linux on x86-64, gcc and nm, and keeps its own onnxruntime-gpu in ~/.cache.
"""

import ctypes
import gc
import hashlib
import os
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

ONNXRUNTIME = "onnxruntime-gpu==1.32.0"
# Byte offsets in CUDA 13's cudaDeviceProp, and the values of an sm_90 card.
SIZE_PROPERTIES = {288: 80 << 30, 296: 48 << 10, 672: 227 << 10}
INT_PROPERTIES = {304: 1 << 16, 308: 32, 320: 1024, 324: 1024, 328: 1024, 332: 64}
INT_PROPERTIES |= {336: 2**31 - 1, 340: 65535, 344: 65535, 360: 9, 384: 132}
# By cudaDeviceAttr: the compute capability, the multiprocessors, and the sizes of shared memory.
ATTRIBUTES = {75: 9, 76: 0, 16: 132, 8: 48 << 10, 81: 228 << 10, 97: 227 << 10}

_DESCRIBE = "".join(
    f"*({kind} *)(card + {offset}) = {value};"
    for kind, table in (("size_t", SIZE_PROPERTIES), ("int", INT_PROPERTIES))
    for offset, value in table.items()
)
_LOOK_UP = "".join(f"which == {key} ? {value} : " for key, value in ATTRIBUTES.items())
_ALLOCATE = "*out = aligned_alloc(512, (n | 511) + 1);"
# A pattern of names, their parameters, and what they do before they succeed. All others only succeed.
BEHAVIOURS = [
    ("cudaGetDeviceProperties", "char *card", f'memset(card, 0, 700); strcpy(card, "stand-in"); {_DESCRIBE}'),
    ("cudaDeviceGetAttribute", "int *out, int which", f"*out = {_LOOK_UP}1024;"),
    ("cudaGetDeviceCount", "int *out", '*out = getenv("STANDIN_SECOND_GPU") ? 2 : 1;'),
    ("cudaOccupancyMaxActiveBlocks.*", "int *out", "*out = 1;"),
    ("cudaGetDevice", "int *out", "*out = 0;"),
    ("cuda(Runtime|Driver)GetVersion", "int *out", "*out = 13000;"),
    ("cudaStreamIsCapturing", "void *stream, int *out", "*out = 0;"),
    ("cudaMemGetInfo", "size_t *spare, size_t *all", f"*spare = *all = {SIZE_PROPERTIES[288]};"),
    ("cudaMallocHost|cudaHostAlloc", "void **out, size_t n", _ALLOCATE),
    ("cudaFreeHost", "void *memory", "free(memory);"),
    ("cudaMalloc", "void **out, size_t n", f"{_ALLOCATE} COUNT(bytes, malloc_usable_size(*out));"),
    ("cudaFree", "void *memory", "COUNT(bytes, -malloc_usable_size(memory)); free(memory);"),
    ("cudaMemset", "void *to, int value, size_t n", "memset(to, value, n);"),
    (
        "cudaMemset2DAsync",
        "char *to, size_t stride, int value, size_t n, size_t runs",
        "for (; runs--; to += stride) memset(to, value, n);",
    ),
    (
        "cudaMemcpy2DAsync",
        "char *to, size_t to_stride, char *from, size_t stride, size_t n, size_t runs",
        "for (; runs--; to += to_stride, from += stride) memmove(to, from, n);",
    ),
    ("cublasCreate_v2", "long *handle", "*handle = 4096; COUNT(handles, 1);"),
    ("cublasDestroy_v2", "void", "COUNT(handles, -1);"),
    ("cudaMemcpy|cudaMemcpyAsync", "void *to, void *from, size_t n", "memmove(to, from, n);"),
    ("cuda(Stream|Event)Create.*|cublasLtCreate|cudnnCreate", "long *handle", "*handle = 4096;"),
    ("cudaStreamEndCapture", "void *stream, long *graph", "*graph = 4096;"),
    ("cudaGraphInstantiate.*", "long *runnable", "*runnable = 4096; COUNT(graphs, 1);"),
    ("cudaGraphExecDestroy", "void", "COUNT(graphs, -1);"),
    # Hopper's matmuls ask for a function of the driver's, which need only succeed too.
    (
        "cudaGetDriverEntryPointByVersion",
        "char *name, void **function, int version, long flags, int *status",
        "*function = succeed; if (status) *status = 0;",
    ),
    ("cudaGraphLaunch", "void", "COUNT(launches, 1);"),
]


def count(what):
    """Inside the command: graph launches so far, or the bytes, graphs or cuBLAS handles that are held now."""
    gc.collect()
    library = ctypes.CDLL("libcublas.so.13" if what == "handles" else "libcudart.so.13")
    return ctypes.c_long.in_dll(library, f"standin_{what}").value


def define(name):
    parameters, body = next(((p, b) for names, p, b in BEHAVIOURS if re.fullmatch(names, name)), ("void", ""))
    return f"long {name}({parameters}) {{ {body} return 0; }}"


def install(home):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--upgrade"]
    subprocess.run([*pip, "--target", home / "site", ONNXRUNTIME], check=True, stdout=sys.stderr)
    provider = home / "site/onnxruntime/capi/libonnxruntime_providers_cuda.so"
    # The provider opens cuDNN by itself, and links cuRAND without calling it.
    libraries = defaultdict(list, {"libcurand.so.10": []})
    libraries["libcudnn.so.9"] = [f"cudnn{verb}" for verb in ("Create", "Destroy", "SetStream", "GetVersion")]
    imports = subprocess.check_output(["nm", "--dynamic", "--undefined-only", provider], text=True)
    for name, library in re.findall(r" U (_*cu\w+)@?(\S*)", imports):
        libraries[library or "libcuda.so.1"].append(name)
    (home / "lib").mkdir(exist_ok=True)
    for library, names in libraries.items():
        code = "\n".join(
            [
                "#include <stdlib.h>",
                "#include <string.h>",
                "#include <malloc.h>",
                "long standin_launches, standin_bytes, standin_graphs, standin_handles;",
                "#define COUNT(what, n) __sync_fetch_and_add(&standin_##what, n)",
                "static long succeed(void) { return 0; }",
                *map(define, names),
            ]
        )
        flags = ["-shared", "-fPIC", f"-Wl,-soname,{library},--default-symver,-Bsymbolic", "-x", "c", "-"]
        subprocess.run(["gcc", *flags, "-o", home / "lib" / library], input=code, text=True, check=True)
    (home / "lib/libcudnn.so").unlink(missing_ok=True)
    (home / "lib/libcudnn.so").symlink_to("libcudnn.so.9")


def main(command):
    home = Path.home() / ".cache" / "graphbuilder-cuda-standin"
    stamp = home / hashlib.sha256(Path(__file__).read_bytes()).hexdigest()
    if not stamp.exists():
        install(home)
        stamp.touch()
    for variable, folder in (("PYTHONPATH", "site"), ("LD_LIBRARY_PATH", "lib")):
        os.environ[variable] = os.pathsep.join(filter(None, [str(home / folder), os.environ.get(variable)]))
    # XQA kernels ask the card for more than these libraries can pretend.
    os.execvpe(command[0], command, os.environ | {"ORT_ENABLE_XQA": "0", "ORT_DISABLE_TELEMETRY": "1"})


if __name__ == "__main__":
    main(sys.argv[1:]) if sys.argv[1:] else sys.exit(__doc__)
