"""The ONNX file that a build was made from, in a plain session of onnxruntime, as its reference."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

from graphbuilder.core.weights import TRANSPOSED, Weights
from graphbuilder.folder.protos import read_model
from graphbuilder.kernels.library import Library
from graphbuilder.runtime.backends.cpu import HOST
from graphbuilder.runtime.execution.sessions import Settings, explaining_failures, open_session
from graphbuilder.runtime.tasks.function import Arrays
from graphbuilder.verification.instruments.rewrites import keep_activations_exact


class OriginalFile:
    """The file as a function, with exact activations.

    `weights`, such as those that a build stores, stand in for its matrices. A packed file needs its
    `library`.
    """

    def __init__(self, path: Path, weights: Weights | None = None, library: Library | None = None) -> None:
        self._path, self._weights, self._settings = path, weights, Settings(passes=HOST.load_passes(library))

    def __call__(self, /, **inputs: np.ndarray) -> Arrays:
        return self.tensors(inputs, None)

    def tensors(self, inputs: Mapping[str, np.ndarray], names: Sequence[str] | None) -> Arrays:
        """Its outputs, or else those of the tensors `names` that its main graph has."""
        model = read_model(self._path)
        overrides = self._overrides(model)
        keep_activations_exact(model)
        if names is not None:
            made = {name for node in model.graph.node for name in node.output}
            model.graph.ClearField("output")
            model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name in made)
        if not model.graph.output:
            return {}
        session = open_session(model, self._path, self._settings, overrides)
        wanted = [value.name for value in model.graph.output]
        with explaining_failures():
            return dict(zip(wanted, session.run(wanted, dict(inputs)), strict=True))

    def _overrides(self, model: onnx.ModelProto) -> dict[str, ort.OrtValue]:
        entries, overrides = self._weights.entries if self._weights else {}, {}
        tensors = {tensor.name: tensor for tensor in model.graph.initializer}
        for name, weight in entries.items():
            if tensor := tensors.get(name) or tensors.get(name.removesuffix(TRANSPOSED)):
                values = weight.numpy() if tensor.name == name else weight.numpy().T
                is_half = tensor.data_type == onnx.TensorProto.FLOAT16
                array = np.ascontiguousarray(values, np.float16 if is_half else np.float32)
                overrides[tensor.name] = ort.OrtValue.ortvalue_from_numpy(array)
        return overrides
