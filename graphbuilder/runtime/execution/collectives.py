"""Carries out the collective nodes of a rank's graph."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import onnx

from graphbuilder.core.dtypes import INT64, DType
from graphbuilder.core.target import COLLECTIVES, KERNELS
from graphbuilder.folder.protos import all_graphs, all_nodes, attributes, dtype_of, shape_of, value_types
from graphbuilder.runtime.backends.addressed import AddressedBuffer
from graphbuilder.runtime.backends.base import Buffer
from graphbuilder.runtime.backends.cpu import HOST
from graphbuilder.runtime.ranks.communicator import Communicator, Transfer
from graphbuilder.util.errors import DamageError

Call = Callable[[], object]
# How many inputs and outputs each has.
_OPS = {
    **dict.fromkeys(
        ("AllReduce", "AllGather", "AllToAll", "Recv", "ShiftStart", "ShiftWait", "RingEnd"), (1, 1)
    ),
    "Send": (1, 0),
    "RingStart": (2, 3),
}


@dataclass(frozen=True)
class Collective:
    """One node, as rank `rank` sees it. `shape` and `dtype` are those of what it sends, or else receives."""

    op: str
    label: str
    rank: int
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    dtype: DType
    shape: tuple[int | str, ...]
    group: tuple[int, ...]
    send_sizes: tuple[int, ...]
    receive_sizes: tuple[int, ...]

    @staticmethod
    def parse(node: onnx.NodeProto, rank: int, types: dict[str, onnx.ValueInfoProto]) -> "Collective":
        options, output = attributes(node), [*node.output, ""][0]
        moved = output if node.op_type in ("Recv", "ShiftWait") else [*node.input, ""][0]
        group = (rank, options["peer"]) if "peer" in options else tuple(options.get("group", [rank]))
        if (
            _OPS.get(node.op_type) != (len(node.input), len(node.output))
            or moved not in types
            or rank not in group
        ):
            raise DamageError(f"the node '{node.name}' is not a collective of rank {rank}")
        scope = node.name.rpartition("/")[0]
        return Collective(
            node.op_type,
            f"{node.op_type} in {scope}" if scope else node.op_type,
            rank,
            tuple(node.input),
            tuple(node.output),
            dtype_of(types[moved]),
            shape_of(types[moved]),
            group,
            tuple(options.get("send_sizes", ())),
            tuple(options.get("receive_sizes", ())),
        )

    def neighbour(self, step: int) -> int:
        return self.group[(self.group.index(self.rank) + step) % len(self.group)]

    def bytes_sent(self, operand_bytes: int) -> int:
        """An all-reduce is counted as a reduce-scatter and an all-gather, the least that it can send."""
        others = len(self.group) - 1
        match self.op:
            case "AllReduce":
                return 2 * others * operand_bytes // len(self.group)
            case "AllToAll":
                kept = self.send_sizes[self.group.index(self.rank)]
                return operand_bytes - operand_bytes * kept // sum(self.send_sizes)
            case "AllGather" | "RingStart":
                return others * operand_bytes
        return operand_bytes if self.op in ("Send", "ShiftStart") else 0


def collectives_in(graph: onnx.GraphProto, rank: int) -> list[tuple[onnx.NodeProto, Collective]]:
    """A graph's collectives in order. Those of a packed graph are read as the ones that they stand for."""
    types = {name: value for each in all_graphs(graph) for name, value in value_types(each).items()}
    found = []
    for node in all_nodes(graph.node):
        if node.domain == COLLECTIVES:
            found.append((node, Collective.parse(node, rank, types)))
        elif node.domain == KERNELS and node.op_type in _OPS:
            inputs, outputs = _OPS[op := "RingStart" if len(node.output) == 3 else node.op_type]
            plain = onnx.helper.make_node(op, node.input[:1] * inputs, node.output[:outputs], node.name)
            plain.attribute.extend(node.attribute)
            # A value that has been widened for its trip has no stated shape.
            for name in {*plain.input, *plain.output} - types.keys():
                types[name] = onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)
            found.append(
                (
                    node,
                    replace(Collective.parse(plain, rank, types), label=attributes(node)["label"].decode()),
                )
            )
    return found


def prepare(node: Collective, values: dict[str, Any], communicator: Communicator) -> Call:
    """Puts the node's result, not yet filled, into `values`. The call fills it, as often as it is made."""
    output = node.outputs[0] if node.outputs else ""
    if node.op == "ShiftWait":
        started: tuple[Buffer, Call] = values[node.inputs[0]]
        values[output], wait = started
        return wait
    x: Buffer = values[node.inputs[0]]
    y = x.device.zeros(node.dtype, _result_shape(node, x.shape))
    source, target = (_for_communicator(each, communicator) for each in (x, y))
    staged = source is not x
    element = np.float32 if node.op == "AllReduce" else np.uint8
    send, receive, label, group = source.flat(element), target.flat(element), node.label, node.group
    if node.op == "AllReduce" and not staged:
        # Twice a layer in every decode step, so nothing stands in between.
        values[output] = y
        return partial(communicator.all_reduce, label, group, send, receive)
    row = x.nbytes // max(sum(node.send_sizes), 1)
    send_sizes, receive_sizes = (
        [row * size for size in sizes] for sizes in (node.send_sizes, node.receive_sizes)
    )
    under_way: list[Transfer] = []

    def start() -> None:
        if staged and node.op != "Recv":
            source.write(x.read())
        match node.op:
            case "AllReduce":
                communicator.all_reduce(label, group, send, receive)
            case "AllGather":
                communicator.all_gather(label, group, send, receive)
            case "AllToAll":
                communicator.all_to_all(label, group, send, send_sizes, receive, receive_sizes)
        if node.op in ("Recv", "ShiftStart"):
            under_way.append(communicator.start_receive(label, node.neighbour(-1), receive))
        if node.op in ("Send", "ShiftStart"):
            under_way.append(communicator.start_send(label, node.neighbour(1), send))

    def finish() -> None:
        while under_way:
            under_way.pop().wait()
        if staged:
            y.write(target.read())

    def whole() -> None:
        start()
        finish()

    values[output] = (y, finish) if node.op == "ShiftStart" else y
    return start if node.op == "ShiftStart" else whole


def prepare_ring(
    start: Collective, end: Collective, body: Call, values: dict[str, Any], communicator: Communicator
) -> Call:
    """The same for a ring.

    `body` reads the outputs of `start` from `values`, and fills the input of `end`.
    """
    own, initial = (values[name] for name in start.inputs)
    held, so_far = (x.device.zeros(x.dtype, x.shape) for x in (own, initial))
    member = own.device.zeros(INT64, (1,))
    values.update(zip((*start.outputs, *end.outputs), (held, member, so_far, so_far), strict=True))
    shifting: dict[str, Any] = {"held": held}
    shift = replace(start, op="ShiftStart", inputs=("held",), outputs=("arriving",))
    pass_on = prepare(shift, shifting, communicator)
    arrived, wait = shifting["arriving"]
    members, me = len(start.group), start.group.index(start.rank)

    def go_round() -> None:
        held.copy_from(own)
        so_far.copy_from(initial)
        for turn in range(members if own.nbytes else 0):
            if travels := turn < members - 1:
                pass_on()
            member.write((me - turn) % members)
            body()
            so_far.copy_from(values[end.inputs[0]])
            if travels:
                wait()
                held.copy_from(arrived)

    return go_round


def _for_communicator(buffer: Buffer, communicator: Communicator) -> AddressedBuffer:
    """The buffer itself if the communicator can reach its memory, or else one like it on the host."""
    if isinstance(buffer, AddressedBuffer) and (buffer.device.is_host or communicator.takes_device_buffers):
        return buffer
    return HOST.zeros(buffer.dtype, buffer.shape)


def _result_shape(node: Collective, shape: tuple[int, ...]) -> tuple[int, ...]:
    match node.op:
        case "AllGather":
            return (len(node.group), *shape)
        case "AllToAll":
            return (sum(node.receive_sizes), *shape[1:])
        case "Recv":
            return (*shape, int(node.shape[-1]))
        case "Send":
            return (0,)
    return shape
