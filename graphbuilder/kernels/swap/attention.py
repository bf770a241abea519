"""The rules for onnxruntime's three attention ops."""

from collections.abc import Sequence

import onnx_ir as ir

from graphbuilder.kernels.swap.editing import FLOAT, Swap, attributes_of, has_only, inputs_of

# The inputs of our Attention after q, k, v and the key lengths. A mod's operands follow them.
SINKS, KEY_SCALES, VALUE_SCALES, CHOSEN, FIRST_OPERAND = range(4, 9)
_HALF = ir.DataType.FLOAT16
# As in csrc/mod.c.
_MASK_MODS = {ir.DataType.BOOL: 1, FLOAT: 2}
# The inputs of onnxruntime's GroupQueryAttention, in the order in which ours takes them: q, k and v, the
# cache, seqlens_k and the total length, cos and sin, the sinks, the cache's scales, and query_seqlens.
_GROUP_QUERY_INPUTS = (0, 1, 2, 3, 4, 5, 6, 7, 8, 11, 12, 13, 16)
_PAST_KEYS, _ROTARY, _SINKS = 3, (7, 8), 11


def attention_inputs(*first: ir.Value | None, operands: Sequence[ir.Value | None]) -> list[ir.Value | None]:
    """The inputs of our Attention, with a gap between the `first` ones and a mod's operands."""
    return [*first, *[None] * (FIRST_OPERAND - len(first)), *operands]


def swap_group_query_attention(swap: Swap, node: ir.Node) -> None:
    known = {"num_heads": 0, "kv_num_heads": 0, "scale": 0.0, "softcap": 0.0, "local_window_size": -1}
    known |= {"do_rotary": 0, "rotary_interleaved": 0}
    inputs = inputs_of(node, max(_GROUP_QUERY_INPUTS) + 1)
    q_type, cache_type = (value.dtype if value else None for value in (inputs[0], inputs[_PAST_KEYS]))
    is_int8 = cache_type == ir.DataType.INT8
    scaling = dict.fromkeys(("k_quant_type", "v_quant_type"), "PER_CHANNEL" if is_int8 else "NONE")
    options = attributes_of(
        node,
        known,
        causal=1,
        qk_output=0,
        sliding_window_cache=0,
        smooth_softmax=0,
        kv_cache_bit_width=8,
        **scaling,
    )
    dtype = q_type if is_int8 else cache_type
    if not (
        options and dtype in (FLOAT, _HALF) and has_only(node, inputs=_GROUP_QUERY_INPUTS, outputs=range(3))
    ):
        return
    if options["local_window_size"] == 0 or bool(options["do_rotary"]) > bool(inputs[_ROTARY[0]]):
        return

    def operand(index: int) -> ir.Value | None:
        value = None if index in _ROTARY and not options["do_rotary"] else inputs[index]
        is_half = value and dtype == _HALF and index in (0, 1, 2, *_ROTARY, _SINKS)
        return _cast(value, FLOAT, before=node) if value and is_half else value

    new = swap.replace(
        node,
        "GroupQueryAttention",
        list(map(operand, _GROUP_QUERY_INPUTS)),
        heads=options["num_heads"],
        kv_heads=options["kv_num_heads"],
        scale=options["scale"],
        softcap=options["softcap"],
        window=max(options["local_window_size"], 0),
        is_interleaved=options["rotary_interleaved"],
    )
    if dtype == _HALF:
        _narrow_output(new)


def swap_multi_head_attention(swap: Swap, node: ir.Node) -> None:
    options = attributes_of(node, {"num_heads": 0, "scale": 0.0, "mask_filter_value": 0.0}, unidirectional=0)
    q, k, v = inputs_of(node, 3)
    if (
        options
        and has_only(node, inputs=range(3))
        and _has_rank(q, 3)
        and _has_rank(k, 3, 4)
        and _has_rank(v, 3, 4)
    ):
        heads = dict.fromkeys(("heads", "kv_heads"), options["num_heads"])
        swap.replace(node, "Attention", [q, k, v], scale=options["scale"], merges_output=True, **heads)


def swap_attention(swap: Swap, node: ir.Node) -> None:
    """ONNX's own op, without its cache."""
    known = {"q_num_heads": 0, "kv_num_heads": 0, "scale": None, "softcap": 0.0, "is_causal": 0}
    options = attributes_of(node, known, qk_matmul_output_mode=0, softmax_precision=int(FLOAT))
    q, k, v, mask, _, _, key_lengths = inputs_of(node, 7)
    if not (
        options and has_only(node, inputs=(0, 1, 2, 3, 6)) and all(_has_rank(x, 3, 4) for x in (q, k, v))
    ):
        return
    # Beside key lengths, the causal diagonal lies differently from one release of onnxruntime to the next.
    if (
        options["scale"] == 0
        or (options["is_causal"] and key_lengths)
        or (mask and mask.dtype not in _MASK_MODS)
    ):
        return
    swap.replace(
        node,
        "Attention",
        attention_inputs(q, k, v, key_lengths, operands=[mask]),
        merges_output=_has_rank(q, 3),
        heads=options["q_num_heads"],
        kv_heads=options["kv_num_heads"],
        scale=options["scale"] or 0.0,
        softcap=options["softcap"],
        is_causal=options["is_causal"],
        mod=_MASK_MODS[mask.dtype] if mask and mask.dtype else 0,
    )


def _has_rank(value: ir.Value | None, *ranks: int) -> bool:
    """Whether the value is known to be float32, with one of these ranks."""
    return bool(value and value.dtype == FLOAT and value.shape is not None and len(value.shape) in ranks)


def _cast(value: ir.Value, dtype: ir.DataType, *, before: ir.Node) -> ir.Value:
    # A default name is unique only within its branch, out of which the node may be lifted.
    name = f"{value.name}/for/{before.outputs[0].name}"
    cast = ir.node("Cast", [value], {"to": int(dtype)}, name=name)
    before.prepend(cast)
    cast.outputs[0].name = name
    return cast.outputs[0]


def _narrow_output(node: ir.Node) -> None:
    """Makes the node's users take its first output in fp16."""
    wide, cast = node.outputs[0], ir.node("Cast", [None], {"to": int(_HALF)}, name=f"{node.name}/narrow")
    node.append(cast)
    narrow, name = cast.outputs[0], wide.name
    wide.replace_all_uses_with(narrow, replace_graph_outputs=True)
    cast.replace_input_with(0, wide)
    wide.name, wide.type = f"{name}/float32", ir.TensorType(FLOAT)
    narrow.name, narrow.type, narrow.shape = name, ir.TensorType(_HALF), wide.shape
