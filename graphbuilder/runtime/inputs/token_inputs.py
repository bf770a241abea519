"""The values of a build's token inputs, as `feed` takes them and as the calls on text do."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphbuilder.core.signature import Signature
from graphbuilder.runtime.inputs.arrays import converted
from graphbuilder.text.prompts import Prompt
from graphbuilder.util.errors import InputError

Values = dict[str, NDArray[Any]]
# What a caller gives for each name: a number, one for each token, or a list of either kind for each prompt.
TokenInputs = Mapping[str, Any] | None


def values_by_row(signature: Signature, given: Mapping[str, Any], counts: Sequence[int]) -> list[Values]:
    """Each row's values, for `counts` new tokens. A row that is given may be padded to the longest."""
    _check_names(signature, given)
    by_row: list[Values] = [{} for _ in counts]
    for name, dtype in signature.token_inputs.items():
        rows = given[name] if isinstance(given[name], Iterable) else ()
        values = [converted(name, row, np.dtype(dtype)) for row in rows]
        fits = len(values) == len(counts) and all(
            row.shape in ((count,), (max(counts),)) for row, count in zip(values, counts, strict=True)
        )
        if not fits:
            raise InputError(f"{name} needs one value for each new token, so rows of {list(counts)} values")
        for own, row, count in zip(by_row, values, counts, strict=True):
            own[name] = row[:count]
    return by_row


def with_token_inputs(prompts: Sequence[Prompt], signature: Signature, given: TokenInputs) -> list[Prompt]:
    """The prompts with their values, which broadcast to [prompts, tokens] as in NumPy, and may be ragged."""
    if not isinstance(given := {} if given is None else given, Mapping):
        raise InputError("token_inputs must be a mapping from names to values")
    _check_names(signature, given, ': pass them as in token_inputs={"NAME": 0}')
    counts = [len(prompt.tokens) for prompt in prompts]
    rows = {name: _broadcast(values, counts) for name, values in given.items()}
    pairs = zip(prompts, values_by_row(signature, rows, counts), strict=True)
    return [replace(prompt, token_inputs=values) for prompt, values in pairs]


def _check_names(signature: Signature, given: Mapping[str, Any], advice: str = "") -> None:
    if given.keys() != signature.token_inputs.keys():
        raise InputError(
            f"this model's token inputs are {', '.join(signature.token_inputs) or 'none'}, and it was given "
            f"{', '.join(map(str, given)) or 'none'}{advice if signature.token_inputs else ''}"
        )


def _broadcast(values: Any, counts: Sequence[int]) -> list[Any]:
    values = values.tolist() if isinstance(values, np.ndarray) else values
    row = values if isinstance(values, Sequence) else [values]
    rows = list(row) if row and all(isinstance(each, Sequence | np.ndarray) for each in row) else [row]
    rows = rows * len(counts) if len(rows) == 1 else rows
    if len(rows) != len(counts):
        return rows
    return [list(own) * count if len(own) == 1 else own for own, count in zip(rows, counts, strict=True)]
