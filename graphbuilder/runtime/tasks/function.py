"""`Model.run` of a function or an imported graph: whole arrays by name, in and out."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from graphbuilder.core.signature import Port
from graphbuilder.runtime.execution.executor import Executor
from graphbuilder.runtime.execution.step import BoundStep
from graphbuilder.runtime.inputs.arrays import converted, is_float
from graphbuilder.util.errors import InputError

Arrays = dict[str, NDArray[Any]]


def run_function(executor: Executor, given: Mapping[str, ArrayLike]) -> Arrays:
    step = run_step(executor, checked_inputs(executor.graph.inputs, given))
    results = {name: np.array(step.output(name)) for name in executor.graph.outputs}
    if executor.check_finite and not all(np.isfinite(y).all() for y in results.values() if is_float(y.dtype)):
        raise executor.not_finite()
    return results


def run_step(executor: Executor, inputs: Arrays) -> BoundStep:
    """The step, once it has run. Its bindings have each rank's outputs."""
    if executor.world.size > 1 and (empty := [name for name, array in inputs.items() if not array.size]):
        raise InputError(f"'{empty[0]}' is empty, so it cannot be split over ranks")
    step = BoundStep(executor, [{} for _ in executor.programs], inputs)
    step.run(inputs)
    return step


def checked_inputs(ports: Mapping[str, Port], given: Mapping[str, ArrayLike]) -> Arrays:
    """The arrays in their ports' dtypes, if they have their shapes."""
    if given.keys() != ports.keys():
        raise InputError(
            f"the inputs must be {', '.join(ports)}, and are {', '.join(map(str, given)) or 'none'}"
        )
    arrays = {name: converted(f"'{name}'", given[name], np.dtype(port.dtype)) for name, port in ports.items()}
    free_sizes(ports, arrays)
    return arrays


def free_sizes(ports: Mapping[str, Port], arrays: Arrays) -> dict[str, int]:
    """The size of each named axis."""
    sizes: dict[str, int] = {}
    for name, port in ports.items():
        shape = arrays[name].shape
        known = ", ".join(f"{dim} = {sizes[dim]}" for dim in dict.fromkeys(port.shape) if dim in sizes)
        pairs = zip(port.shape, shape, strict=False)
        fits = all(
            size == (dim if isinstance(dim, int) else sizes.setdefault(dim, size)) for dim, size in pairs
        )
        if len(shape) != len(port.shape) or not fits:
            raise InputError(
                f"'{name}' must be [{', '.join(map(str, port.shape))}]"
                f"{f', where the inputs before it have {known}' if known else ''}, and is {list(shape)}"
            )
    return sizes
