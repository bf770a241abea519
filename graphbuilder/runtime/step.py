"""One shape of step, bound on every rank of this process."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphbuilder.core.errors import PROGRAMMING_ERRORS, Error, summary
from graphbuilder.core.signature import Role
from graphbuilder.runtime.caches import Caches
from graphbuilder.runtime.engine import Engine
from graphbuilder.runtime.execution.buffers import Buffer
from graphbuilder.runtime.execution.devices import HOST
from graphbuilder.runtime.execution.program import Binding

Inputs = Mapping[Role, NDArray[Any] | Sequence[Any]]
# onnxruntime frees a CUDA graph only with its session.
MOST_CAPTURED_STEPS = 64


class BoundStep:
    """It owns the buffers of its inputs and outputs.

    When a shape or a cache changes, it is replaced whole. With a `row`, it runs only that row of the caches.
    """

    def __init__(
        self,
        engine: Engine,
        caches: Sequence[Caches],
        inputs: Inputs,
        *,
        reusable: bool = False,
        captured: bool = False,
        row: int | None = None,
    ) -> None:
        self._world, self._outputs = engine.world, engine.manifest.outputs
        self._stands_for = None if row is None else caches[0].rows
        self._input_buffers: list[tuple[Role, Buffer]] = []
        self.bindings: list[Binding] = []
        for program, own_caches in zip(engine.programs, caches, strict=True):
            buffers = {
                name: buffer.address_only() if captured else buffer if row is None else buffer.row(row)
                for name, buffer in own_caches.buffers.items()
            }
            for role, name in engine.manifest.inputs.items():
                if role == Role.EVICTED and name not in program.input_dtypes:
                    continue
                device = HOST if role == Role.TOTAL_LENGTH else program.device
                buffers[name] = Buffer.zeros(device, program.input_dtypes[name], np.shape(inputs[role]))
                self._input_buffers.append((role, buffers[name]))
            self.bindings.append(Binding(program, buffers, reusable=reusable, captured=captured))

    @staticmethod
    def for_decode(engine: Engine, caches: Sequence[Caches], inputs: Inputs) -> "BoundStep":
        """A CUDA graph is captured once, and serves any later caches that come to lie at its addresses."""
        if not engine.programs[0].captures:
            return BoundStep(engine, caches, inputs, reusable=True)
        key = (
            *((name, buffer.pointer, buffer.shape) for name, buffer in caches[0].buffers.items()),
            *map(np.shape, inputs.values()),
            *inputs[Role.TOTAL_LENGTH],
        )
        if key not in engine.captured_steps and len(engine.captured_steps) < MOST_CAPTURED_STEPS:
            engine.captured_steps[key] = BoundStep(engine, caches, inputs, reusable=True, captured=True)
        return engine.captured_steps.get(key) or BoundStep(engine, caches, inputs, reusable=True)

    def run(self, inputs: Inputs) -> None:
        for role, buffer in self._input_buffers:
            buffer.write(inputs[role])
        try:
            self._world.run(self._run_rank)
        except (Error, MemoryError, *PROGRAMMING_ERRORS):
            raise
        except Exception as error:  # onnxruntime's errors share no base class
            raise Error(f"onnxruntime failed: {summary(error)}") from None

    def output(self, role: Role) -> NDArray[Any]:
        """Every rank has the whole result.

        On the host this is the buffer itself, which the next run overwrites. If one row ran, its result
        stands in every row's place.
        """
        array: NDArray[Any] = self.bindings[0].values[self._outputs[role]].read()
        return (
            array
            if self._stands_for is None
            else np.broadcast_to(array, (self._stands_for, *array.shape[1:]))
        )

    def _run_rank(self, local: int) -> None:
        self.bindings[local].run()
