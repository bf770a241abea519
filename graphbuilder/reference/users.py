"""Calls a reference that a user wrote: a function of NumPy arrays, or a torch module.

torch is never imported. Whoever has a module has done that.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from graphbuilder.core.weights import Weights
from graphbuilder.reference.interface import Arithmetic, Array, Expected, Reference, ReferenceInput
from graphbuilder.util.errors import InputError

# Each step's results by name, with an array for each time that it ran.
Steps = dict[str, list[Array]]
# Of a sequence longer than the first number, the steps keep only so many last tokens.
MOST_WHOLE_TOKENS, KEPT_TOKENS = 256, 11
_USUAL_NAMES = ("logits", "y", "output")


@dataclass(frozen=True)
class UsersReference(Reference):
    """A user's reference of a model of sequences.

    A function takes one sequence, and a module a batch of one. With cross attention, each gets the context
    too.
    """

    function: Callable[..., Any]
    is_opaque = True

    def run(
        self, weights: Weights, sequences: Sequence[ReferenceInput], arithmetic: Arithmetic
    ) -> list[Expected]:
        return [self._expected(each, arithmetic.records_steps) for each in sequences]

    def _expected(self, sequence: ReferenceInput, records_steps: bool) -> Expected:
        count = len(sequence.tokens)
        given = [
            x[None] if is_module(self.function) else x
            for x in (sequence.tokens, sequence.context)
            if x is not None
        ]
        keep = partial(_last_tokens, count) if records_steps else None
        outputs, steps = call_reference(self.function, ["logits"], keep, *given)
        y = outputs["logits"].astype(np.float64)
        return Expected(y[0] if y.ndim == 3 and len(y) == 1 else y, first_kept(count), named=steps)


def first_kept(count: int) -> int:
    """The position from which the steps of a sequence of so many tokens are kept."""
    return count - KEPT_TOKENS if count > MOST_WHOLE_TOKENS else 0


def call_reference(
    reference: Callable[..., Any],
    names: Sequence[str],
    keep: Callable[[Array], Array] | None,
    /,
    *arguments: Array,
    **keywords: Array,
) -> tuple[dict[str, Array], Steps]:
    """The reference's outputs of these names, and what `keep` leaves of each of its steps."""
    steps: Steps = defaultdict(list)

    def record(name: str, value: Any) -> None:
        if keep and hasattr(value, "shape") and hasattr(value, "dtype"):
            steps[name].append(np.array(keep(_as_array(value))))

    convert = partial(_as_tensor, reference) if is_module(reference) else np.copy
    with _watching(reference, record):
        result = reference(*map(convert, arguments), **{name: convert(x) for name, x in keywords.items()})
    for name, value in result.items() if isinstance(result, Mapping) else ():
        for each in value if isinstance(value, list | tuple) else [value]:
            record(str(name), each)
    return dict(zip(names, map(_as_array, _outputs(result, names)), strict=True)), dict(steps)


def is_module(reference: object) -> bool:
    """True for a torch module."""
    return "torch" in sys.modules and isinstance(reference, sys.modules["torch"].nn.Module)


def _outputs(result: Any, names: Sequence[str]) -> list[Any]:
    if isinstance(result, Mapping):
        usual = [name for name in _USUAL_NAMES if name in result and len(names) == 1]
        if keys := names if result.keys() >= set(names) else usual[:1]:
            return [result[key] for key in keys]
    elif isinstance(result, tuple) and len(result) >= len(names):
        return list(result[: len(names)])
    elif len(names) == 1 and result is not None:
        return [getattr(result, "logits", result)]
    raise InputError(f"the reference must return a dict of {', '.join(names)}")


@contextmanager
def _watching(reference: Any, record: Callable[[str, Any], None]) -> Iterator[None]:
    """Records what each submodule of a module takes and gives. It runs without dropout or gradients."""

    def hook(name: str, _: object, inputs: tuple[Any, ...], output: Any) -> None:
        record(f"{name} input", next(iter(inputs), None))
        record(name, next(iter(output), None) if isinstance(output, tuple | list) else output)

    with ExitStack() as stack:
        if is_module(reference):
            stack.enter_context(sys.modules["torch"].no_grad())
            for name, module in reference.named_modules():
                stack.callback(setattr, module, "training", module.training)
                stack.callback(module.register_forward_hook(partial(hook, name)).remove)
                module.training = False
        yield


def _as_tensor(module: Any, array: Array) -> Any:
    """An array on a module's device, and if it has floats, in the module's dtype."""
    tensor = sys.modules["torch"].tensor(array)
    like = next((each for each in module.parameters() if each.is_floating_point()), tensor.float())
    return tensor.to(like) if tensor.is_floating_point() else tensor.to(like.device)


def _as_array(value: Any) -> Array:
    if not hasattr(value, "detach"):
        return np.asarray(value)
    tensor = value.detach().cpu()
    # NumPy has no bfloat16.
    return np.asarray(
        (tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor).numpy()
    )


def _last_tokens(count: int, values: Array) -> Array:
    if not first_kept(count) or count not in values.shape:
        return values
    return values.take(range(first_kept(count), count), values.shape.index(count))
