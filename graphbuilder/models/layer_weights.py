"""The weights of a lone attention layer: lifted out of any checkpoint, or seeded random numbers."""

import zlib
from collections.abc import Mapping

import numpy as np

from graphbuilder.checkpoint.layouts import Renamer
from graphbuilder.core.weights import Floats, Weight
from graphbuilder.specs.layers import AttentionSpec, IndexerSpec
from graphbuilder.util.errors import SourceError

# Ours, then those of transformers, diffusers, Open-Sora, ChatGLM and GPTBigCode where they differ.
_NAMES = {
    "q_proj": ("to_q", "q_linear", "q_attn"),
    "k_proj": ("to_k",),
    "v_proj": ("to_v",),
    "o_proj": ("out_proj", "to_out.0", "proj", "dense", "c_proj"),
    "q_norm": ("norm_q",),
    "k_norm": ("norm_k",),
    "indexer.q_proj": ("indexer.wq_b",),
    "indexer.k_proj": ("indexer.wk",),
}
_FUSED = ("qkv_proj", "qkv", "to_qkv", "kv_linear", "to_kv", "query_key_value", "c_attn")
_SEEDED_ROWS = 64


def lift(weights: Mapping[str, Weight], prefix: str | None, spec: AttentionSpec) -> dict[str, Weight]:
    """The layer under `prefix`, by our names."""
    start = f"{prefix.rstrip('.')}." if prefix else ""
    layer = Renamer({name: w for name, w in weights.items() if name.startswith(start)}, strip=start)
    markers = ("q_proj", "to_q", "q_a_proj", *_FUSED)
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
    hidden, memory = spec.hidden_size, spec.context_size or spec.hidden_size
    matrices = {
        "q_proj": (queries, hidden),
        "k_proj": (keys, memory),
        "v_proj": (spec.kv_heads * spec.value_dim, memory),
    }
    biased, norms = [f"{name}_proj" for name in spec.qkv_bias] + ["o_proj"] * spec.out_bias, {}
    if spec.qk_norm:
        over_width = spec.qk_norm_over == "width"
        norms = {
            "q_norm": queries if over_width else spec.head_dim,
            "k_norm": keys if over_width else spec.head_dim,
        }
    if latent := spec.latent:
        expanded = spec.heads * (spec.head_dim - latent.rotary_dim + spec.value_dim)
        matrices = {
            "kv_a_proj_with_mqa": (latent.kv_rank + latent.rotary_dim, hidden),
            "kv_b_proj": (expanded, latent.kv_rank),
        }
        norms = {"kv_a_layernorm": latent.kv_rank}
        if latent.q_rank:
            matrices |= {"q_a_proj": (latent.q_rank, hidden), "q_b_proj": (queries, latent.q_rank)}
            norms["q_a_layernorm"] = latent.q_rank
        else:
            matrices["q_proj"] = (queries, hidden)
        biased += ["q_a_proj"] * ("q" in spec.qkv_bias) + ["kv_a_proj_with_mqa"] * ("k" in spec.qkv_bias)
    matrices["o_proj"] = (hidden, spec.heads * spec.value_dim)
    if spec.gate:
        matrices["gate_proj"] = (spec.heads * spec.value_dim, hidden)
        biased += ["gate_proj"] if "q" in spec.qkv_bias else []
    if spec.relative_bias:
        matrices["relative_bias"] = (spec.relative_bias.buckets, spec.heads)
    if isinstance(index := spec.indexer, IndexerSpec):
        source = latent.q_rank or hidden if latent else hidden
        matrices |= {
            "indexer.q_proj": (index.heads * index.head_dim, source),
            "indexer.k_proj": (index.head_dim, hidden),
        }
        matrices |= {"indexer.weights_proj": (index.heads, hidden)} if index.weighted else {}
        for name, norm in (("indexer.q_norm", index.q_norm), ("indexer.k_norm", index.k_norm)):
            norms |= {name: index.head_dim} if norm else {}
            biased += [name] if norm and norm.has_bias else []

    weights = [
        _random(f"{name}.weight", shape, seed, spread=1.25 * shape[1] ** -0.5)
        for name, shape in matrices.items()
    ]
    heights = {name: shape[0] for name, shape in matrices.items()} | norms
    weights += [
        _random(f"{name}.bias", (heights[name],), seed, spread=0.3) for name in biased if name in heights
    ]
    weights += [
        _random(f"{name}.weight", (size,), seed, spread=0.2, mean=1.2) for name, size in norms.items()
    ]
    weights += [_random("sinks", (spec.heads,), seed, spread=1.0, mean=1.0)] * spec.sinks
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
