"""One shape of step, bound on every rank of this process."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphbuilder.core.errors import PROGRAMMING_ERRORS, Error, summary
from graphbuilder.core.signature import Role
from graphbuilder.runtime.caches import Caches
from graphbuilder.runtime.engine import Engine
from graphbuilder.runtime.execution.devices import HOST, Buffer
from graphbuilder.runtime.execution.program import Binding

Inputs = Mapping[Role, NDArray[Any] | Sequence[Any]]


class BoundStep:
    """It owns the buffers of its inputs and outputs.

    When a shape or a cache changes, it is replaced whole.
    """

    def __init__(self, engine: Engine, caches: Sequence[Caches], inputs: Inputs, *, reusable: bool) -> None:
        self._world, self._outputs = engine.world, engine.manifest.outputs
        self._input_buffers: list[tuple[Role, Buffer]] = []
        self.bindings: list[Binding] = []
        for program, own_caches in zip(engine.programs, caches, strict=True):
            buffers = dict(own_caches.buffers)
            for role, name in engine.manifest.inputs.items():
                if role == Role.EVICTED and name not in program.input_dtypes:
                    continue
                device = HOST if role == Role.TOTAL_LENGTH else program.device
                buffers[name] = Buffer.zeros(device, program.input_dtypes[name], np.shape(inputs[role]))
                self._input_buffers.append((role, buffers[name]))
            self.bindings.append(Binding(program, buffers, reusable=reusable))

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

        On the host this is the buffer itself, which the next run overwrites.
        """
        array: NDArray[Any] = self.bindings[0].values[self._outputs[role]].read()
        return array

    def _run_rank(self, local: int) -> None:
        self.bindings[local].run()
