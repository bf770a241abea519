"""The graph under construction. Ops find it through `current_graph` or their operands."""

import hashlib
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar, Token
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import mul
from os import PathLike
from pathlib import Path
from typing import Any, NoReturn, Self

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, DTypeLike, NDArray

from graphbuilder.core.annotations import NodeProbe, Probe, ProbeStep, probed_tokens
from graphbuilder.core.dims import Dim, Shape, factors
from graphbuilder.core.dtypes import FLOATS, INT64, DType, as_dtype
from graphbuilder.core.graphs import live_nodes, operands, with_bodies
from graphbuilder.core.options import Quantization
from graphbuilder.core.regions import Kind, Region
from graphbuilder.core.sharding import Mesh
from graphbuilder.core.target import COLLECTIVES, Feature, Target, target_named
from graphbuilder.tracing.data_file import Stored
from graphbuilder.tracing.model_scope import ModelFacts, ModelScope
from graphbuilder.tracing.origins import channels_within
from graphbuilder.tracing.saving import Traced
from graphbuilder.tracing.tensor import Tensor
from graphbuilder.util.errors import GraphError, OptionError

Type = tuple[DType, Shape]
INLINE_BYTES = 1024
_current: ContextVar["Graph"] = ContextVar("graph")


def current_graph() -> "Graph":
    try:
        return _current.get()
    except LookupError:
        raise GraphError("there is no graph: call ops inside `with gb.Graph() as graph:`") from None


def current_mesh() -> Mesh:
    """The ranks of the build that is being traced, seen from the rank whose graph this is."""
    return current_graph().mesh


@dataclass
class _Body:
    """The nodes of the graph itself, or of a branch or loop inside it."""

    nodes: list[ir.Node] = field(default_factory=list)
    emitted: ChainMap[object, list[Tensor]] = field(default_factory=ChainMap)
    # Values that a fused node gives too. Later nodes take those, so that the original may die.
    replaced: ChainMap[ir.Value, ir.Value] = field(default_factory=ChainMap)
    # How to compute each named dimension.
    sizes: ChainMap[str, Tensor | tuple[Tensor, int]] = field(default_factory=ChainMap)


class Graph:
    """Collects what ops emit inside its `with` block.

    `dtype` is that of weights, and `quantize` applies to those of `ops.linear` and `ops.embedding`.
    `input`, `output`, `scope` and `save` are public; the other methods are for writing ops.
    """

    def __init__(
        self,
        target: str | Target = "cpu",
        *,
        dtype: DTypeLike = "float32",
        quantize: Quantization | None = None,
        mesh: Mesh | None = None,
    ) -> None:
        self.target = target if isinstance(target, Target) else target_named(target)
        # The features that its nodes use, which decide the oldest runtime that can open it.
        self.features: set[Feature] = set()
        # The versions of the domains whose nodes were copied from another graph.
        self.opsets: dict[str, int] = {}
        self.dtype = as_dtype(dtype)
        if self.dtype not in FLOATS or quantize not in (None, "int8", "int4"):
            raise OptionError(f"weights cannot have dtype={self.dtype} and quantize={quantize!r}")
        self.quantize = quantize
        self.mesh = mesh or Mesh()
        self.path = ""
        # What names the nodes outside any scope: the layer that the last scope or weight belonged to.
        self._surroundings = ""
        # The collectives of a rehearsal, which stay only if something uses their results.
        self._rehearsed: set[ir.Node] = set()
        self.model, self.facts = ModelScope(), ModelFacts()
        self._regions: list[Region] = []
        self.inputs: dict[str, Tensor] = {}
        self.outputs: dict[str, Tensor] = {}
        self.stored: dict[ir.Value, Stored] = {}
        self._constants: dict[object, Tensor] = {}
        self._probes: list[tuple[ir.Value, Probe]] = []
        self._node_probes: list[tuple[ir.Value, NodeProbe]] = []
        self._body = _Body()
        self._count = self._open_scopes = 0
        self._tokens: list[Token[Graph]] = []

    def __enter__(self) -> Self:
        self._tokens.append(_current.set(self))
        return self

    def __exit__(self, *_: object) -> None:
        _current.reset(self._tokens.pop())

    def input(self, name: str, dtype: DTypeLike, shape: Sequence[Dim]) -> Tensor:
        """Each entry of `shape` is a size, or a name for one that is known only when the graph runs."""
        return self.typed_input(name, as_dtype(dtype), shape)

    def typed_input(self, name: str, dtype: DType, shape: Sequence[Dim]) -> Tensor:
        """`input`, for any dtype that ONNX has."""
        self._check_name("input", name)
        if not all(dim.isidentifier() if isinstance(dim, str) else _is_size(dim) for dim in shape):
            self.refuse("input", f"the shape {list(shape)} must hold only sizes and plain names")
        shape = tuple(dim if isinstance(dim, str) else int(dim) for dim in shape)
        self.inputs[name] = self._tensor(str(name), dtype, shape)
        return self.inputs[name]

    def optional_input(self, name: str, shape: Sequence[Dim], default: ArrayLike) -> Tensor:
        """An int64 input that a caller may leave out. Asking for it again gives the same one."""
        if name not in self.inputs:
            self.input(name, INT64, shape).value.const_value = ir.tensor(np.array(default, INT64))
        return self.inputs[name]

    def output(self, name: str, tensor: Tensor) -> None:
        """Makes a tensor one of the graph's results."""
        self._check_name("output", name)
        self._check_own("output", tensor)
        if tensor.value.producer() is None or tensor.value.name in self.outputs:
            tensor = self.emit("Identity", [tensor], tensor.dtype, tensor.shape, unique=True)
        tensor.value.name = str(name)
        self.outputs[name] = tensor

    @contextmanager
    def scope(self, path: str) -> Iterator[None]:
        """Names the nodes, errors and lowerings inside the block."""
        outer, self.path = self.path, path
        self._open_scopes += 1
        try:
            yield
        finally:
            self.path = outer
            self._open_scopes -= 1
        self.note_weight(f"{path}.")

    @property
    def place(self) -> str:
        """The path that names a node which is emitted now."""
        is_lone_layer = self._open_scopes and self.model.layer is None
        return self.path if self.path or is_lone_layer else self._surroundings

    def enter(self, place: str) -> None:
        """Names the nodes that follow outside any scope, until a weight says more."""
        self._surroundings = place

    def note_weight(self, name: str) -> None:
        """Names the nodes that follow by the module around this weight's own, unless a scope names them."""
        if self._open_scopes:
            return
        parts = name.partition("/")[0].split(".")[:-1]
        if (
            number := next((place for place, part in enumerate(parts) if part.isdecimal()), None)
        ) is not None:
            self.enter(".".join(parts[: max(len(parts) - 1, number + 1)]))
        elif self.model.layer is None and parts and not name.startswith("rotary."):
            self.enter(parts[0] if len(parts) == 1 else ".".join(parts[:-1]))

    @contextmanager
    def rehearsal(self) -> Iterator[None]:
        """Traces code only to learn the types of its results.

        It leaves no cache, collective or note behind.
        """
        kept = self.facts, self.inputs, self.outputs, self.features
        self.facts, self.inputs, self.outputs = self.facts.copy(), dict(self.inputs), dict(self.outputs)
        self.features, first = set(self.features), len(self._body.nodes)
        try:
            with self.conditional():
                yield
        finally:
            self.facts, self.inputs, self.outputs, self.features = kept
            self._rehearsed.update(self._body.nodes[first:])

    @contextmanager
    def within(self, **changes: Any) -> Iterator[None]:
        """Changes fields of the model's scope inside the block."""
        outer, self.model = self.model, replace(self.model, **changes)
        try:
            yield
        finally:
            self.model = outer

    def mixing_tokens(self) -> AbstractContextManager[None]:
        """A block for code that knows how the tokens are dealt over ranks and steps."""
        return self.within(is_trusted=True)

    def save(self, path: str | PathLike[str]) -> None:
        """Writes the graph to `path`, and its weights, if it has any, to `path` + ".data"."""
        self.traced().save(Path(path))

    def traced(self) -> Traced:
        outputs = [tensor.value for tensor in self.outputs.values()]
        nodes = self._live_nodes(outputs)
        used, made = set(operands(*nodes)), {value for node in nodes for value in node.outputs}
        kept = set(with_bodies(nodes))
        probed = [(self._body.replaced.get(value, value), probe) for value, probe in self._probes]
        tapped = [(self._body.replaced.get(value, value), tap) for value, tap in self.facts.taps]
        given = {tensor.value for tensor in self.inputs.values()}
        read = (value for node in nodes for value in node.inputs if value and not value.producer())
        if lost := next(
            (x for x in read if not (x in given or x in self.stored or x.const_value is not None)), None
        ):
            self.refuse(
                "pipeline", f"a layer reads '{lost.name}' of another stage; pass that value along in a tuple"
            )
        return Traced(
            [tensor.value for tensor in self.inputs.values()],
            outputs,
            nodes,
            {value: stored for value, stored in self.stored.items() if value in used},
            [probe.replace(value=value.name) for value, probe in probed if value in made],
            [tap.replace(value=value.name) for value, tap in tapped if value in made],
            [probe.replace(value=value.name) for value, probe in self._node_probes if value in made],
            frozenset(self.features),
            self.target,
            self.opsets,
            [region for region in self._regions if region.last in kept],
            self.facts,
        )

    def refuse(self, op: str, problem: str, *operands: object) -> NoReturn:
        """Raises a GraphError that names the op, its layer and its operands."""
        place = f" in {self.place}" if self.place else ""
        given = f" (given {', '.join(map(repr, operands))})" if operands else ""
        raise GraphError(f"{op}{place}: {problem}{given}")

    def constant(self, values: ArrayLike, dtype: DTypeLike = INT64) -> Tensor:
        return self.array(np.array(values, as_dtype(dtype)))

    def array(self, array: NDArray[Any]) -> Tensor:
        """A constant of any dtype that ONNX has."""
        key = (array.dtype, array.shape, array.tobytes())
        if array.nbytes > INLINE_BYTES:
            # Named by its content, since ranks that share a data file store each name once.
            number = int.from_bytes(hashlib.sha256(repr(key[:2]).encode() + key[2]).digest()[:8])
            kind = ir.DataType.from_numpy(array.dtype)
            return self.store(Stored(f"/constant_{number}", kind, array.shape, lambda: [array]))
        if key not in self._constants:
            tensor = self._constants[key] = self._tensor(self._fresh("constant"), array.dtype, array.shape)
            tensor.value.const_value = ir.tensor(array)
        return self._constants[key]

    def store(self, stored: Stored) -> Tensor:
        """A tensor in the data file. One name is one tensor, however often it is asked for."""
        if stored.name not in self._constants:
            self._constants[stored.name] = self._tensor(stored.name, stored.dtype.numpy(), stored.shape)
            self.stored[self._constants[stored.name].value] = stored
        known = self.stored[self._constants[stored.name].value]
        if (known.identity, known.dtype, known.shape) != (stored.identity, stored.dtype, stored.shape):
            self.refuse("weight", f"two different weights are named '{stored.name}'")
        return self._constants[stored.name]

    def emit(
        self, op: str, inputs: Sequence[Tensor | None], dtype: DType, shape: Shape, **options: Any
    ) -> Tensor:
        return self.emit_many(op, inputs, [(dtype, shape)], **options)[0]

    def emit_many(
        self,
        op: str,
        inputs: Sequence[Tensor | None],
        types: Sequence[Type | None],
        *,
        domain: str = "",
        unique: bool = False,
        needs: Iterable[Feature] = (),
        **attributes: Any,
    ) -> list[Tensor]:
        """Adds a node, or finds its twin. An input, a type or an attribute that is None is left out."""
        self._check_own(op, *(tensor for tensor in inputs if tensor is not None))
        for feature in needs:
            if not self.target.has(feature):
                self.refuse(op, f"it needs {feature.description}, which this runtime lacks")
            self.features.add(feature)
        values = [None if x is None else self._body.replaced.get(x.value, x.value) for x in inputs]
        while values and values[-1] is None:
            values.pop()
        attributes = {name: value for name, value in attributes.items() if value is not None}
        # Every rank must make the same collective calls, so those are never merged.
        unique = unique or domain == COLLECTIVES
        key = object() if unique else (domain, op, *values, repr(attributes), *types)
        if key not in self._body.emitted:
            name = self._fresh(op)
            results = [
                None if kind is None else self._tensor(f"{name}:{i}", *kind) for i, kind in enumerate(types)
            ]
            outputs = [ir.Value(name="") if result is None else result.value for result in results]
            self._body.nodes.append(
                ir.node(op, values, attributes, domain=domain, outputs=outputs, name=name)
            )
            self._body.emitted[key] = [result for result in results if result is not None]
        return self._body.emitted[key]

    def replace_from_now_on(self, old: Tensor, new: Tensor) -> None:
        """The two hold the same numbers."""
        self._body.replaced.setdefault(old.value, new.value)

    @contextmanager
    def conditional(self) -> Iterator[None]:
        """Marks nodes that the runtime may skip, so that no later node takes one of them for its twin."""
        body = self._body
        emitted, replaced, sizes = body.emitted, body.replaced, body.sizes
        body.emitted, body.replaced, body.sizes = emitted.new_child(), replaced.new_child(), sizes.new_child()
        try:
            yield
        finally:
            body.emitted, body.replaced, body.sizes = emitted, replaced, sizes

    def subgraph(
        self, body: Callable[..., Sequence[Tensor]], *parameters: Type
    ) -> tuple[ir.Graph, list[Type]]:
        """The body of an If or a Scan, and its results' types. It may use any tensor from outside."""
        outer = self._body
        self._body = _Body([], outer.emitted.new_child(), outer.replaced.new_child(), outer.sizes.new_child())
        try:
            arguments = [self._tensor(self._fresh("parameter"), *kind) for kind in parameters]
            results = [
                result
                if result.value.producer() in self._body.nodes
                else self.emit("Identity", [result], result.dtype, result.shape, unique=True)
                for result in body(*arguments)
            ]
            outputs = [result.value for result in results]
            nodes = self._live_nodes(outputs)
        finally:
            self._body = outer
        graph = ir.Graph([a.value for a in arguments], outputs, nodes=nodes, name=self._fresh("body"))
        return graph, [(result.dtype, result.shape) for result in results]

    def size(self, dim: Dim) -> Tensor:
        """A dimension's value, as int64[1]."""
        number, names = factors(dim)
        if not names:
            return self.constant([number])
        return reduce(mul, map(self._named_size, names)) * number

    def define(self, name: str, size: Tensor) -> str:
        """Names a computed size, so that shapes can use it. Equal sizes get one name."""
        for known, definition in self._body.sizes.items():
            if isinstance(definition, Tensor) and definition.value is size.value:
                return known
        while name in self._body.sizes:
            name += "_"
        self._body.sizes[name] = size
        return name

    def probe(self, tensor: Tensor, step: ProbeStep, first_channel: int = 0) -> None:
        """Marks a tensor [batch, tokens, ...] or [batch, heads, tokens, size], for `verify` to look at."""
        # A fused kernel may take the whole that this was split from, and then the split is never emitted.
        (whole, start), width = channels_within(tensor), tensor.shape[-1]
        probe = Probe(
            value="",
            layer=self.facts.layer,
            step=step,
            tokens=probed_tokens(tensor.shape[2 if tensor.rank == 4 else min(tensor.rank, 2) - 1]),
            start=start,
            stop=start + width if isinstance(width, int) and tensor.rank < 4 else None,
            first_channel=first_channel,
        )
        self._probes.append((whole.value, probe))

    def probe_node(self, tensor: Tensor, probe: NodeProbe) -> None:
        """Marks a tensor as part of one in an imported file."""
        self._node_probes.append((tensor.value, probe))

    def region(
        self,
        kind: Kind,
        result: Tensor,
        inputs: Mapping[str, Tensor],
        inner: Mapping[str, Tensor] | None = None,
        **parameters: Any,
    ) -> Tensor:
        """Records the nodes from `inputs` to `result` as a region of this kind. Returns the result."""
        replaced, last = self._body.replaced, result.value.producer()
        given, within = (
            {role: replaced.get(x.value, x.value) for role, x in each.items()}
            for each in (inputs, inner or {})
        )
        assert last is not None
        self._regions.append(Region(kind, last, given, within, parameters))
        return result

    def _live_nodes(self, outputs: Sequence[ir.Value]) -> list[ir.Node]:
        # Another rank waits for a collective, whether or not this one uses its result.
        return live_nodes(
            self._body.nodes,
            outputs,
            operands,
            lambda node: node.domain == COLLECTIVES and node not in self._rehearsed,
        )

    def _named_size(self, name: str) -> Tensor:
        if name not in self._body.sizes:
            self.refuse("size", f"no tensor has the dimension '{name}'")
        definition = self._body.sizes[name]
        if isinstance(definition, Tensor):
            return definition
        tensor, axis = definition
        return self.emit("Shape", [tensor], INT64, (1,), start=axis, end=axis + 1)

    def _tensor(self, name: str, dtype: DType, shape: Shape) -> Tensor:
        kind = ir.TensorType(ir.DataType.from_numpy(dtype))
        tensor = Tensor(self, ir.Value(name=name, type=kind, shape=ir.Shape(shape)), dtype, tuple(shape))
        for axis, dim in enumerate(shape):
            if isinstance(dim, str):
                self._body.sizes.setdefault(dim, (tensor, axis))
        return tensor

    def _fresh(self, hint: str) -> str:
        self._count += 1
        return f"{self.place}/{hint}_{self._count}"

    def _check_name(self, op: str, name: str) -> None:
        if not name or name in self.inputs or name in self.outputs:
            self.refuse(op, f"the name '{name}' is empty or already taken")

    def _check_own(self, op: str, *operands: Tensor) -> None:
        for operand in operands:
            if not isinstance(operand, Tensor) or operand.graph is not self:
                self.refuse(op, "an operand is not a tensor of this graph", operand)


def _is_size(dim: object) -> bool:
    return isinstance(dim, int | np.integer) and bool(dim >= 0)
