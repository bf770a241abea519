"""The calls that users make on a loaded build, which take other paths than feeding every position does."""

import math
from itertools import pairwise
from typing import Any

import numpy as np

from graphbuilder.core.signature import Task
from graphbuilder.core.source import Penalties
from graphbuilder.reference.interface import Array, ReferenceInput
from graphbuilder.reference.pooling import embedding
from graphbuilder.runtime.engine.engine import Engine
from graphbuilder.runtime.engine.sampling_params import SamplingParams
from graphbuilder.runtime.model import Model
from graphbuilder.runtime.tasks.conditioned import ConditionedSequence, generation_task
from graphbuilder.specs.models import Encoding
from graphbuilder.text.pair_tokenizer import PairTokenizer
from graphbuilder.text.prompts import Prompt
from graphbuilder.text.tokenizer import tokenizer_from
from graphbuilder.util.errors import InputError
from graphbuilder.verification.checks.definition import Finding, check
from graphbuilder.verification.context import VerifyContext
from graphbuilder.verification.instruments.samples import BATCH_ROWS, ODD_TEXT, encoder_sources
from graphbuilder.verification.report import StepError, relative_error
from graphbuilder.verification.under_test.base import CannotRunError, Mode

_NEW_TOKENS = 3


def _is_our_decoder(context: VerifyContext) -> bool:
    return context.is_build and context.signature.task == Task.GENERATE


def _is_our_encoder(context: VerifyContext) -> bool:
    return context.is_build and context.signature.task == Task.EMBED and bool(context.source_info.encoding)


def _embeds(context: VerifyContext) -> bool:
    return _is_our_encoder(context) and bool(context.source_info.text_files)


@check("last token", applies=_is_our_decoder)
def last_token(context: VerifyContext) -> Finding:
    """`feed` as generation calls it, when the graph picks out each row's last token before the head."""
    row, is_whole = context.sample.short, context.traits.gives_every_position
    every = (context.whole if is_whole else context.feed(row, range(len(row) + 1))).outputs
    sample, model = row.tolist(), _loaded(context)
    prompts = np.linspace(1, len(sample) // 2 + 1, BATCH_ROWS).astype(int)
    # Each row's length at first, and after a prompt, a chunk and a token.
    ends = np.cumsum([0 * prompts, prompts, prompts[::-1] // 3, [1] * BATCH_ROWS], axis=0).clip(
        max=len(sample)
    )
    token_inputs, contexts = context.layer_inputs.token_inputs, context.layer_inputs.context_for
    state, logits = (
        model.start(**contexts(BATCH_ROWS)),
        [model.start(**contexts(1)).feed([sample], **token_inputs([(0, len(sample))]))],
    )
    for span in pairwise(ends):
        cuts = list(zip(*span, strict=True))
        logits.append(state.feed([sample[start:stop] for start, stop in cuts], **token_inputs(cuts)))
    positions, (ties,) = np.append(len(sample), ends[1:]) - 1, context.near_ties([context.sample.short])
    error = relative_error(
        np.concatenate(logits), every[positions], None, None if ties is None else ties[positions]
    )
    detail = "each row's last logits alone, against those of every position"
    return Finding(error, context.self_tolerance, detail, StepError(None, None, "last token", error))


@check(
    "generation", applies=lambda context: _is_our_decoder(context) and not context.signature.is_conditioned
)
def generation(context: VerifyContext) -> Finding:
    """Checks that each greedy token is the likeliest in the logits of every position, or ties with it."""
    model, other = _loaded(context), context.sample.other
    if not (count := min(_NEW_TOKENS, len(other) - 1)):
        raise CannotRunError("the context has no room for an answer")
    prompts = [
        np.roll(other, 3 * row)[: min(row + 1, len(other) - count)].tolist() for row in range(BATCH_ROWS)
    ]
    constant = dict.fromkeys(context.signature.token_inputs, 1)
    answers = model.generate_tokens(
        prompts, max_new_tokens=count, stop_tokens=(), token_inputs=constant, **Penalties().model_dump()
    )
    rows = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]
    values = {name: [[value] * len(row) for row in rows] for name, value in constant.items()}
    every, shortfalls = model.start().feed(rows, all_positions=True, **values), [0.0]
    for row, ties in enumerate(context.near_ties(list(map(np.array, rows)))):
        for position, token in enumerate(answers[row], len(prompts[row]) - 1):
            if ties is None or not ties[position]:
                shortfalls.append(_shortfall(every[row, position], token))
    detail = f"{count} greedy tokens for each of {BATCH_ROWS} prompts, against the logits of every position"
    return Finding(max(shortfalls), context.self_tolerance, detail)


@check("generation", applies=lambda context: context.signature.is_conditioned)
def generation_from_context(context: VerifyContext) -> Finding:
    """Checks greedy tokens through all of a build's graphs, for sources of different lengths in one batch."""
    build, signature = context.build, context.signature
    assert signature.start_token is not None
    if (count := min(_NEW_TOKENS, signature.max_length - 1)) < 1:
        raise CannotRunError("the context has no room for an answer")
    executor, (name, sources) = build.whole_model(), encoder_sources(signature, context.sample)
    params = SamplingParams.of({"max_new_tokens": count, "stop_tokens": (), **Penalties().model_dump()})
    start, shortfalls = [signature.start_token], list[float]()
    sequences = [
        ConditionedSequence(*each, build.manifest, Prompt(start), params, i) for i, each in enumerate(sources)
    ]
    for (source, _), answer in zip(
        sources, Engine(generation_task(executor)).results(sequences), strict=True
    ):
        inputs = {name: [source], "decoder_input_ids": [start + answer.tokens]}
        shortfalls += map(
            _shortfall, Model(executor).run(inputs, all_positions=True)["logits"][0], answer.tokens
        )
    detail = f"{count} greedy tokens for each of {len(sources)} sources, against the logits of every position"
    return Finding(max(shortfalls), context.self_tolerance, detail)


@check(
    "prompt settings",
    applies=lambda context: context.signature.is_conditioned and context.source_info.has_weights,
)
def prompt_settings(context: VerifyContext) -> Finding:
    ours, theirs = context.signature, context.on_first_process(lambda: context.source.signature)
    if (ours.start_token, ours.speech) != (theirs.start_token, theirs.speech):
        return Finding(
            math.inf, 0, "its start token, or its languages or suppressed tokens, are not the source's"
        )
    return Finding(0, 0, "the tokens that start and steer an answer are the source's")


@check(
    "embeddings",
    applies=lambda context: context.signature.embedding_size and not context.source_info.is_opaque,
)
def embeddings(context: VerifyContext) -> Finding:
    """Every other token is given as the reference's embedding of it."""
    expectation, ids = context.expectation, context.sample.short.copy()
    ids[::2], vectors = -1, expectation.expected.inside[None, "inputs_embeds"][::2]
    values = context.layer_inputs.token_inputs([(0, len(ids))])
    logits = (
        _loaded(context).start().feed([ids.tolist()], inputs_embeds=[vectors], all_positions=True, **values)
    )
    error = relative_error(logits[0], expectation.expected.outputs, None, expectation.near_ties)
    return Finding(error, expectation.tolerance, "embeddings in place of tokens, against the reference")


@check(
    "hidden states",
    applies=lambda context: context.signature.state_size and not context.source_info.is_opaque,
)
def hidden_states(context: VerifyContext) -> Finding:
    expectation, ids = context.expectation, context.sample.short.tolist()
    values, step = context.layer_inputs.token_inputs([(0, len(ids))]), (None, "hidden states")
    states = _loaded(context).start().feed([ids], all_positions=True, hidden_states=True, **values)
    error = relative_error(states[0], expectation.expected.inside[step], None, expectation.near_ties)
    return Finding(error, expectation.step_tolerances[step], "those of every position, against the reference")


@check("text settings", applies=_is_our_encoder)
def text_settings(context: VerifyContext) -> Finding:
    ours = dict(context.signature.encoding or {})
    for name, theirs in _encoding(context):
        if ours[name] != theirs:
            return Finding(
                math.inf, 0, f"its {name} is {ours[name]!r:.80}, and the source's is {theirs!r:.80}"
            )
    return Finding(0, 0, "its pooling, normalisation, prompt and length are the source's")


@check("embed", applies=_embeds)
def embed(context: VerifyContext) -> Finding:
    texts = _texts(context)
    outputs, values = _reference_outputs(context, [(text,) for text in texts])
    states = [each[:, : context.signature.width] for each in outputs]
    expected = context.on_first_process(
        lambda: [embedding(_encoding(context), context.source.dense_weights, each) for each in states]
    )
    error = relative_error(_loaded(context).embed(texts, token_inputs=values), expected)
    return Finding(
        error, context.self_tolerance, f"{len(texts)} texts against the reference, pooled as the source says"
    )


@check(
    "rerank",
    applies=lambda context: (
        _embeds(context) and _encoding(context).labels == 1 and not _encoding(context).classifier.names
    ),
)
def rerank(context: VerifyContext) -> Finding:
    query, *texts = _texts(context)
    outputs, values = _reference_outputs(context, [(query, text) for text in texts])
    scale = max(float(np.abs(each).max()) for each in outputs)
    scores = _loaded(context).rerank(query, texts, token_inputs=values)
    error = relative_error(scores, [each[0, -1] for each in outputs], scale)
    return Finding(error, context.self_tolerance, f"{len(texts)} pairs against the reference")


def _shortfall(logits: Array, token: int) -> float:
    """How far a token's logit is below the largest. Each of the two may be off by the tolerance."""
    return relative_error(logits[token], logits.max(), 2 * float(np.abs(logits).max()))


def _loaded(context: VerifyContext) -> Model:
    return Model(context.build.executor(Mode.EXACT))


def _encoding(context: VerifyContext) -> Encoding:
    assert context.source_info.encoding is not None
    return context.source_info.encoding


def _texts(context: VerifyContext) -> list[str]:
    """Texts of many lengths, in words that the tokenizer knows."""
    try:
        tokenizer = tokenizer_from(context.text_files)
    except InputError:
        raise CannotRunError("the source's tokenizer cannot be read") from None
    parts = [
        *(context.sample.long[3 * row :][: 2 * row + 2] for row in range(BATCH_ROWS)),
        context.sample.short,
    ]
    return [ODD_TEXT, *filter(None, map(tokenizer.decode, parts))]


def _reference_outputs(
    context: VerifyContext, texts: list[tuple[str, ...]]
) -> tuple[list[Array], dict[str, Any]]:
    """The reference's outputs for each text or pair, as the source tokenizes it, and their token inputs."""
    encoding, mods = _encoding(context), context.traits.mods
    tokenizer = PairTokenizer(context.text_files, encoding, context.signature.max_length)
    encoded = [tokenizer.encode(*each) for each in texts]
    if not all(ids and max(ids) < encoding.vocab_size for ids, _ in encoded):
        raise CannotRunError("the source's tokenizer does not suit its vocabulary")
    inputs = [ReferenceInput(np.array(ids), token_types=np.array(types), mods=mods) for ids, types in encoded]
    values = context.layer_inputs.token_inputs([(0, len(ids)) for ids, _ in encoded])
    return [each.expected.outputs for each in context.expect(inputs)], values
