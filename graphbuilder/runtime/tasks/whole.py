"""`Model.run` and `Model.encode`: whole arrays by name, through a fresh state."""

from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import ArrayLike, NDArray

from graphbuilder.core.signature import Role, Task
from graphbuilder.runtime.execution.executor import Executor
from graphbuilder.runtime.feeders.hidden_states import EncoderFeeder
from graphbuilder.runtime.feeders.logits import TokenFeeder
from graphbuilder.runtime.feeders.vectors import TensorFeeder
from graphbuilder.runtime.inputs.arrays import token_rows, unpadded_rows
from graphbuilder.runtime.tasks.function import Arrays, run_function
from graphbuilder.util.errors import InputError


def run_graph(executor: Executor, inputs: Mapping[str, ArrayLike], all_positions: bool = False) -> Arrays:
    """A graph's outputs, after running any graph that makes its context."""
    if not isinstance(inputs, Mapping):
        raise InputError("a model takes its inputs by name, as in model.run({'x': x})")
    signature, given = executor.signature, dict[str, Any](inputs)
    own = list(signature.token_inputs)
    if signature.task == Task.FUNCTION:
        return run_function(executor, inputs)
    if signature.task == Task.TENSORS:
        _check_names(given, ["x"], ["lengths", "mask", "head_mask", "context", "context_lengths", *own])
        layer = TensorFeeder(executor, given.pop("context", None), given.pop("context_lengths", None))
        result = layer.feed(layer.new_cache(), **given)
        return dict(
            zip(("y", "probabilities"), result if isinstance(result, tuple) else [result], strict=False)
        )
    if signature.is_conditioned:
        _check_names(
            given, ["decoder_input_ids"], [*executor.source_of(Role.CONTEXT)[0].graph.inputs, "lengths"]
        )
        ids = unpadded_rows({"decoder_input_ids": given.pop("decoder_input_ids")}, "decoder_input_ids")
        decoder = TokenFeeder(executor, make_context(executor, given), given.get("lengths"))
        return decoder.outputs(
            decoder.new_cache(), token_rows(ids, signature.input_vocabulary), all_positions, {}
        )
    _check_names(given, ["input_ids"], ["lengths", *["token_type_ids"] * bool(signature.encoding), *own])
    ids, values = unpadded_rows(given, "input_ids"), {name: given[name] for name in own if name in given}
    if signature.encoding is None:
        decoder = TokenFeeder(executor)
        return decoder.outputs(
            decoder.new_cache(), token_rows(ids, executor.signature.input_vocabulary), all_positions, values
        )
    encoder = EncoderFeeder(executor)
    types = unpadded_rows(given, "token_type_ids") if "token_type_ids" in given else None
    states, logits = encoder.encode(encoder.new_cache(), ids, types, values)
    classified = logits if signature.encoding.classifier.over == "each" else logits[:, 0]
    return {"last_hidden_state": states} | ({"logits": classified} if logits.size else {})


def make_context(executor: Executor, inputs: Mapping[str, ArrayLike]) -> NDArray[Any]:
    """A graph's context [batch, tokens, width], from the inputs of the graph that makes it."""
    upstream, output = executor.source_of(Role.CONTEXT)
    return run_graph(upstream, inputs)[output]


def _check_names(given: Mapping[str, Any], required: Sequence[str], optional: Sequence[str]) -> None:
    if set(required) - given.keys() or given.keys() - {*required, *optional}:
        raise InputError(
            f"the input must have {' and '.join(map(repr, required))}, and may have "
            f"{', '.join(optional) or 'no more'}; it has {', '.join(map(str, given)) or 'nothing'}"
        )
