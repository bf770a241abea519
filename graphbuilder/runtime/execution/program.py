"""Runs one rank's graph: its segments on onnxruntime, and the collectives between them."""

import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from numpy.typing import NDArray

from graphbuilder.core.dtypes import DType
from graphbuilder.folder.protos import dtype_of, value_types
from graphbuilder.kernels.swap.narrowing import is_narrow, mark_as_narrow
from graphbuilder.runtime.backends.base import Buffer
from graphbuilder.runtime.backends.cpu import HOST
from graphbuilder.runtime.execution.collectives import Call, Collective, prepare, prepare_ring
from graphbuilder.runtime.execution.links import Link
from graphbuilder.runtime.execution.segments import cut, drop_unused_inputs, make_inputs, movable_weights
from graphbuilder.runtime.execution.sessions import Settings
from graphbuilder.runtime.execution.sharing import Sessions, SharedSession
from graphbuilder.runtime.execution.switch import SELECTOR
from graphbuilder.runtime.ranks.communicator import Communicator
from graphbuilder.util.errors import DamageError, summary

_graph_ids = count(1)
_NO_CAPTURE = -1
_CODES: dict[str, DType] = {"tensor(int8)": np.dtype(np.int8), "tensor(int16)": np.dtype(np.int16)}


@dataclass(frozen=True)
class _Segment:
    inputs: Sequence[str]
    outputs: Sequence[str]
    shared: SharedSession


@dataclass(frozen=True)
class _Ring:
    """A segment that runs once for each member of a ring."""

    start: Collective
    body: _Segment
    end: Collective

    @property
    def inputs(self) -> list[str]:
        return [*self.start.inputs, *(name for name in self.body.inputs if name not in self.start.outputs)]

    @property
    def own_values(self) -> list[str]:
        return [*self.start.outputs, *self.end.inputs]


class Program:
    """One rank's graph, cut into sessions and collectives. Its weights lie beside `path`.

    With a `link`, our library carries out the collectives, and the graph stays whole. With `sessions`, the
    program is ready once the caller has opened those.
    """

    def __init__(
        self,
        model: onnx.ModelProto,
        path: Path,
        settings: Settings,
        communicator: Communicator,
        sessions: Sessions | None = None,
        link: Link | None = None,
    ) -> None:
        types = value_types(model.graph)
        self.rank, self.device, self.communicator = communicator.rank, settings.device, communicator
        self.link, self.bytes_sent_between_segments = link, 0
        self.input_dtypes = {value.name: dtype_of(value) for value in model.graph.input}
        outputs = [value.name for value in model.graph.output]

        pieces = [model] if link else cut(model, outputs, indices_first=settings.shares_weights)
        self.captures = settings.capture and len(pieces) == 1 and self.device.can_capture(model.graph)
        self.total_length_device = (
            self.device if self.captures and self.device.captures_total_length else HOST
        )
        self.uncaptured = _capturing(_NO_CAPTURE) if self.captures else None
        self.allocate_cache = self.device.cache_allocator(captured=self.captures)
        # A cache may pass from one segment to another, so only a whole graph can change its type.
        self._caches = settings.caches if len(pieces) == 1 else ()
        settings = replace(settings, capture=self.captures, is_segment=len(pieces) > 1, caches=self._caches)
        narrows = is_narrow(model)
        opener = sessions or Sessions()
        movable = movable_weights(model.graph) if settings.is_segment and not self.device.is_host else []
        # The weights that its segments take as inputs.
        self.weights: dict[str, Buffer] = {
            tensor.name: opener.upload(tensor, path, self.device) for tensor in movable
        }

        def parse(piece: onnx.ModelProto | onnx.NodeProto) -> _Segment | Collective:
            if isinstance(piece, onnx.NodeProto):
                return Collective.parse(piece, self.rank, types)
            if narrows:
                mark_as_narrow(piece)
            make_inputs(piece, self.weights)
            drop_unused_inputs(piece.graph)
            given, made = ([value.name for value in each] for each in (piece.graph.input, piece.graph.output))
            return _Segment(given, made, opener.ask_for(piece, path, settings, self.rank))

        flat = list(map(parse, pieces))
        self._segments = [part for part in flat if isinstance(part, _Segment)]
        self.parts = list(_with_rings(flat))
        self.last_use = {name: part for part in self.parts for name in _touched(part) if name not in outputs}
        if sessions is None:
            opener.open()

    @property
    def bytes_sent(self) -> int:
        return self.link.bytes_sent if self.link else self.bytes_sent_between_segments

    def coded_caches(self) -> dict[str, tuple[DType, int]]:
        """The type and the width of each cache input that the session takes as codes."""
        names = {name for layer in self._caches for name in layer}
        taken = (each for session in self.sessions for each in session.get_inputs() if each.name in names)
        return {each.name: (_CODES[each.type], each.shape[-1]) for each in taken if each.type in _CODES}

    @property
    def sessions(self) -> list[Any]:
        return [segment.shared.session for segment in self._segments]


class Binding:
    """A program tied to buffers: its inputs, and any outputs that must be written to a given place.

    The first run allocates the other `values`. A `reusable` binding keeps them all, so that later runs
    allocate and bind nothing, and may be `captured` and replayed. Any other frees each as soon as it can,
    and runs once.
    """

    def __init__(
        self, program: Program, buffers: Mapping[str, Buffer], *, reusable: bool, captured: bool = False
    ) -> None:
        self.values: dict[str, Any] = {**program.weights, **buffers}
        self._program, self._reusable, self._captured = program, reusable, captured
        self._calls: list[Call] = []
        self._bytes_sent = 0

    def run(self) -> None:
        program = self._program
        with program.link.attached() if program.link else nullcontext():
            if self._calls:
                for call in self._calls:
                    call()
            else:
                self._calls = self._bind_while_running()
        program.bytes_sent_between_segments += self._bytes_sent

    def _bind_while_running(self) -> list[Call]:
        """Runs and binds each part in turn, since the shapes of its results are known only then."""
        program, values, calls = self._program, self.values, []
        for part in program.parts:
            if missing := [name for name in part.inputs if name not in values]:
                raise DamageError(f"rank {program.rank}'s graph needs '{missing[0]}', which nothing gives it")
            call = self._run_segment(part) if isinstance(part, _Segment) else self._communicate(part)
            if self._reusable:
                calls.append(call)
                continue
            for name in _touched(part):
                if program.last_use.get(name) is part:
                    values.pop(name, None)
        return calls

    def _run_segment(self, segment: _Segment) -> Call:
        program, session = self._program, segment.shared.session
        binding = _run_and_bind(program, segment, self.values)
        if not self._captured:
            return partial(session.run_with_iobinding, binding, program.uncaptured)
        # A capture takes no output that the session allocates.
        for name, own_name in zip(segment.outputs, segment.shared.outputs, strict=True):
            self.values[name].bind_output(binding, own_name)
        graph_id = next(_graph_ids)
        if program.device.releases_captures:
            weakref.finalize(self, session.release_captured_graph, graph_id).atexit = False
        return partial(_run_captured, program, session, binding, _capturing(graph_id))

    def _communicate(self, part: Collective | _Ring) -> Call:
        program, values = self._program, self.values
        if isinstance(part, Collective):
            node, call = part, prepare(part, values, program.communicator)
        else:
            node, body = part.start, _repeatable(program, part.body, values)
            call = prepare_ring(part.start, part.end, body, values, program.communicator)
        call()
        if node.op != "ShiftWait":
            self._bytes_sent += node.bytes_sent(values[node.inputs[0]].nbytes)
        return call


def _run_and_bind(program: Program, segment: _Segment, values: dict[str, Any]) -> Any:
    """Adds the segment's results to `values`. The IOBinding writes to the same places on every later run."""
    shared = segment.shared
    binding = shared.session.io_binding()
    if shared.number is not None:
        binding.bind_cpu_input(SELECTOR, _constant(shared.number))
    for name, own_name in zip(segment.inputs, shared.inputs, strict=True):
        values[name].bind_input(binding, own_name)
    for name, own_name in zip(segment.outputs, shared.outputs, strict=True):
        if name in values:
            values[name].bind_output(binding, own_name)
        else:
            binding.bind_output(own_name, program.device.name, program.device.index)
    shared.session.run_with_iobinding(binding, program.uncaptured)
    for name, value in zip(segment.outputs, binding.get_outputs(), strict=True):
        if name not in values:
            values[name] = program.device.adopt(value)
    return binding


@cache
def _constant(number: int) -> NDArray[np.int64]:
    """An array that outlives any binding, which does not keep it alive."""
    return np.array(number, np.int64)


def _repeatable(program: Program, segment: _Segment, values: dict[str, Any]) -> Call:
    """A function that runs the segment, and binds it on its first call."""
    binding = None

    def run() -> None:
        nonlocal binding
        if binding is None:
            binding = _run_and_bind(program, segment, values)
        else:
            segment.shared.session.run_with_iobinding(binding)

    return run


def _run_captured(program: Program, session: Any, binding: Any, options: Any) -> None:
    try:
        session.run_with_iobinding(binding, options if program.captures else program.uncaptured)
    except Exception as error:  # onnxruntime's errors share no base class
        # Repeating a step writes the same slots again. If the fault is not capture's, this raises.
        session.run_with_iobinding(binding, program.uncaptured)
        program.captures = False
        warnings.warn(f"decode goes on without graph capture, which failed: {summary(error)}", stacklevel=1)


def _capturing(graph_id: int) -> Any:
    options = ort.RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(graph_id))
    return options


def _with_rings(parts: Sequence[_Segment | Collective]) -> Iterator[_Segment | Collective | _Ring]:
    rest = iter(parts)
    for part in rest:
        if isinstance(part, _Segment) or part.op not in ("RingStart", "RingEnd"):
            yield part
            continue
        match part, next(rest, None), next(rest, None):
            case Collective(op="RingStart"), _Segment() as body, Collective(op="RingEnd") as end:
                yield _Ring(part, body, end)
            case _:
                raise DamageError(f"rank {part.rank}'s {part.label} does not enclose one run of plain nodes")


def _touched(part: _Segment | Collective | _Ring) -> Sequence[str]:
    return [*part.inputs, *part.own_values] if isinstance(part, _Ring) else part.inputs
