"""Regions: nodes that one op emitted, and that a kernel of ours may stand for.

A region is recorded in the metadata of its last node. Its values are found by their paths from there, and a
digest covers its nodes. Neither holds a name, so a region survives the cutting and renaming of its graph, and
no other edit.
"""

import hashlib
import json
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import count
from typing import Any

import onnx_ir as ir

REGION_KEY = "graphbuilder.region"
# From a node's output to an earlier value: which input to follow at each node.
Path = list[int]


class Kind(StrEnum):
    """What a region computes. kernels/swap/regions.py has each kind's values and parameters."""

    ROTATED_MATMUL = "rotated matmul"
    OFFSET_MATMUL = "offset matmul"
    EXPERT_LOOP = "expert loop"
    ATTENTION_TILE = "attention tile"
    CHOICE_TILE = "choice tile"
    EQUAL_BRANCHES = "equal branches"
    ZEROED_PADDING = "zeroed padding"
    UNROUNDED_PRODUCT = "unrounded product"
    TILE_LOOP = "tile loop"
    FINISHED_ATTENTION = "finished attention"
    CACHE_WRITE = "cache write"
    CACHE_READ = "cache read"


@dataclass(frozen=True)
class Region:
    """The nodes that lead from `inputs` to the node `last`, and to each of the `inner` values."""

    kind: Kind
    last: ir.Node
    inputs: Mapping[str, ir.Value]
    inner: Mapping[str, ir.Value] = field(default_factory=dict)
    parameters: Mapping[str, Any] = field(default_factory=dict)

    def record(self) -> None:
        """Writes the region to its last node, once its nodes lie in their graphs."""
        paths = _paths(self.last, {*self.inputs.values(), *self.inner.values()}, set(self.inputs.values()))
        inputs, inner = (
            {role: paths[value] for role, value in each.items()} for each in (self.inputs, self.inner)
        )
        self.last.metadata_props[REGION_KEY] = json.dumps(
            [self.kind, inputs, inner, self.parameters, self._digest()]
        )

    @staticmethod
    def ending_at(node: ir.Node) -> "Region | None":
        """The region that a node records, unless that has been edited since."""
        with suppress(AttributeError, LookupError, TypeError, ValueError):
            region, digest = _read(node)
            return region if region._digest() == digest else None
        return None

    def as_it_stands(self) -> "Region":
        """The region with the values that have taken the place of its own."""
        return _read(self.last)[0]

    def _digest(self) -> str:
        numbers = defaultdict[ir.Value | None, int](count().__next__)
        facts: list[object] = [self.kind.value, json.dumps(self.parameters)]
        seen = set[ir.Value | None](self.inputs.values())

        def walk(graph: ir.Graph | None, values: Iterable[ir.Value | None]) -> None:
            waiting = list(values)
            facts.append([numbers[value] for value in waiting])
            while waiting:
                if (value := waiting.pop()) is None or value in seen:
                    continue
                node, tensor = value.producer(), value.const_value
                if tensor is not None and not isinstance(tensor, ir.ExternalTensor):
                    facts.append(tensor.tobytes())
                elif node and node.graph is graph:
                    seen.update(node.outputs)
                    facts.append(
                        (node.domain, node.op_type, [numbers[x] for x in (*node.outputs, *node.inputs)])
                    )
                    for _, attribute in sorted(node.attributes.items()):
                        if attribute.type == ir.AttributeType.GRAPH:
                            walk(attribute.as_graph(), attribute.as_graph().outputs)
                        else:
                            facts.append(ir.serde.serialize_attribute(attribute).SerializeToString())
                    # A size is the same wherever it was read.
                    waiting += () if node.op_type == "Shape" else node.inputs

        walk(None, self.inputs.values())
        for value in (self.last.outputs[0], *self.inner.values()):
            walk(value.graph, [value])
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def _read(node: ir.Node) -> tuple[Region, str]:
    kind, inputs, inner, parameters, digest = json.loads(node.metadata_props[REGION_KEY])
    inputs, inner = ({role: _follow(node, path) for role, path in each.items()} for each in (inputs, inner))
    return Region(Kind(kind), node, inputs, inner, parameters), digest


def _paths(last: ir.Node, wanted: set[ir.Value], ends: set[ir.Value]) -> dict[ir.Value, Path]:
    """The shortest path to each wanted value. None leads through one of `ends`."""
    paths, waiting = dict[ir.Value, Path](), deque([(last, Path())])
    while not wanted <= paths.keys():
        node, path = waiting.popleft()
        for index, value in enumerate(node.inputs):
            if value is not None and value not in paths:
                paths[value] = [*path, index]
                if value not in ends and (producer := value.producer()):
                    waiting.append((producer, paths[value]))
    return paths


def _follow(last: Any, path: Path) -> ir.Value:
    for index in path[:-1]:
        last = last.inputs[index].producer()
    value: ir.Value = last.inputs[path[-1]]
    return value
