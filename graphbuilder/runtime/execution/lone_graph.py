"""Runs a graph that is not part of a build, on whole arrays by name."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from graphbuilder.runtime.execution.program import Binding, Program
from graphbuilder.runtime.execution.sessions import Settings, explaining_failures
from graphbuilder.runtime.ranks.communicator import DEFAULT_TIMEOUT
from graphbuilder.runtime.ranks.threads import ThreadWorld


class LoneGraph:
    """A model whose weights lie beside `path`, as a program of one rank."""

    def __init__(self, model: onnx.ModelProto, path: Path, settings: Settings) -> None:
        self._outputs = [value.name for value in model.graph.output]
        self.program = Program(model, path, settings, ThreadWorld(1, DEFAULT_TIMEOUT).communicators[0])

    def run(self, inputs: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        buffers = {name: self.program.device.holding(array) for name, array in inputs.items()}
        binding = Binding(self.program, buffers, reusable=False)
        with explaining_failures():
            binding.run()
        return {name: np.asarray(binding.values[name].read()) for name in self._outputs}
