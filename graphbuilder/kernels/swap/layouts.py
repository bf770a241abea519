"""The rules that let our nodes read and write heads where they lie, so that no stock node copies them."""

import onnx_ir as ir

from graphbuilder.core.graphs import made_by, only_user
from graphbuilder.kernels.swap.editing import FLOAT, Swap, attributes_of, has_only, inputs_of, set_attributes

_HEADS_FIRST = (0, 2, 1, 3)


def read_attention_in_place(swap: Swap, node: ir.Node) -> None:
    for index, (name, count) in enumerate((("q", "heads"), ("k", "kv_heads"), ("v", "kv_heads"))):
        if heads := _read_merged_heads(node, index):
            set_attributes(node, **{count: heads})
        _read_channels(node, index, f"{name}_channels")
    _write_merged_heads(swap, node)


def write_cache_in_place(swap: Swap, node: ir.Node) -> None:
    _read_merged_heads(node, 1)
    _read_channels(node, 1, "channels")


def swap_rotary(swap: Swap, node: ir.Node) -> None:
    """ONNX's RotaryEmbedding of merged heads, by a table of positions."""
    options = attributes_of(node, {"interleaved": 0, "num_heads": 0, "rotary_embedding_dim": 0})
    x, cos, _, positions = inputs_of(node, 4)
    if not (options and has_only(node, inputs=range(4)) and x and x.dtype == FLOAT and cos and positions):
        return
    if x.shape and len(x.shape) == 3 and cos.shape and cos.shape[1] == options["rotary_embedding_dim"] / 2:
        heads, is_interleaved = options["num_heads"], options["interleaved"]
        new = swap.replace(node, "Rotary", node.inputs, heads=heads, is_interleaved=is_interleaved)
        _read_channels(new, 0, "channels")


def _read_merged_heads(node: ir.Node, index: int) -> int | None:
    """Gives a node the tensor whose heads were split to make one of its inputs. Returns how many they are."""
    transpose = made_by(node.inputs[index], "Transpose")
    reshape = made_by(transpose.inputs[0], "Reshape") if transpose and _swaps_heads(transpose) else None
    if reshape and (merged := reshape.inputs[0]) and (heads := _count_heads(merged, reshape.outputs[0])):
        node.replace_input_with(index, merged)
        return heads
    return None


def _write_merged_heads(swap: Swap, node: ir.Node) -> None:
    transpose = only_user(node.outputs[0], "Transpose")
    reshape = only_user(transpose.outputs[0], "Reshape") if transpose and _swaps_heads(transpose) else None
    if transpose and reshape and _count_heads(reshape.outputs[0], transpose.outputs[0]):
        swap.replace_like(reshape, node, node.inputs, merges_output=True)


def _read_channels(node: ir.Node, index: int, attribute: str) -> None:
    """Gives a node the tensor whose channels were split to make one of its inputs."""
    part = node.inputs[index]
    if not (part and (split := made_by(part, "Split")) and split.attributes.get_int("axis") in (-1, 2)):
        return
    widths = [each.shape[2] if each.shape and len(each.shape) == 3 else None for each in split.outputs]
    known = [width for width in widths if isinstance(width, int) and width > 0]
    if len(known) == len(widths):
        place = split.outputs.index(part)
        node.replace_input_with(index, split.inputs[0])
        set_attributes(node, **{attribute: [sum(known[:place]), sum(known[: place + 1])]})


def _swaps_heads(transpose: ir.Node) -> bool:
    return tuple(transpose.attributes.get_ints("perm", ())) == _HEADS_FIRST


def _count_heads(merged: ir.Value, parted: ir.Value) -> int | None:
    """How many heads there are, if these are [batch, tokens, channels] and [batch, tokens, heads, size]."""
    a, b = merged.shape, parted.shape
    if not (a and b and (len(a), len(b)) == (3, 4) and a[:2] == b[:2]) or a.has_unknown_dim():
        return None
    heads, size = b[2:]
    return heads if isinstance(heads, int) and isinstance(size, int) and merged.dtype == FLOAT else None
