"""`Model.run` of a model of sequences: whole arrays by name, through a fresh state."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from graphbuilder.core.errors import InputError
from graphbuilder.core.signature import SPECTROGRAM, Task
from graphbuilder.runtime.execution.executor import Executor
from graphbuilder.runtime.tasks.encoder_decoder import encoder_states
from graphbuilder.runtime.tasks.function import Arrays
from graphbuilder.runtime.tasks.hidden_states import EncoderFeeder
from graphbuilder.runtime.tasks.inputs import token_rows, unpadded_rows
from graphbuilder.runtime.tasks.logits import TokenFeeder
from graphbuilder.runtime.tasks.tensors import TensorFeeder


def run_whole(executor: Executor, inputs: Mapping[str, ArrayLike], all_positions: bool) -> Arrays:
    signature, given = executor.signature, dict[str, Any](inputs)
    own = list(signature.token_inputs)
    if signature.task == Task.TENSORS:
        _check_names(given, ["x"], ["lengths", "mask", "head_mask", "context", "context_lengths", *own])
        layer = TensorFeeder(executor, given.pop("context", None), given.pop("context_lengths", None))
        result = layer.feed(layer.new_cache(), **given)
        return dict(
            zip(("y", "probabilities"), result if isinstance(result, tuple) else [result], strict=False)
        )
    if signature.has_encoder:
        return _run_both_halves(executor, given, all_positions)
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


def _run_both_halves(executor: Executor, given: Mapping[str, Any], all_positions: bool) -> Arrays:
    if executor.signature.speech:
        _check_names(given, [SPECTROGRAM, "decoder_input_ids"], [])
        source, lengths = given[SPECTROGRAM], None
    else:
        _check_names(given, ["input_ids", "decoder_input_ids"], ["lengths"])
        source = unpadded_rows(given, "input_ids")
        lengths = np.array(list(map(len, source)))
    decoder = TokenFeeder(executor, encoder_states(executor, source), lengths)
    ids = unpadded_rows({"decoder_input_ids": given["decoder_input_ids"]}, "decoder_input_ids")
    return decoder.outputs(
        decoder.new_cache(), token_rows(ids, executor.signature.input_vocabulary), all_positions, {}
    )


def _check_names(given: Mapping[str, Any], required: Sequence[str], optional: Sequence[str]) -> None:
    if set(required) - given.keys() or given.keys() - {*required, *optional}:
        raise InputError(
            f"the input must have {' and '.join(map(repr, required))}, and may have "
            f"{', '.join(optional) or 'no more'}; it has {', '.join(map(str, given)) or 'nothing'}"
        )
