"""The builds that are tried on the CUDA provider."""

PRECISIONS = [
    {"dtype": "fp16"},
    {"dtype": "bf16"},
    {"quantize": "int4"},
    {"quantize": "int8", "dtype": "bf16"},
]
MESHES = [{"tp": 4}, {"pp": 2}, {"patch": 2}, {"ulysses": 3}, {"ring": 2}, {"ring": 2, "ulysses": 2, "tp": 2}]
