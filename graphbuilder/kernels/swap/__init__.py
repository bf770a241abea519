"""The load pass that swaps a graph's eligible nodes for ours, and leaves the rest.

A rule looks at one node, and either replaces it or does nothing. It declines any attribute or input that it
does not know, since ignoring one would be silently wrong.
"""

from collections.abc import Callable, Mapping
from pathlib import Path

import onnx
import onnx_ir as ir

from graphbuilder.core.target import MICROSOFT
from graphbuilder.kernels.swap import attention, branches, collectives, fusions, matmuls, recurrent, tiles
from graphbuilder.kernels.swap.editing import DOMAIN, Swap, is_packed

Rules = Mapping[tuple[str, str], Callable[[Swap, ir.Node], None]]
# Each round sees the nodes that the earlier ones made.
_ROUNDS: tuple[Rules, ...] = (
    # Before its rotation can be taken for a product of its own.
    {(MICROSOFT, "MatMulIntegerToFloat"): matmuls.swap_rotated_matmul},
    {
        ("", "Attention"): attention.swap_attention,
        ("", "Gemm"): matmuls.swap_gemm,
        ("", "MatMul"): matmuls.swap_float_matmul,
        ("", "RMSNormalization"): fusions.swap_rms_norm,
        ("", "SimplifiedLayerNormalization"): fusions.swap_rms_norm,
        ("", "Softmax"): tiles.swap_tile,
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
    {
        ("", "Concat"): fusions.join_matmuls,
        ("", "If"): branches.keep_one_branch,
        ("", "Mul"): fusions.fuse_swiglu,
    },
    {(DOMAIN, "GroupQueryAttention"): branches.skip_zeroing_of_padding},
)


def swap_nodes(swap: Swap, packed_rank: collectives.PackedRank | None = None) -> Swap:
    """Applies every rule, swaps any collectives, and returns `swap`."""
    for rules in _ROUNDS:
        for node in list(swap.model.graph.all_nodes()):
            if node.graph is not None and (rule := rules.get((node.domain, node.op_type))):
                rule(swap, node)
        swap.remove_unused()
    # A preview sees the whole file, and cannot know where its ranks will run.
    if not swap.is_preview:
        collectives.swap_collectives(swap, packed_rank)
    return swap


def preview_swap(model: onnx.ModelProto, folder: Path) -> Swap:
    """What loading would swap, found without a compiler, and without reading all of the weights."""
    swap = Swap(model, folder, 0, lambda _: True, is_preview=True)
    return swap if is_packed(model) else swap_nodes(swap)
