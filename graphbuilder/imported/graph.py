"""The graph of an ONNX file, in the form in which the rules of sharding rewrite it.

onnx-ir reads and upgrades the file, but cannot serve here. Its nodes belong to one graph, and its values have
one producer, while the ranks' graphs and the candidate splits all share the file's nodes. It also has no
place for a small tensor's entries as formulas.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray

from graphbuilder.core.graphs import live_nodes
from graphbuilder.core.target import NEWEST_OPSET
from graphbuilder.imported.sizes import Size, Sizes, canonical, is_computable

# Ops of our own. This one takes q, k, v [batch, heads, tokens, size] and a mask, however the file said it.
ATTEND = "graphbuilder.Attend"
# The sum over the tensor-parallel ranks.
ALL_REDUCE = "graphbuilder.AllReduce"
# An RMS norm over `width` channels, of which each tensor-parallel rank has some.
SPLIT_RMS_NORM = "graphbuilder.SplitRMSNorm"
# A vector of sizes, which stands for a Shape node and needs no tensor.
SIZES = "graphbuilder.Sizes"
FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_SAMPLE_SIZE = 64


@dataclass(frozen=True)
class Part:
    """The entries of one axis that a tensor-parallel rank keeps."""

    axis: int
    runs: tuple[range, ...]


@dataclass(frozen=True)
class Constant:
    """Numbers that `load` maps from the file's initializer `name`, which it may have `transposed`."""

    name: str
    load: Callable[[], NDArray[Any]]
    transposed: bool = False
    # For a matrix that stands for a MatMulInteger: its codes, its scales and any zero points.
    integers: "tuple[Value, Value, Value | None] | None" = None


@dataclass(eq=False)
class Value:
    """A tensor, or with a `part`, that part of the file's tensor `name`. A name of "" is not the file's.

    `contents` are the entries of a small integer tensor, where they are known.
    """

    name: str
    type: ir.TypeProtocol | None
    shape: Sizes | None
    constant: Constant | None = None
    contents: Sizes | None = None
    part: Part | None = None

    @staticmethod
    def of_array(name: str, array: NDArray[Any]) -> "Value":
        """A constant that is not the file's. Without a `name`, it is known by its numbers."""
        kind, shape = ir.TensorType(ir.DataType.from_numpy(array.dtype)), tuple(map(canonical, array.shape))
        return Value("", kind, shape, Constant(name, lambda: array))

    @property
    def dtype(self) -> ir.DataType | None:
        return self.type.dtype if isinstance(self.type, ir.TensorType) else None

    @property
    def sizes(self) -> Sizes:
        """Its shape, which is empty if even the number of axes is unknown."""
        return self.shape or ()

    @property
    def rank(self) -> int:
        return len(self.sizes)

    @property
    def integers(self) -> list[int] | None:
        """Its contents, if they are the same at every size."""
        known = self.contents is not None and all(entry.is_Integer for entry in self.contents)
        return list(map(int, self.contents or ())) if known else None

    @property
    def scalar(self) -> float | None:
        """Its number, if it is a constant that has only one."""
        is_single = self.dtype and self.dtype.itemsize >= 1 and all(size == 1 for size in self.sizes)
        return float(self.constant.load().item()) if self.constant and is_single else None

    def like(self, shape: Iterable[Size]) -> "Value":
        """A new tensor of the same dtype."""
        return Value("", self.type, tuple(shape))


@dataclass(eq=False)
class Node:
    """`op` has its domain before it, unless that is ONNX's. `captured` is what its subgraphs read outside.

    A Reshape or an Expand without a second input takes its result's shape.
    """

    name: str
    op: str
    inputs: Sequence[Value | None]
    outputs: Sequence[Value | None]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    captured: Mapping[ir.Value, Value] = field(default_factory=dict)

    @property
    def x(self) -> Value:
        """Its first input."""
        assert self.inputs[0] is not None
        return self.inputs[0]

    @property
    def y(self) -> Value:
        """Its first output."""
        return next(filter(None, self.outputs))

    @property
    def operands(self) -> list[Value]:
        return [*filter(None, self.inputs), *self.captured.values()]

    def input(self, index: int) -> Value | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def axis(self, default: int) -> int:
        """Its `axis` attribute, counted from the front of its first input."""
        return int(self.attributes.get("axis", default)) % max(self.x.rank, 1)

    @property
    def matrix(self) -> Value | None:
        """The weight [in, out], if this is a projection."""
        weight = self.input(1) if self.op == "MatMul" else None
        return weight if weight and weight.constant and weight.rank == 2 and weight.dtype in FLOATS else None


@dataclass(frozen=True, eq=False)
class ImportedGraph:
    """Nodes in an order in which they can run. `opsets` are the versions of their domains."""

    inputs: Sequence[Value]
    outputs: Mapping[str, Value]
    nodes: Sequence[Node]
    opsets: Mapping[str, int]

    @cached_property
    def symbols(self) -> frozenset[Size]:
        """The free axes of its inputs."""
        return frozenset(size for value in self.inputs for size in value.sizes if size.is_Symbol)

    @property
    def has_newer_ops(self) -> bool:
        """True if its opset has Attention and RMSNormalization."""
        return self.opsets.get("", 0) >= NEWEST_OPSET

    @cached_property
    def sample_sizes(self) -> dict[Size, int]:
        """The free axes' sizes at which work is weighed. A batch has one row."""
        named = {size for size in self.symbols if "batch" in str(size).lower()}
        batches = named or self.symbols - {size for value in self.inputs for size in value.sizes[1:]}
        return {size: 1 if size in batches else _SAMPLE_SIZE for size in sorted(self.symbols, key=str)}

    @cached_property
    def producers(self) -> dict[Value, Node]:
        return {value: node for node in self.nodes for value in node.outputs if value}

    @cached_property
    def consumers(self) -> dict[Value, list[Node]]:
        found = defaultdict(list)
        for node in self.nodes:
            for value in node.operands:
                found[value].append(node)
        return found

    def made_by(self, value: Value, *ops: str) -> Node | None:
        """The node that gives the value, if it is one of these ops."""
        node = self.producers.get(value)
        return node if node and node.op in ops else None

    def sampled(self, size: Size) -> int:
        """The size at `sample_sizes`. One that depends on the data counts as 1."""
        return int(size.xreplace(self.sample_sizes)) if is_computable(size, self.symbols) else 1

    def knows(self, value: Value) -> bool:
        """Whether the value's whole shape follows from the inputs' sizes."""
        return value.shape is not None and all(is_computable(size, self.symbols) for size in value.shape)

    def with_nodes(self, nodes: Sequence[Node]) -> "ImportedGraph":
        """The graph of those of these nodes that its outputs need."""
        return replace(self, nodes=live_nodes(nodes, self.outputs.values(), lambda node: node.operands))
