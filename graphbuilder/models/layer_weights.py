"""The weights of a lone attention layer: lifted out of any checkpoint, or seeded random numbers."""

import zlib
from collections.abc import Mapping

import numpy as np

from graphbuilder.checkpoint.layouts import Renamer
from graphbuilder.core.errors import SourceError
from graphbuilder.core.specs import AttentionSpec
from graphbuilder.core.weights import Floats, Weight

# Ours, then those of transformers, diffusers, Open-Sora, ChatGLM and GPTBigCode where they differ.
_NAMES = {
    "q_proj": ("to_q", "q_linear", "q_attn"),
    "k_proj": ("to_k",),
    "v_proj": ("to_v",),
    "o_proj": ("out_proj", "to_out.0", "proj", "dense", "c_proj"),
    "q_norm": ("norm_q",),
    "k_norm": ("norm_k",),
}
_FUSED = ("qkv_proj", "qkv", "to_qkv", "kv_linear", "to_kv", "query_key_value", "c_attn")
_SEEDED_ROWS = 64


def lift(weights: Mapping[str, Weight], prefix: str | None, spec: AttentionSpec) -> dict[str, Weight]:
    """The layer under `prefix`, by our names."""
    start = f"{prefix.rstrip('.')}." if prefix else ""
    layer = Renamer({name: w for name, w in weights.items() if name.startswith(start)}, strip=start)
    markers = ("q_proj", "to_q", *_FUSED)
    if not any(map(layer.has, markers)):
        found = [
            name.rsplit(".", 2)[0] for name in weights if name.split(".")[-2:-1] in ([m] for m in markers)
        ]
        hint = f"try --prefix {found[0]}" if found else "it needs q_proj.weight and the like"
        raise SourceError(
            f"there is no attention layer {f'under {prefix!r}' if prefix else 'at the top'}; {hint}"
        )

    for fused in filter(layer.has, _FUSED):
        parts = "kv" if any(map(layer.has, ("q_proj", *_NAMES["q_proj"]))) else "qkv"
        # ChatGLM and GPTBigCode go head by head unless they share KV heads.
        per_head = fused in ("query_key_value", "c_attn") and spec.kv_heads == spec.heads
        shape = layer.weights[f"{fused}.weight"].shape
        if fused == "c_attn" and shape[0] != shape[-1] == len(parts) * spec.heads * spec.head_dim:
            # GPT-2 has the same names, but stores [in, out] and never goes head by head.
            per_head = False
            for name in ("c_attn", "q_attn", "c_proj"):
                layer.transpose(name)
        layer.unstack_qkv(fused, "", spec, per_head=per_head, parts=parts)
    for ours, theirs in _NAMES.items():
        for name in theirs:
            layer.move(name, ours)
    return layer.weights


def seeded(spec: AttentionSpec, seed: int) -> dict[str, Weight]:
    """Large enough that attention is not flat, with biases that are not zero and norms that are not one."""
    queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    memory = spec.context_size or spec.hidden_size
    matrices = {"q": (queries, spec.hidden_size), "k": (keys, memory), "v": (keys, memory)}
    weights = []
    for name, shape in {**matrices, "o": (spec.hidden_size, queries)}.items():
        weights.append(_random(f"{name}_proj.weight", shape, seed, spread=1.25 * shape[1] ** -0.5))
        if spec.out_bias if name == "o" else name in spec.qkv_bias:
            weights.append(_random(f"{name}_proj.bias", shape[:1], seed, spread=0.3))
    if spec.qk_norm:
        weights += [
            _random(f"{name}_norm.weight", (spec.head_dim,), seed, spread=0.2, mean=1.2) for name in "qk"
        ]
    return {weight.name: weight for weight in weights}


def _random(name: str, shape: tuple[int, ...], seed: int, *, spread: float, mean: float = 0) -> Weight:
    """Any rows can be made alone. Raw bits are used since NumPy keeps those the same in every release."""
    count = _SEEDED_ROWS * int(np.prod(shape[1:]))

    def group(index: int) -> Floats:
        bits = np.random.PCG64([seed, zlib.crc32(name.encode()), index]).random_raw(count // 4)
        uniform = bits.astype("<u8", copy=False).view("<i2").astype(np.float32)
        return (uniform * np.float32(spread * 3**0.5 / 2**15) + np.float32(mean)).reshape(-1, *shape[1:])

    def read(start: int, stop: int) -> Floats:
        groups = range(start // _SEEDED_ROWS, -(-stop // _SEEDED_ROWS))
        return np.concatenate([group(index) for index in groups])[start % _SEEDED_ROWS :][: stop - start]

    return Weight(name, shape, read)
