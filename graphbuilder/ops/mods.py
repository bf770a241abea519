"""Programmable scores and masks: a user's functions of the score, the head and the two positions."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass

from graphbuilder.core.dims import Shape, broadcast
from graphbuilder.core.dtypes import BOOL, FLOAT32, DType
from graphbuilder.core.target import Capability
from graphbuilder.ops.arithmetic import exp
from graphbuilder.ops.magnitudes import may_overflow_int32
from graphbuilder.ops.shapes import arange, expand, unsqueeze
from graphbuilder.ops.token_inputs import TokenInput
from graphbuilder.tracing.graph import current_graph
from graphbuilder.tracing.model_scope import MaskMod, ScoreMod
from graphbuilder.tracing.tensor import Tensor
from graphbuilder.util.errors import GraphError


@dataclass(frozen=True)
class Mods:
    """A score_mod, a mask_mod and sinks. `first_head` is the model's number for this rank's first head."""

    score_mod: ScoreMod | None = None
    mask_mod: MaskMod | None = None
    first_head: int = 0

    def __bool__(self) -> bool:
        return self.score_mod is not None or self.mask_mod is not None

    def heads(self, scores: Tensor) -> Tensor:
        return unsqueeze(arange(scores.shape[1]) + self.first_head, 0, 2, 3)

    def scores(self, scores: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        if self.score_mod is None:
            return scores
        result = _called("score_mod", self.score_mod, (scores, head, query, key), FLOAT32, scores.shape)
        return expand(result, scores.shape)

    def narrowed(self, visible: Tensor, shape: Shape, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        """What both `visible` and the mask_mod show. `shape` is that of the scores."""
        if self.mask_mod is None:
            return visible
        return visible & _called("mask_mod", self.mask_mod, (head, query, key), BOOL, shape)


def in_turn(*mods: ScoreMod | None) -> ScoreMod | None:
    """One score_mod that applies each of these."""
    given = [Mods(mod) for mod in mods if mod is not None]

    def combined(score: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        for mod in given:
            score = mod.scores(score, head, query, key)
        return score

    return combined if given else None


def both(first: MaskMod | None, second: MaskMod | None) -> MaskMod | None:
    if first is None or second is None:
        return first or second
    return lambda *places: (
        _with_token_inputs("mask_mod", first, places) & _with_token_inputs("mask_mod", second, places)
    )


def share_beside_sinks(log_sum: Tensor, sinks: Tensor) -> Tensor:
    """The part of the softmax that the keys keep, when each head's sink takes part as one more score."""
    return 1 / (1 + exp(unsqueeze(sinks, 1, 2) - log_sum))


def _with_token_inputs(name: str, mod: Callable[..., Tensor], arguments: tuple[Tensor, ...]) -> Tensor:
    """Calls a mod with the token inputs that its later parameters name."""
    graph, signature = current_graph(), inspect.signature(mod)
    later = list(signature.parameters)[len(arguments) :]
    named = {key: TokenInput(key, table) for key, table in graph.model.token_inputs.items() if key in later}
    try:
        signature.bind(*arguments, **named)
    except TypeError as error:
        usual = ", ".join(("score", "head", "query", "key")[-len(arguments) :])
        known = ", ".join(graph.model.token_inputs) or "none"
        raise GraphError(
            f"the {name} must take ({usual}), and then only token_inputs, which are {known}: {error}"
        ) from None
    return mod(*arguments, **named)


def _called(
    name: str, mod: Callable[..., Tensor], arguments: tuple[Tensor, ...], dtype: DType, shape: Shape
) -> Tensor:
    graph = current_graph()
    if not callable(mod):
        graph.refuse(name, f"it must be a function, not a {type(mod).__name__}")
    # Its constants are float32, like the score, whatever the model's dtype.
    usual, graph.dtype = graph.dtype, FLOAT32
    try:
        with graph.scope(graph.place if graph.place.endswith(name) else f"{graph.place}/{name}".lstrip("/")):
            result = _with_token_inputs(name, mod, arguments)
    finally:
        graph.dtype = usual
    if not isinstance(result, Tensor) or result.dtype != dtype or broadcast(result.shape, shape) != shape:
        graph.refuse(name, f"it must return a {dtype} tensor that broadcasts to the scores", result)
    if not graph.target.has(Capability.INT64) and may_overflow_int32(result, arguments):
        raise GraphError(
            f"the {name}'s integers can pass 2**31, and {graph.target.name} has no wider ones; "
            "lower --max-length, or use --target cpu"
        )
    return unsqueeze(result, *range(len(shape) - result.rank)) if result.rank < len(shape) else result
