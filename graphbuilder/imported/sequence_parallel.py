"""Emits a graph for one rank's share of the tokens.

A projection, a convolution or an attention starts a split, and every later node keeps it if a rule allows.
Before any other node the ranks gather, and the next of those three splits again.
"""

from collections.abc import Callable

from graphbuilder.core.annotations import Gather, NodeProbe
from graphbuilder.imported import image_rules, token_rules
from graphbuilder.imported.arithmetic import share_of
from graphbuilder.imported.axes import RULES, input_axes
from graphbuilder.imported.graph import ATTEND, Node, Value
from graphbuilder.imported.layout import Layout
from graphbuilder.imported.placements import LocalShard, Placements
from graphbuilder.imported.sizes import is_computable, product
from graphbuilder.imported.token_rules import CannotSplitError
from graphbuilder.tracing.tensor import Tensor

# A shorter axis is more likely a few modulation vectors than tokens.
_FEWEST_TOKENS = 8
_LITTLE_WORK = 0.02
_ALONG_THE_SPLIT: dict[str, Callable[[Placements, Node, Layout], list[LocalShard]]] = {
    ATTEND: token_rules.attend,
    "Concat": token_rules.concat,
    "Conv": image_rules.convolve,
    "GroupNormalization": image_rules.group_norm,
    "InstanceNormalization": image_rules.group_norm,
    "Reshape": token_rules.reshape,
    "Resize": image_rules.upsample,
    "Slice": token_rules.cut,
    "Split": token_rules.cut,
}


def emit_graph(placements: Placements) -> dict[str, Tensor]:
    """Emits every node, and returns the whole outputs by name."""
    graph, queried = placements.emitter.graph, _queried(placements)
    for node in placements.source.nodes:
        with graph.scope(node.name):
            _emit(placements, node, not queried.isdisjoint(node.inputs[:1]))
            _probe(placements, node)
    outputs = {}
    for name, value in placements.source.outputs.items():
        placements.reason = Gather(node=name, op="output", why="every rank gives the whole of it")
        with graph.scope(name):
            outputs[name] = placements.replicate(value)
    return outputs


def _queried(placements: Placements) -> set[Value]:
    """The values that lead to more than keys and values.

    Cross attention's context does not, and stays whole.
    """
    found = set(placements.source.outputs.values())
    for node in reversed(placements.source.nodes):
        if found.intersection(node.outputs):
            found.update(node.operands[:1] if node.op == ATTEND else node.operands)
    return found


def _emit(placements: Placements, node: Node, may_start: bool) -> None:
    # The largest input comes first, since it is the dearest to gather.
    split = [(index, x) for index, x in enumerate(node.inputs) if x and x in placements.computed]
    split.sort(key=lambda each: -placements.source.sampled(product(each[1].sizes)))
    held = [(index, placements.computed[x].layout) for index, x in split]
    if not held and may_start and placements.ranks > 1 and (layout := _first_split(placements, node)):
        held = [(0, layout)]
    op = node.op.replace(ATTEND, "Attention")
    why = "a branch or a loop reads it"
    for index, layout in held:
        placements.reason = Gather(node=node.name, op=op, why="its inputs are split in different ways")
        try:
            placements.keep(node, _split(placements, node, index, layout))
            return
        except CannotSplitError as reason:
            why = str(reason)
    placements.reason = Gather(node=node.name, op=op, why=why)
    placements.emit_replicated(node)


def _first_split(placements: Placements, node: Node) -> Layout | None:
    """How a node whose inputs are whole should split its first one, if it is worth starting there."""
    source, x, axis = placements.source, node.x, None
    if node.op == ATTEND:
        axis = 2
    elif node.op == "Conv" and x.rank > 2 and node.operands[1].rank == x.rank:
        axis = max(x.rank - 2, 2)
        # An embedding of patches is mostly little work, and its tokens divide more evenly than its rows.
        kernel, stride = node.operands[1].sizes[axis], node.attributes.get("strides", [1] * x.rank)[axis - 2]
        axis = None if kernel == stride > 1 and share_of(source, {node}) < _LITTLE_WORK else axis
    elif (node.matrix or node.op.endswith(".MatMulNBits")) and x.rank > 2:
        axis = max(range(x.rank - 1), key=lambda axis: source.sampled(x.sizes[axis]))
        axis = axis if source.sampled(x.sizes[axis]) >= _FEWEST_TOKENS else None
    is_known = axis is not None and x.sizes[axis] != 1 and is_computable(x.sizes[axis], source.symbols)
    return Layout.even(axis, x.sizes[axis]) if axis is not None and is_known else None


def _split(placements: Placements, node: Node, index: int, layout: Layout) -> list[LocalShard]:
    """The node's results as shares, given that of its input `index`."""
    for axis in range(node.y.rank):
        if (axes := input_axes(placements.source, node, axis)) and axes[index] == layout.axis:
            size = node.y.sizes[axis]
            if node.op == "Concat" and layout == Layout.even(axis, layout.size):
                return [_beside(placements, node, axis)]
            if any(y.sizes[axis] != layout.size for y in node.outputs if y) or size == 1:
                raise CannotSplitError("its split axis may be broadcast")
            return [
                LocalShard(tensor, layout.on(axis))
                for tensor in placements.along(node, axes, layout.on(axis))
            ]
    if node.op in _ALONG_THE_SPLIT and (index == 0 or node.op in (ATTEND, "Concat")):
        return _ALONG_THE_SPLIT[node.op](placements, node, layout)
    has_rule = node.op in RULES or node.op in _ALONG_THE_SPLIT
    raise CannotSplitError("it mixes the split axis" if has_rule else "the op has no rule")


def _beside(placements: Placements, node: Node, axis: int) -> LocalShard:
    """A Concat across the split. Its inputs' sizes must be equal, even where their formulas differ."""
    if not all(map(placements.source.knows, (*node.operands, node.y))):
        raise CannotSplitError("its shape does not follow from the inputs' sizes")
    layout = Layout.even(axis, node.y.sizes[axis])
    inputs = [placements.shard(value, Layout.even(axis, value.sizes[axis])) for value in node.operands]
    return LocalShard(
        placements.emitter.emit(node, inputs, [placements.local_shape(node.y, layout)])[0], layout
    )


def _probe(placements: Placements, node: Node) -> None:
    """Notes which part of which of the file's tensors each result is, for `verify`."""
    for value in (y for y in node.outputs if y and y.name and y.dtype and y.dtype.is_floating_point()):
        probe = NodeProbe(value="", original=value.name, node=node.name)
        if part := value.part:
            probe = probe.replace(part_axis=part.axis, part=[(run.start, run.stop) for run in part.runs])
        if share := placements.computed.get(value):
            segments = [(str(each.count), str(each.unit)) for each in share.layout.segments]
            probe = probe.replace(split_axis=share.layout.axis, segments=segments)
        placements.emitter.graph.probe_node(share.tensor if share else placements.replicate(value), probe)
