"""One rank's graph as sessions with collectives between them."""

import warnings
import weakref
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import onnx
import onnxruntime as ort

from graphbuilder.core.errors import DamageError, summary
from graphbuilder.runtime.execution.collectives import Call, Collective, prepare
from graphbuilder.runtime.execution.devices import Buffer
from graphbuilder.runtime.execution.protos import all_nodes, dtype_of, value_types
from graphbuilder.runtime.execution.segments import cut
from graphbuilder.runtime.execution.sessions import Settings, open_session
from graphbuilder.runtime.ranks.communicator import Communicator

_graph_ids = count(1)
_NO_CAPTURE = -1


class _Segment:
    def __init__(self, model: onnx.ModelProto, path: Path, settings: Settings, *, one_of_many: bool) -> None:
        self.session = open_session(model, path, settings, one_of_many=one_of_many)
        self.inputs = [value.name for value in model.graph.input]
        self.outputs = [value.name for value in model.graph.output]


class Program:
    """`path` is the file that `model` came from, beside which its weights lie."""

    def __init__(
        self, model: onnx.ModelProto, path: Path, settings: Settings, communicator: Communicator
    ) -> None:
        types = value_types(model.graph)
        self.rank, self.device, self.communicator = communicator.rank, settings.device, communicator
        self.bytes_sent = 0
        self.input_dtypes = {value.name: dtype_of(value) for value in model.graph.input}
        outputs = [value.name for value in model.graph.output]
        parts = cut(model, outputs)
        has_control_flow = any(node.op_type in ("If", "Scan", "Loop") for node in all_nodes(model.graph.node))
        self.captures = settings.capture and len(parts) == 1 and not has_control_flow
        self.uncaptured = _capturing(_NO_CAPTURE) if self.captures else None
        settings = replace(settings, capture=self.captures)
        self.parts = [
            Collective.parse(part, self.rank, types)
            if isinstance(part, onnx.NodeProto)
            else _Segment(part, path, settings, one_of_many=len(parts) > 1)
            for part in parts
        ]
        self.last_use = {name: part for part in self.parts for name in _operands(part) if name not in outputs}

    @property
    def sessions(self) -> list[Any]:
        return [part.session for part in self.parts if isinstance(part, _Segment)]


class Binding:
    """A program tied to buffers: its inputs, and any outputs that must be written to a given place.

    The first run allocates the other `values`. A `reusable` binding keeps them all, so that later runs
    allocate and bind nothing. Any other frees each as soon as it can, and runs once.
    """

    def __init__(self, program: Program, buffers: Mapping[str, Buffer], *, reusable: bool) -> None:
        self.values: dict[str, Any] = dict(buffers)
        self._program, self._reusable = program, reusable
        self._calls: list[Call] = []
        self._bytes_sent = 0

    def run(self) -> None:
        if self._calls:
            for call in self._calls:
                call()
        else:
            self._calls = self._bind_while_running()
        self._program.bytes_sent += self._bytes_sent

    def _bind_while_running(self) -> list[Call]:
        """The shapes of a part's results are known only once it has run."""
        program, values, calls = self._program, self.values, []
        for part in program.parts:
            if missing := [name for name in _operands(part) if name not in values]:
                raise DamageError(f"rank {program.rank}'s graph needs '{missing[0]}', which nothing gives it")
            if isinstance(part, _Segment):
                call = self._run_segment(part)
            else:
                call = prepare(part, values, program.communicator)
                call()
                self._bytes_sent += (
                    0 if part.op == "ShiftWait" else part.bytes_sent(values[part.input].nbytes)
                )
            if self._reusable:
                calls.append(call)
                continue
            for name in _operands(part):
                if program.last_use.get(name) is part:
                    del values[name]
        return calls

    def _run_segment(self, segment: _Segment) -> Call:
        program, session, values = self._program, segment.session, self.values
        binding = session.io_binding()
        for name in segment.inputs:
            values[name].bind(binding.bind_input, name)
        for name in segment.outputs:
            if name in values:
                values[name].bind(binding.bind_output, name)
            else:
                binding.bind_output(name, program.device.kind, program.device.index)
        session.run_with_iobinding(binding, program.uncaptured)
        # The binding keeps what was allocated, and writes to it again on every later run.
        for name, value in zip(segment.outputs, binding.get_outputs(), strict=True):
            if name not in values:
                values[name] = Buffer.adopt(program.device, value)
        if not (self._reusable and program.captures):
            return partial(session.run_with_iobinding, binding, program.uncaptured)
        graph_id = next(_graph_ids)
        weakref.finalize(self, session.release_captured_graph, graph_id).atexit = False
        return partial(_run_captured, program, session, binding, _capturing(graph_id))


def _run_captured(program: Program, session: Any, binding: Any, options: Any) -> None:
    try:
        session.run_with_iobinding(binding, options if program.captures else program.uncaptured)
    except Exception as error:  # onnxruntime's errors share no base class
        # Repeating a step writes the same slots again. If the fault is not capture's, this raises.
        session.run_with_iobinding(binding, program.uncaptured)
        program.captures = False
        warnings.warn(
            f"decode goes on without CUDA graph capture, which failed: {summary(error)}", stacklevel=1
        )


def _capturing(graph_id: int) -> Any:
    options = ort.RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(graph_id))
    return options


def _operands(part: _Segment | Collective) -> list[str]:
    return part.inputs if isinstance(part, _Segment) else [part.input]
