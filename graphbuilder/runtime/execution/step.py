"""One shape of step, bound on every rank of this process."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphbuilder.core.signature import Role
from graphbuilder.runtime.backends.addressed import AddressedBuffer
from graphbuilder.runtime.backends.base import Buffer
from graphbuilder.runtime.backends.webgpu_buffer import CopiedRows
from graphbuilder.runtime.execution.executor import Executor
from graphbuilder.runtime.execution.program import Binding
from graphbuilder.runtime.execution.sessions import explaining_failures, naming_failed_mods

Inputs = Mapping[str, NDArray[Any] | Sequence[Any]]
# For each rank of this process, the buffer of each cache's input and output.
CacheBuffers = Sequence[Mapping[str, Buffer]]
# onnxruntime frees a CUDA graph only with its session.
MOST_CAPTURED_STEPS = 64


class BoundStep:
    """A step that owns the buffers of its inputs and outputs, and borrows those of its caches."""

    def __init__(
        self,
        executor: Executor,
        caches: CacheBuffers,
        inputs: Inputs,
        *,
        reusable: bool = False,
        captured: bool = False,
    ) -> None:
        self._world, self._graph, self._device = executor.world, executor.graph, executor.device
        self._input_buffers: list[tuple[str, Buffer]] = []
        self.bindings: list[Binding] = []
        self._copied_rows = {each for own in caches for each in own.values() if isinstance(each, CopiedRows)}
        for program, own_caches in zip(executor.programs, caches, strict=True):
            buffers = dict(own_caches)
            for role, port in self._graph.inputs.items():
                if role == Role.EVICTED and port.name not in program.input_dtypes:
                    continue
                device = program.total_length_device if role == Role.TOTAL_LENGTH else program.device
                buffers[port.name] = device.zeros(program.input_dtypes[port.name], np.shape(inputs[role]))
                self._input_buffers.append((role, buffers[port.name]))
            self.bindings.append(Binding(program, buffers, reusable=reusable, captured=captured))

    @staticmethod
    def for_decode(executor: Executor, caches: CacheBuffers, inputs: Inputs) -> "BoundStep":
        """A step that can run again. A CUDA graph serves any later caches that lie at its addresses."""
        captures = executor.programs[0].captures
        if not captures or executor.device.releases_captures:
            return BoundStep(executor, caches, inputs, reusable=True, captured=captures)
        places = [(x.pointer, x.shape) for x in caches[0].values() if isinstance(x, AddressedBuffer)]
        key = (*places, *map(np.shape, inputs.values()), *inputs[Role.TOTAL_LENGTH])
        captured = executor.captured_steps
        if key not in captured and len(captured) < MOST_CAPTURED_STEPS:
            captured[key] = BoundStep(executor, caches, inputs, reusable=True, captured=True)
        return captured.get(key) or BoundStep(executor, caches, inputs, reusable=True)

    def run(self, inputs: Inputs, cache_memory: object = None) -> None:
        """Runs the step. A rank that stalls keeps `cache_memory` alive, since it may still write there."""
        for role, buffer in self._input_buffers:
            buffer.write(inputs[role])
        with explaining_failures():
            for rows in self._copied_rows:
                rows.copy_in()
            self._device.call(partial(self._world.run, partial(self._run_rank, cache_memory)))
            for rows in self._copied_rows:
                rows.copy_back()

    def output(self, role: str) -> NDArray[Any]:
        """A whole result. On the host it is the buffer itself, which the next run overwrites."""
        array: NDArray[Any] = self.bindings[0].values[self._graph.outputs[role].name].read()
        return array

    def outputs_by_rank(self) -> list[dict[str, NDArray[Any]]]:
        """A copy of the results by name, as each rank of this process has them."""
        names = [port.name for port in self._graph.outputs.values()]
        return [{name: np.array(binding.values[name].read()) for name in names} for binding in self.bindings]

    def _run_rank(self, cache_memory: object, local: int) -> None:
        with naming_failed_mods():
            self.bindings[local].run()
