"""The rules for the ops that carry a state from token to token."""

import onnx_ir as ir

from graphbuilder.kernels.swap.editing import (
    FLOAT,
    Swap,
    attributes_of,
    has_only,
    inputs_of,
    is_constant,
    shape_of_constant,
)

# As in csrc/causal_conv.c and csrc/linear_attention.c.
_MAX_TAPS, _WIDEST_VECTOR = 6, 16


def swap_causal_conv(swap: Swap, node: ir.Node) -> None:
    """A convolution of [batch, tokens, channels] whose own state nothing reads."""
    (x, weight, bias, earlier), state = inputs_of(node, 4), node.outputs[1]
    options = attributes_of(node, {"activation": "none", "channels_last": 0})
    if not (options and options["channels_last"] and earlier and weight and is_constant(weight, FLOAT)):
        return
    shape, is_read = shape_of_constant(weight), state.uses() or state.is_graph_output()
    # The op also takes several axes of channels.
    is_flat = any(
        each is not None and each.shape is not None and len(each.shape) == 3 for each in (x, earlier)
    )
    if is_flat and len(node.inputs) == 4 and len(shape) == 3 and 1 < shape[2] <= _MAX_TAPS and not is_read:
        state.name = ""
        swap.replace(
            node, "CausalConv", [x, weight, bias, earlier], activates=options["activation"] != "none"
        )


def swap_linear_attention(swap: Swap, node: ir.Node) -> None:
    """A gated rule with one decay for each head, and as many heads of keys as of queries."""
    defaults = {"update_rule": "gated_delta", "q_num_heads": 0, "kv_num_heads": 0, "scale": 0.0}
    operands, options = inputs_of(node, 6), attributes_of(node, defaults)
    widths = [
        value.shape[-1] if value and value.shape and value.dtype == FLOAT else None for value in operands
    ]
    if not (options and options["scale"] and has_only(node, inputs=range(6), outputs=(0, 1))):
        return
    q, k, _, value_dim, decays, betas = widths
    rule, heads = "gated" if operands[5] is None else "gated_delta", options["kv_num_heads"]
    has_gates = options["update_rule"] == rule and decays == heads and (operands[5] is None or betas == heads)
    has_heads = isinstance(q, int) and q == k and 0 < options["q_num_heads"] <= heads
    has_state = isinstance(value_dim, int) and value_dim % _WIDEST_VECTOR == 0
    if has_gates and has_heads and has_state and len(node.outputs) == 2 and node.outputs[1].name:
        swap.replace(node, "LinearAttention", operands, scale=options["scale"])
