"""Checks a graph written in the DSL against a NumPy function."""

import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from graphbuilder.core.dtypes import FLOATS, PRECISIONS
from graphbuilder.core.signature import Port
from graphbuilder.folder.protos import read_model
from graphbuilder.runtime.backends import choose_device
from graphbuilder.runtime.execution.lone_graph import LoneGraph
from graphbuilder.runtime.execution.sessions import Settings
from graphbuilder.runtime.tasks.function import free_sizes
from graphbuilder.tracing.graph import Graph
from graphbuilder.util.errors import Error, InputError
from graphbuilder.verification.checks.structure import onnx_check
from graphbuilder.verification.report import TOLERANCES, Check, Report, relative_error


def check_graph(
    graph: Graph,
    reference: Callable[..., Any],
    inputs: Mapping[str, ArrayLike] | None = None,
    *,
    tolerance: float | None = None,
    device: str = "cpu",
) -> Report:
    """Runs `graph`, and compares each output with what `reference` returns: an array, a tuple or a dict.

    `reference` gets the graph's inputs in their order, floats as float64. Float inputs that are not in
    `inputs` are seeded random numbers, with a different small size for each named dimension.
    """
    arrays = _complete(graph, inputs or {})
    expected = reference(*(a.astype(np.float64) if a.dtype in FLOATS else a.copy() for a in arrays.values()))
    if not isinstance(expected, Mapping):
        values = expected if isinstance(expected, tuple) else (expected,)
        expected = dict(zip(graph.outputs, values, strict=False))
    if missing := [name for name in graph.outputs if name not in expected]:
        raise InputError(f"the reference gave nothing for the output '{missing[0]}'")
    used = {tensor.dtype for tensor in (*graph.inputs.values(), *graph.outputs.values())} | {graph.dtype}
    limit = (
        max(TOLERANCES[name] for name, dtype in PRECISIONS.items() if dtype in used)
        if tolerance is None
        else tolerance
    )

    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "graph.onnx")
        graph.save(path)
        model = read_model(path)
        checks, loaded = (
            [onnx_check(model, strict=True)],
            LoneGraph(model, path, Settings(choose_device(device))),
        )
        try:
            outputs = loaded.run(arrays)
        except Error as error:
            return Report("graph", (*checks, Check("run", "failed", str(error))))
    for name, actual in outputs.items():
        wanted = np.asarray(expected[name])
        detail = f"{list(actual.shape)} against the reference's {list(wanted.shape)}"
        checks.append(Check.measured(name, relative_error(actual, wanted), limit, detail))
    return Report("graph", tuple(checks))


def _complete(graph: Graph, given: Mapping[str, ArrayLike]) -> dict[str, NDArray[Any]]:
    if unknown := given.keys() - graph.inputs.keys():
        raise InputError(f"the graph has no input '{min(unknown)}'")
    arrays = {name: np.asarray(values, graph.inputs[name].dtype) for name, values in given.items()}
    ports = {name: Port(name=name, dtype="", shape=graph.inputs[name].shape) for name in arrays}
    sizes, random = free_sizes(ports, arrays), np.random.default_rng(0)
    for name, tensor in graph.inputs.items():
        if name not in arrays:
            if tensor.dtype not in FLOATS:
                raise InputError(f"only float inputs can be made up; pass inputs={{'{name}': ...}}")
            shape = [
                d if isinstance(d, int) else sizes.setdefault(d, 2 + 5 * len(sizes)) for d in tensor.shape
            ]
            arrays[name] = random.standard_normal(shape).astype(tensor.dtype)
    return {name: arrays[name] for name in graph.inputs}
