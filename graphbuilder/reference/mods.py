"""Evaluates a build's recorded `score_mod` and `mask_mod` with onnx's own NumPy evaluator."""

import base64
from functools import lru_cache
from typing import Any

import numpy as np

from graphbuilder.core.annotations import RecordedMods
from graphbuilder.reference.interface import Array
from graphbuilder.reference.token_inputs import sample_token_input
from graphbuilder.util.errors import DamageError, summary


def apply_mods(mods: RecordedMods, scores: Array, start: int) -> Array:
    """New scores [heads, queries, keys] for the queries from position `start`, with -inf where hidden."""
    head, query, key = np.ogrid[: scores.shape[0], start : start + scores.shape[1], : scores.shape[2]]
    given = {"score": scores.astype(np.float32), "head": head, "query": query, "key": key}
    for name, dtype in mods.token_inputs.items():
        given[name] = sample_token_input(dtype, max(key.size, start + query.size))

    def evaluated(recorded: str) -> Array:
        try:
            with np.errstate(all="ignore"):
                return np.asarray(
                    _evaluator(recorded).run(None, {name: x[None] for name, x in given.items()})[0][0]
                )
        except Exception as error:  # each op of the evaluator raises what NumPy does
            raise DamageError(
                f"cannot evaluate the build's score_mod or mask_mod: {summary(error)}"
            ) from None

    changed = evaluated(mods.score_mod).astype(scores.dtype) if mods.score_mod else scores
    return np.where(evaluated(mods.mask_mod), changed, -np.inf) if mods.mask_mod else changed


@lru_cache(maxsize=2)
def _evaluator(recorded: str) -> Any:
    from onnx.reference import ReferenceEvaluator

    return ReferenceEvaluator(base64.b64decode(recorded))
