"""The rule for the body of our tiled attention, which the ring and every score_mod and mask_mod go through.

The body is what ops/partial.py emits for one tile of queries:

    scores = mod(q @ k.T * scale);  p = softmax(scores);  concat(p @ v, max(scores) - log(max(p)))
"""

import numpy as np
import onnx_ir as ir

from graphbuilder.kernels.mods import write_mod
from graphbuilder.kernels.swap.editing import (
    FLOAT,
    Swap,
    attributes_of,
    before,
    is_constant,
    made_by,
    only_user,
)

# As in csrc/mod.h.
_HIDDEN = np.float32(-1e30)


def swap_tile(swap: Swap, softmax: ir.Node) -> None:
    body, masked = softmax.graph, softmax.inputs[0]
    if not (swap.is_our_build and body and masked) or body is swap.model.graph:
        return
    result = made_by(body.outputs[-1], "Concat")
    product = next((node for node in body if node.op_type in ("MatMul", "FusedMatMul")), None)
    if not (result and product and len(result.inputs) == 2 and _is_log_sum_exp(result.inputs[1], softmax)):
        return
    weighing, factors = made_by(before(result.inputs[0], "Reshape"), "MatMul"), _factors(swap, product)
    if not (weighing and factors and before(weighing.inputs[0], "Reshape") is softmax.outputs[0]):
        return
    (q, k, scale), v = factors, weighing.inputs[1]
    scores = (only_user(product.outputs[0], "Reshape") or product).outputs[0]
    if not (v and q.dtype == k.dtype == v.dtype == FLOAT and scale and (mask := _mask_in(swap, masked))):
        return
    if (mod := write_mod(scores, masked, mask)) and swap.adopt_mod(mod.source):
        # The mod's operands are cut to the same keys, which spares the copies of K and V.
        k, v = (_uncut(swap, x, body) for x in (k, v))
        inputs = [q, k, v, None, *mod.operands]
        swap.replace(result, "Attention", inputs, scale=scale, mod=mod.source.id, gives_log_sum_exp=True)


def _is_log_sum_exp(value: ir.Value | None, softmax: ir.Node) -> bool:
    if not (difference := made_by(value, "Sub")):
        return False
    peak, likeliest = made_by(difference.inputs[0], "ReduceMax"), made_by(difference.inputs[1], "Log")
    return bool(
        peak
        and likeliest
        and peak.inputs[0] is softmax.inputs[0]
        and before(likeliest.inputs[0], "ReduceMax") is softmax.outputs[0]
    )


def _factors(swap: Swap, product: ir.Node) -> tuple[ir.Value, ir.Value, float] | None:
    """The queries, the keys and the scale, from FusedMatMul or from the standard ops that stand for it."""
    q, k = product.inputs
    if (options := attributes_of(product, {"alpha": 1.0, "transB": 0})) is None:
        return None
    scale = options["alpha"]
    if not options["transB"]:
        k = transpose.inputs[0] if (transpose := made_by(k, "Transpose")) else None
        if (scaling := made_by(q, "Mul")) and (factor := scaling.inputs[1]) and is_constant(factor, FLOAT, 1):
            q, scale = scaling.inputs[0], scale * swap.read(factor).item()
    q = before(q, "Reshape")
    return (q, k, scale) if q and k else None


def _mask_in(swap: Swap, masked: ir.Value) -> ir.Value | None:
    """What hides keys, in the last step before the softmax: a condition, or a bias."""
    if (choice := made_by(masked, "Where")) and swap.equals(choice.inputs[2], _HIDDEN):
        return choice.inputs[0]
    return addition.inputs[1] if (addition := made_by(masked, "Add")) else None


def _uncut(swap: Swap, value: ir.Value, body: ir.Graph) -> ir.Value:
    cut = made_by(value, "Slice")
    if (
        cut
        and cut.graph is body
        and len(cut.inputs) == 4
        and swap.equals(cut.inputs[1], 0)
        and swap.equals(cut.inputs[3], 2)
    ):
        return cut.inputs[0] or value
    return value
