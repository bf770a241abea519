"""The load pass that swaps a graph's eligible regions and nodes for ours, and leaves the rest.

A rule looks at one node, and either replaces it or does nothing. It declines any attribute or input that it
does not know, since ignoring one would be silently wrong.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import onnx
import onnx_ir as ir

from graphbuilder.core.regions import Region
from graphbuilder.core.target import MICROSOFT
from graphbuilder.folder.migrations.regions import record_regions
from graphbuilder.kernels.swap import (
    attention,
    collectives,
    fusions,
    layouts,
    matmuls,
    narrowing,
    recurrent,
    regions,
)
from graphbuilder.kernels.swap.editing import DOMAIN, Swap, is_packed

Rules = Mapping[tuple[str, str], Callable[[Swap, ir.Node], None]]
# Each round sees the nodes that the earlier ones made.
_ROUNDS: tuple[Rules, ...] = (
    {
        ("", "Attention"): attention.swap_attention,
        ("", "Gemm"): matmuls.swap_gemm,
        ("", "MatMul"): matmuls.swap_float_matmul,
        ("", "LayerNormalization"): fusions.swap_norm,
        ("", "RMSNormalization"): fusions.swap_norm,
        ("", "SimplifiedLayerNormalization"): fusions.swap_norm,
        (MICROSOFT, "CausalConvWithState"): recurrent.swap_causal_conv,
        (MICROSOFT, "FusedMatMul"): matmuls.swap_float_matmul,
        (MICROSOFT, "GroupQueryAttention"): attention.swap_group_query_attention,
        (MICROSOFT, "LinearAttention"): recurrent.swap_linear_attention,
        (MICROSOFT, "MatMulNBits"): matmuls.swap_matmul_nbits,
        (MICROSOFT, "MoE"): matmuls.swap_moe,
        (MICROSOFT, "MultiHeadAttention"): attention.swap_multi_head_attention,
        (MICROSOFT, "QMoE"): matmuls.swap_moe,
        (MICROSOFT, "SkipLayerNormalization"): fusions.swap_skip_norm,
        (MICROSOFT, "SkipSimplifiedLayerNormalization"): fusions.swap_skip_norm,
    },
    {("", "Concat"): fusions.join_matmuls, ("", "Mul"): fusions.fuse_swiglu},
    {
        ("", "Add"): fusions.fuse_addition,
        **{("", op): fusions.fuse_activation for op in ("Gelu", "Mul", "Relu")},
        **{(MICROSOFT, op): fusions.fuse_activation for op in ("FastGelu", "Gelu", "QuickGelu")},
    },
)
_LAYOUTS: Rules = {
    ("", "RotaryEmbedding"): layouts.swap_rotary,
    (DOMAIN, "Attention"): layouts.read_attention_in_place,
    (DOMAIN, "CacheWrite"): layouts.write_cache_in_place,
}


def swap_nodes(
    swap: Swap, packed_rank: collectives.PackedRank | None = None, caches: Iterable[Sequence[str]] = ()
) -> Swap:
    """Applies every rule, swaps any collectives, and returns `swap`.

    `caches` names each layer's cache inputs, if the caller will hold those in whatever type they then have.
    """
    record_regions(swap.model)
    # Each is checked against its nodes before any rule changes those.
    found = [region for node in swap.model.graph.all_nodes() if (region := Region.ending_at(node))]
    _swap_regions(swap, found, regions.FIRST)
    for rules in _ROUNDS:
        _apply(swap, rules)
    _swap_regions(swap, found, regions.LATER)
    _apply(swap, _LAYOUTS)
    if is_narrow := narrowing.is_narrow(swap.source):
        narrowing.narrow_attention(swap)
    narrowing.code_caches(swap, caches, narrows_floats=is_narrow)
    # A preview sees the whole file, and cannot know where its ranks will run.
    if not swap.is_preview:
        collectives.swap_collectives(swap, packed_rank)
    return swap


def _apply(swap: Swap, rules: Rules) -> None:
    for node in list(swap.model.graph.all_nodes()):
        if node.graph is not None and (rule := rules.get((node.domain, node.op_type))):
            rule(swap, node)
    swap.remove_unused()


def _swap_regions(swap: Swap, found: list[Region], rules: regions.Rules) -> None:
    for region in found:
        if region.kind in rules and region.last.graph is not None:
            rules[region.kind](swap, region.as_it_stands())
    swap.remove_unused()


def preview_swap(model: onnx.ModelProto, folder: Path) -> Swap:
    """What loading would swap, found without a compiler, and without reading all of the weights."""
    swap = Swap(model, folder, 0, lambda _: True, is_preview=True)
    return swap if is_packed(model) else swap_nodes(swap)
