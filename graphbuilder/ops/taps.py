"""Marks the values inside a model of one's own, which `verify` compares with its reference's."""

from dataclasses import replace

from graphbuilder.core.annotations import Tap, layer_number, probed_tokens
from graphbuilder.core.dims import factors
from graphbuilder.core.signature import LOCAL_TOKENS, WANTED_TOKENS, Task
from graphbuilder.ops.checks import graph_of, require
from graphbuilder.tracing.origins import addends, channels_within
from graphbuilder.tracing.tensor import Tensor


def tap(name: str, x: Tensor) -> Tensor:
    """Marks `x` as a step that `verify` compares with the reference's array or submodule of that name.

    Go on with the result, which has the same numbers.
    """
    graph_of("tap", x)
    require("tap", isinstance(name, str) and bool(name), "its first argument is the step's name", x)
    # A later op could otherwise look through it, and leave it out of the graph.
    kept = x if addends(x) else replace(x, origin=None)
    record_step(name, kept, is_marked=True)
    return kept


def record_step(name: str, x: Tensor, *, first_channel: int | None = None, is_marked: bool = False) -> None:
    """Notes a step's result, if the model has no reference of ours.

    A rank's share starts at `first_channel`.
    """
    graph = graph_of("tap", x)
    model, taps = graph.model, graph.facts.taps
    if not (model.records_steps and model.signature and name):
        return
    layer = model.layer if model.layer is not None else layer_number(name)
    if layer is None and is_marked:
        layer = layer_number(graph.place)
    tokens = [] if model.signature.task == Task.FUNCTION else _token_axes(x)
    (whole, start), width = channels_within(x), x.shape[-1] if x.rank else None
    step = Tap(
        value="",
        name=name,
        layer=layer,
        has_batch=model.signature.task != Task.FUNCTION and x.shape[:1] == ("batch",),
        token_axis=tokens[0] if tokens else None,
        tokens=probed_tokens(x.shape[tokens[0]]) if tokens else "step",
        channels=(start, start + width) if whole is not x and isinstance(width, int) else None,
        first_channel=first_channel,
        is_marked=is_marked,
    )
    taps.append((whole.value, step))


def record_layer_output(index: int, x: Tensor) -> None:
    """Notes a layer's result, under the scope that its weights share, such as `model.layers.3`."""
    names = (step.name for _, step in graph_of("tap", x).facts.taps if step.layer == index)
    scopes = (name.partition(f".{index}.")[0] for name in names if f".{index}." in name)
    record_step(f"{next(scopes, 'layers')}.{index}", x)


def _token_axes(x: Tensor) -> list[int]:
    """The axes that run over a row's tokens."""
    own = [(1, [name]) for name in ("seq", LOCAL_TOKENS, WANTED_TOKENS)]
    return [
        axis
        for axis, (number, names) in enumerate(map(factors, x.shape))
        if (number, [name for name in names if name != "batch"]) in own
    ]
