"""The rules for the regions that our own ops record."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from graphbuilder.core.graphs import bodies_of, made_by
from graphbuilder.core.regions import Kind, Region
from graphbuilder.core.target import INT8_ARITHMETIC
from graphbuilder.kernels.mods import write_mod
from graphbuilder.kernels.packing import MAX_INT8_BLOCK, Format, Matrix, Numbers
from graphbuilder.kernels.swap.attention import (
    CHOSEN,
    FIRST_OPERAND,
    KEY_SCALES,
    SINKS,
    VALUE_SCALES,
    attention_inputs,
)
from graphbuilder.kernels.swap.editing import (
    DOMAIN,
    FLOAT,
    Swap,
    inputs_of,
    is_constant,
    made_by_ours,
    remove,
    set_attributes,
    shape_of_constant,
)
from graphbuilder.kernels.swap.matmuls import blockwise, replace_experts, replace_product
from graphbuilder.quantization.formats import GRID
from graphbuilder.quantization.rounding import hadamard

_QUERY_LENGTHS = 12
_OF_AN_EXPERT = ("weights", "scales", "zeros", "bias")


def swap_rotated_matmul(swap: Swap, region: Region) -> None:
    """Swaps an int8 projection: `x`, turned by `rotation` and rounded, times `codes` and `scales`."""
    x, rotation, codes, scales = map(region.inputs.get, ("x", "rotation", "codes", "scales"))
    if not (codes and scales and is_constant(codes, ir.DataType.UINT8) and swap.equals(rotation, hadamard())):
        return
    inputs, outputs = shape_of_constant(codes)

    def read() -> Numbers:
        quads = swap.read(codes).reshape(-1, 4, outputs)
        words = np.empty((len(quads), outputs, 4), np.uint8)
        for byte in range(4):
            words[..., byte] = quads[:, byte]
        return Numbers(words.view(np.uint32)[..., 0].T, output_scales=swap.read(scales).ravel())

    if inputs % GRID == 0 and is_constant(scales, FLOAT, outputs):
        block = max(size for size in range(GRID, MAX_INT8_BLOCK + 1, GRID) if inputs % size == 0)
        matrix = Matrix(Format.INT8, outputs, inputs, read, block, is_rotated=True, weights=str(codes.name))
        replace_product(swap, region.last, x, matrix, (codes, scales))


def swap_offset_matmul(swap: Swap, region: Region) -> None:
    """Swaps `x` times `codes` of so many `bits`, whose blocks of `block_size` have `scales` and `zeros`."""
    x, *stored = (region.inputs[name] for name in ("x", "codes", "scales", "zeros"))
    bits, size = region.parameters["bits"], region.parameters["block_size"]
    if x.dtype == FLOAT and is_constant(stored[1]):
        outputs, blocks = shape_of_constant(stored[1])
        matrix = blockwise(swap, (1, outputs, blocks * size), bits, size, *stored)
        replace_product(swap, region.last, x, matrix, tuple(stored))


def swap_expert_loop(swap: Swap, region: Region) -> None:
    """Swaps a loop that gives each token of `x` to the `top_k` experts by its `logits`.

    The two matrices of so many `bits` are `0` and `1`, each with `weights`, `scales`, and any `zeros` and
    `bias`. The `gate` may be clamped.
    """
    operands = []
    for index, bits in enumerate(region.parameters["bits"]):
        codes, scales, zeros, bias = (region.inputs.get(f"{index} {name}") for name in _OF_AN_EXPERT)
        if not (codes and scales and is_constant(codes) and is_constant(scales)):
            return
        *leading, row_bytes = shape_of_constant(codes)
        inputs = row_bytes * 8 // bits
        size = inputs // shape_of_constant(scales)[-1]
        operands.append(
            (blockwise(swap, (*leading, inputs), bits, size, codes, scales, zeros), (codes, scales), bias)
        )
    top_k, gate = region.parameters["top_k"], region.parameters["gate"]
    replace_experts(swap, region.last, region.inputs["x"], region.inputs["logits"], operands, top_k, **gate)


def swap_attention_tile(swap: Swap, region: Region) -> None:
    """Swaps attention of `q` to `k` and `v` that gives its log-sum-exp too.

    The nodes from its `scores` to `masked` become a mod, in which `mask` hides keys. A query may see only the
    keys that it has `chosen`.
    """
    (q, k, v), inner = (region.inputs[name] for name in "qkv"), region.inner
    is_float = q.dtype == k.dtype == v.dtype == FLOAT
    mod = write_mod(inner["scores"], inner["masked"], inner["mask"]) if is_float else None
    if mod and (scale := region.parameters["scale"]) and swap.adopt_mod(mod.source):
        # The mod's operands are cut to the keys that the tile sees, which spares the copies of K and V.
        inputs = attention_inputs(q, k, v, operands=mod.operands)
        inputs[CHOSEN] = region.inputs.get("chosen")
        swap.replace(region.last, "Attention", inputs, scale=scale, mod=mod.source.id, gives_log_sum_exp=True)


def swap_choice_tile(swap: Swap, region: Region) -> None:
    """Swaps the choice among `keys`, up to each row's `end`, by `q` at `positions` with any `weights`.

    Any nodes from its `scores` to `changed` become a mod. Its parameters are the op's attributes.
    """
    inputs, inner = list(map(region.inputs.get, ("q", "keys", "positions", "end", "weights"))), region.inner
    if region.inputs["keys"].dtype not in (FLOAT, ir.DataType.FLOAT16):
        return
    if not inner:
        swap.replace(region.last, "ChooseKeys", inputs, **region.parameters)
    elif (mod := write_mod(inner["scores"], inner["changed"])) and swap.adopt_mod(mod.source):
        swap.replace(
            region.last, "ChooseKeys", [*inputs, *mod.operands], mod=mod.source.id, **region.parameters
        )


def allow_rounding(swap: Swap, region: Region) -> None:
    """Lets a product with a checkpoint's own codes round its activations, so that our kernel can take it."""
    set_attributes(region.last, accuracy_level=INT8_ARITHMETIC)


def swap_cache_write(swap: Swap, region: Region) -> None:
    """Swaps the writing of `new` to `cache`: each row's first `lengths` tokens go to the slots from `past`.

    An int8 cache has `scales`.
    """
    inputs = list(map(region.inputs.get, ("cache", "new", "past", "lengths", "scales")))
    if region.inputs["new"].dtype == FLOAT and region.inputs["cache"].dtype in (FLOAT, ir.DataType.INT8):
        swap.replace(region.last, "CacheWrite", inputs)


def read_codes_directly(swap: Swap, region: Region) -> None:
    """Gives our Attention the `codes` of an int8 cache and their `scales`, in place of their product."""
    for user, index in list(region.last.outputs[0].uses()):
        if (user.domain, user.op_type) == (DOMAIN, "Attention") and index in (1, 2):
            user.resize_inputs(max(len(user.inputs), FIRST_OPERAND))
            user.replace_input_with(index, region.inputs["codes"])
            user.replace_input_with((KEY_SCALES, VALUE_SCALES)[index - 1], region.inputs["scales"])


def take_one_tile(swap: Swap, region: Region) -> None:
    """Flattens a loop over tiles of `q`, their `positions` and any more, where our op can take all at once.

    `looped` is the loop's result, and `tile` the number of queries in a tile.
    """
    loop, positions = made_by(region.inner["looped"], "Scan"), region.inputs["positions"]
    if loop is None or not any(
        made_by_ours(bodies_of(loop)[0].outputs[0], op) for op in ("Attention", "ChooseKeys")
    ):
        return
    body = bodies_of(loop)[0]
    tile = ir.node("Shape", [positions], {"start": 1})
    turn = ir.node("Constant", [], {"value_int": 0})
    for role, node in (("tile", tile), ("turn", turn)):
        node.name = node.outputs[0].name = f"{region.last.outputs[0].name}/{role}"
    whole = dict(zip(body.inputs, (*region.inputs.values(), turn.outputs[0]), strict=True))
    whole[region.inner["tile"]] = tile.outputs[0]
    for node in body:
        for index, value in enumerate(node.inputs):
            node.replace_input_with(index, whole.get(value, value) if value else None)
        for value in node.outputs:
            value.shape = None
    region.last.prepend([tile, turn])
    _inline(body, region.last)


def finish_in_kernel(swap: Swap, region: Region) -> None:
    """Lets our Attention give its finished output, with any `sinks`, if nothing else needs its `partial`."""
    partial = region.inputs["partial"]
    if (node := made_by_ours(partial, "Attention")) and len(partial.uses()) == 1:
        inputs = inputs_of(node, max(len(node.inputs), FIRST_OPERAND))
        inputs[SINKS] = region.inputs.get("sinks")
        swap.replace_like(region.last, node, inputs, gives_log_sum_exp=False)


def keep_one_branch(swap: Swap, region: Region) -> None:
    """Flattens an If whose branches compute the same, each at the sizes where its stock kernel is quick."""
    node = region.last
    branches = sorted(bodies_of(node), key=lambda body: body is not node.attributes["then_branch"].value)
    if (kept := next(filter(_takes_every_size, branches), None)) is not None:
        _inline(kept, node)


def _inline(body: ir.Graph, node: ir.Node) -> None:
    """Puts the nodes of a branch or a loop in the place of a node that has the same results."""
    results, nodes = list(body.outputs), list(body)
    body.outputs.clear()
    body.remove(nodes)
    node.prepend(nodes)
    for old, new in zip(node.outputs, results, strict=True):
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        new.name, new.type, new.shape = old.name, old.type, old.shape
    remove(node)


def skip_zeroing_of_padding(swap: Swap, region: Region) -> None:
    """Gives `x` itself to our GroupQueryAttention, which reads no padding once it knows the `lengths`."""
    for user, index in list(region.last.outputs[0].uses()):
        if (user.domain, user.op_type, index) == (DOMAIN, "GroupQueryAttention", 0):
            given = made_by(user.inputs[_QUERY_LENGTHS], "Cast")
            if given and given.inputs[0] is region.inputs["lengths"]:
                user.replace_input_with(0, region.inputs["x"])


def _takes_every_size(branch: ir.Graph) -> bool:
    return any(
        node.domain == DOMAIN
        and (node.op_type == "GroupQueryAttention" or node.attributes.get_int("gives_log_sum_exp"))
        for node in branch.all_nodes()
    )


# The first are swapped before the rules for nodes could take their parts, and the others once those have run.
Rules = dict[Kind, Callable[[Swap, Region], None]]
FIRST: Rules = {
    Kind.ROTATED_MATMUL: swap_rotated_matmul,
    Kind.OFFSET_MATMUL: swap_offset_matmul,
    Kind.EXPERT_LOOP: swap_expert_loop,
    Kind.UNROUNDED_PRODUCT: allow_rounding,
    Kind.ATTENTION_TILE: swap_attention_tile,
    Kind.CHOICE_TILE: swap_choice_tile,
}
LATER: Rules = {
    Kind.EQUAL_BRANCHES: keep_one_branch,
    Kind.ZEROED_PADDING: skip_zeroing_of_padding,
    Kind.CACHE_WRITE: swap_cache_write,
    Kind.CACHE_READ: read_codes_directly,
    Kind.TILE_LOOP: take_one_tile,
    Kind.FINISHED_ATTENTION: finish_in_kernel,
}
