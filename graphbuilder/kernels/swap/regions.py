"""The rules for the regions that our own ops record."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from graphbuilder.core.graphs import bodies_of, made_by
from graphbuilder.core.regions import Kind, Region
from graphbuilder.kernels.mods import write_mod
from graphbuilder.kernels.packing import MAX_INT8_BLOCK, Format, Matrix, Numbers
from graphbuilder.kernels.swap.editing import DOMAIN, FLOAT, Swap, is_constant, remove, shape_of_constant
from graphbuilder.kernels.swap.matmuls import replace_product
from graphbuilder.quantization.formats import GRID
from graphbuilder.quantization.rounding import hadamard

_QUERY_LENGTHS = 12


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


def swap_attention_tile(swap: Swap, region: Region) -> None:
    """Swaps attention of `q` to `k` and `v` that gives its log-sum-exp too.

    The nodes from its `scores` to `masked` become a mod, in which `mask` hides keys.
    """
    (q, k, v), inner = (region.inputs[name] for name in "qkv"), region.inner
    is_float = q.dtype == k.dtype == v.dtype == FLOAT
    mod = write_mod(inner["scores"], inner["masked"], inner["mask"]) if is_float else None
    if mod and (scale := region.parameters["scale"]) and swap.adopt_mod(mod.source):
        # The mod's operands are cut to the keys that the tile sees, which spares the copies of K and V.
        inputs = [q, k, v, None, *mod.operands]
        swap.replace(region.last, "Attention", inputs, scale=scale, mod=mod.source.id, gives_log_sum_exp=True)


def keep_one_branch(swap: Swap, region: Region) -> None:
    """Flattens an If whose branches compute the same, each at the sizes where its stock kernel is quick."""
    node = region.last
    branches = sorted(bodies_of(node), key=lambda body: body is not node.attributes["then_branch"].value)
    if (kept := next(filter(_takes_every_size, branches), None)) is None:
        return
    results, nodes = list(kept.outputs), list(kept)
    kept.outputs.clear()
    kept.remove(nodes)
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
        and (node.op_type == "GroupQueryAttention" or "gives_log_sum_exp" in node.attributes)
        for node in branch.all_nodes()
    )


# The first are swapped before the rules for nodes could take their parts, and the others once those have run.
Rules = dict[Kind, Callable[[Swap, Region], None]]
FIRST: Rules = {Kind.ROTATED_MATMUL: swap_rotated_matmul, Kind.ATTENTION_TILE: swap_attention_tile}
LATER: Rules = {Kind.EQUAL_BRANCHES: keep_one_branch, Kind.ZEROED_PADDING: skip_zeroing_of_padding}
