"""One rank's graph as sessions with collectives between them."""

import re
import warnings
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import onnx
import onnxruntime as ort

from graphbuilder.core.errors import DamageError
from graphbuilder.runtime.collectives import Call, Collective, prepare
from graphbuilder.runtime.communicator import Communicator
from graphbuilder.runtime.devices import Buffer
from graphbuilder.runtime.protos import all_nodes, dtype_of, read_model, shape_of, value_types
from graphbuilder.runtime.segments import cut
from graphbuilder.runtime.sessions import Settings, open_session, summary

_graph_ids = count(1)
_NO_CAPTURE = -1
_FLOAT_ARITHMETIC = 1


@dataclass(frozen=True)
class Probe:
    """Channels `start` to `stop` of a value are `step` of the layer `scope`, from its `first_channel`."""

    value: str
    scope: str
    step: str
    start: int = 0
    stop: int | None = None
    first_channel: int = 0


@dataclass
class Recording:
    """A step that has run. If it was kept, it can run again on the same buffers with nothing rebound."""

    values: dict[str, Any]
    calls: list[Call] = field(default_factory=list)
    bytes_sent: int = 0


class _Segment:
    def __init__(self, model: onnx.ModelProto, path: Path, settings: Settings, *, one_of_many: bool) -> None:
        self.session = open_session(model, path, settings, one_of_many=one_of_many)
        self.inputs = [value.name for value in model.graph.input]
        self.outputs = [value.name for value in model.graph.output]


class Program:
    """With `probes`, the values that the builder marked for `verify` become outputs too."""

    def __init__(
        self, path: Path, settings: Settings, communicator: Communicator, *, probes: bool = False
    ) -> None:
        model = read_model(path)
        types = value_types(model.graph)
        if settings.exact_activations:
            _keep_activations_exact(model)
        self.rank, self.device = communicator.rank, settings.device
        self.bytes_sent = 0
        self.inputs = {value.name: (dtype_of(value), shape_of(value)) for value in model.graph.input}
        self.probes = _find_probes(types) if probes else []
        self.outputs = list(
            dict.fromkeys([*(v.name for v in model.graph.output), *(p.value for p in self.probes)])
        )
        self._communicator = communicator
        parts = cut(model, self.outputs)
        has_control_flow = any(node.op_type in ("If", "Scan") for node in all_nodes(model.graph.node))
        self.captures = settings.capture and len(parts) == 1 and not has_control_flow
        self._uncaptured = _capturing(_NO_CAPTURE) if self.captures else None
        settings = replace(settings, capture=self.captures)
        self._steps = [
            Collective.parse(part, self.rank, types)
            if isinstance(part, onnx.NodeProto)
            else _Segment(part, path, settings, one_of_many=len(parts) > 1)
            for part in parts
        ]
        self._last_use = {
            name: step for step in self._steps for name in _operands(step) if name not in self.outputs
        }

    @property
    def sessions(self) -> list[Any]:
        return [step.session for step in self._steps if isinstance(step, _Segment)]

    def run(self, buffers: Mapping[str, Buffer], *, keep: bool) -> Recording:
        """`buffers` holds the inputs, and any outputs that must be written to a given place."""
        recording = Recording(dict(buffers))
        values = recording.values
        for step in self._steps:
            if missing := [name for name in _operands(step) if name not in values]:
                raise DamageError(f"rank {self.rank}'s graph needs '{missing[0]}', which nothing gives it")
            if isinstance(step, _Segment):
                call = self._run_segment(step, recording, keep=keep)
            else:
                call = prepare(step, values, self._communicator)
                call()
                recording.bytes_sent += (
                    0 if step.op == "ShiftWait" else step.bytes_sent(values[step.input].nbytes)
                )
            if keep:
                recording.calls.append(call)
                continue
            for name in _operands(step):
                if self._last_use.get(name) is step:
                    del values[name]
        self.bytes_sent += recording.bytes_sent
        return recording

    def replay(self, recording: Recording) -> None:
        for call in recording.calls:
            call()
        self.bytes_sent += recording.bytes_sent

    def _run_segment(self, segment: _Segment, recording: Recording, *, keep: bool) -> Call:
        session, values = segment.session, recording.values
        binding = session.io_binding()
        for name in segment.inputs:
            values[name].bind(binding.bind_input, name)
        for name in segment.outputs:
            if name in values:
                values[name].bind(binding.bind_output, name)
            else:
                binding.bind_output(name, self.device.kind, self.device.index)
        session.run_with_iobinding(binding, self._uncaptured)
        # The binding keeps what was allocated, and writes to it again on every later run.
        for name, value in zip(segment.outputs, binding.get_outputs(), strict=True):
            if name not in values:
                values[name] = Buffer.adopt(self.device, value)
        if not (keep and self.captures):
            return partial(session.run_with_iobinding, binding, self._uncaptured)
        graph_id = next(_graph_ids)
        weakref.finalize(recording, session.release_captured_graph, graph_id).atexit = False
        return partial(self._run_captured, session, binding, _capturing(graph_id))

    def _run_captured(self, session: Any, binding: Any, options: Any) -> None:
        try:
            session.run_with_iobinding(binding, options if self.captures else self._uncaptured)
        except Exception as error:  # onnxruntime's errors share no base class
            # Repeating a step writes the same slots again. If the fault is not capture's, this raises.
            session.run_with_iobinding(binding, self._uncaptured)
            self.captures = False
            warnings.warn(
                f"decode goes on without CUDA graph capture, which failed: {summary(error)}", stacklevel=1
            )


def _capturing(graph_id: int) -> Any:
    options = ort.RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(graph_id))
    return options


def _operands(step: _Segment | Collective) -> list[str]:
    return step.inputs if isinstance(step, _Segment) else [step.input]


def _keep_activations_exact(model: onnx.ModelProto) -> None:
    for node in all_nodes(model.graph.node):
        for attribute in node.attribute:
            if (node.op_type, attribute.name) == ("MatMulNBits", "accuracy_level"):
                attribute.i = _FLOAT_ARITHMETIC


def _find_probes(types: dict[str, onnx.ValueInfoProto]) -> list[Probe]:
    return [
        Probe(name, mark[1], mark[2], *map(int, entry.value.split()))
        for name, value in types.items()
        for entry in value.metadata_props
        if (mark := re.fullmatch(r"probe:(.*):(\w+)", entry.key))
        and re.fullmatch(r"(\d+ \d+ \d+)?", entry.value)
    ]
