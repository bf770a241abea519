"""The load pass that swaps a graph's eligible regions and nodes for ours, and leaves the rest.

A rule looks at one node, and either replaces it or does nothing. It declines any attribute or input that it
does not know, since ignoring one would be silently wrong.
"""

from collections.abc import Callable, Mapping
from pathlib import Path

import onnx
import onnx_ir as ir

from graphbuilder.core.regions import Region
from graphbuilder.core.target import MICROSOFT
from graphbuilder.folder.migrations.regions import record_regions
from graphbuilder.kernels.swap import attention, collectives, fusions, matmuls, recurrent, regions
from graphbuilder.kernels.swap.editing import Swap, is_packed

Rules = Mapping[tuple[str, str], Callable[[Swap, ir.Node], None]]
# Each round sees the nodes that the earlier ones made.
_ROUNDS: tuple[Rules, ...] = (
    {
        ("", "Attention"): attention.swap_attention,
        ("", "Gemm"): matmuls.swap_gemm,
        ("", "MatMul"): matmuls.swap_float_matmul,
        ("", "RMSNormalization"): fusions.swap_rms_norm,
        ("", "SimplifiedLayerNormalization"): fusions.swap_rms_norm,
        (MICROSOFT, "CausalConvWithState"): recurrent.swap_causal_conv,
        (MICROSOFT, "FusedMatMul"): matmuls.swap_float_matmul,
        (MICROSOFT, "GroupQueryAttention"): attention.swap_group_query_attention,
        (MICROSOFT, "LinearAttention"): recurrent.swap_linear_attention,
        (MICROSOFT, "MatMulNBits"): matmuls.swap_matmul_nbits,
        (MICROSOFT, "MoE"): matmuls.swap_moe,
        (MICROSOFT, "MultiHeadAttention"): attention.swap_multi_head_attention,
        (MICROSOFT, "QMoE"): matmuls.swap_moe,
        (MICROSOFT, "SkipSimplifiedLayerNormalization"): fusions.swap_skip_rms_norm,
    },
    {("", "Concat"): fusions.join_matmuls, ("", "Mul"): fusions.fuse_swiglu},
    {("", "Add"): fusions.fuse_row_bias},
)


def swap_nodes(swap: Swap, packed_rank: collectives.PackedRank | None = None) -> Swap:
    """Applies every rule, swaps any collectives, and returns `swap`."""
    record_regions(swap.model)
    # Each is checked against its nodes before any rule changes those.
    found = [region for node in swap.model.graph.all_nodes() if (region := Region.ending_at(node))]
    _swap_regions(swap, found, regions.FIRST)
    for rules in _ROUNDS:
        for node in list(swap.model.graph.all_nodes()):
            if node.graph is not None and (rule := rules.get((node.domain, node.op_type))):
                rule(swap, node)
        swap.remove_unused()
    _swap_regions(swap, found, regions.LATER)
    # A preview sees the whole file, and cannot know where its ranks will run.
    if not swap.is_preview:
        collectives.swap_collectives(swap, packed_rank)
    return swap


def _swap_regions(swap: Swap, found: list[Region], rules: regions.Rules) -> None:
    for region in found:
        if region.kind in rules and region.last.graph is not None:
            rules[region.kind](swap, region.as_it_stands())
    swap.remove_unused()


def preview_swap(model: onnx.ModelProto, folder: Path) -> Swap:
    """What loading would swap, found without a compiler, and without reading all of the weights."""
    swap = Swap(model, folder, 0, lambda _: True, is_preview=True)
    return swap if is_packed(model) else swap_nodes(swap)
