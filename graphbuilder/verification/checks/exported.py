"""The graphs and outputs that only other programs use."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from graphbuilder.core.signature import PIXELS, Role
from graphbuilder.folder.protos import dtype_of, read_model, shape_of
from graphbuilder.reference.encoders import EncoderReference
from graphbuilder.reference.interface import EXACT, Array
from graphbuilder.reference.pooling import embedding
from graphbuilder.runtime.backends import choose_device
from graphbuilder.runtime.backends.cpu import HOST
from graphbuilder.runtime.execution.lone_graph import LoneGraph
from graphbuilder.runtime.execution.sessions import Settings
from graphbuilder.runtime.model import Model
from graphbuilder.runtime.tasks.whole import run_graph
from graphbuilder.verification.checks.definition import Finding, check
from graphbuilder.verification.context import VerifyContext
from graphbuilder.verification.instruments.samples import encoder_sources, pixel_samples
from graphbuilder.verification.report import relative_error
from graphbuilder.verification.under_test.base import Mode
from graphbuilder.verification.under_test.builds import BuildUnderTest
from graphbuilder.verification.under_test.foreign import ForeignGraph

_POOLED, _STATES = "sentence_embedding", ("hidden_states", "last_hidden_state")
_PROMPT, _STEPS = 3, 2


def _comparable_outputs(context: VerifyContext) -> list[str]:
    source = context.source_info
    if context.is_build or not source.has_reference or source.is_opaque:
        return []
    known = _STATES if source.encoding is None else (*_STATES, *[_POOLED] * (not source.encoding.labels))
    return [name for name in context.model.unchecked_outputs() if name in known]


@check("other outputs", applies=_comparable_outputs)
def other_outputs(context: VerifyContext) -> Finding:
    """Another tool's pooled embedding and hidden states, for a row beside a longer one if it takes a mask."""
    graph, encoding, names = context.model, context.source_info.encoding, _comparable_outputs(context)
    assert isinstance(graph, ForeignGraph)
    short, errors = context.sample.short, []
    rows = [short, short[: len(short) // 2 + 1]][
        : 1 + (bool(encoding) and Role.ATTENTION_MASK in graph.inputs)
    ]
    (run := graph.start(Mode.EXACT, len(rows))).feed(rows)
    for index, (row, states) in enumerate(zip(rows, _hidden_states(context, rows), strict=True)):
        for name in names:
            actual, expected = run.outputs[name][index][: len(row)], states
            if encoding and name == _POOLED:
                expected = embedding(encoding, context.source.dense_weights, states)
                actual = run.outputs[name][index][: encoding.truncate_dim]
            errors.append((relative_error(actual, expected), name))
    context.also_compared.update(names)
    error, worst = max(errors)
    return Finding(error, context.self_tolerance, f"{worst}, against the reference")


def _hidden_states(context: VerifyContext, rows: Sequence[Array]) -> list[Array]:
    reference, inputs = context.source.reference, [context.layer_inputs.for_reference(row) for row in rows]
    if not isinstance(reference, EncoderReference):
        return [each.expected.inside[None, "hidden states"] for each in context.expect(inputs)]
    results = replace(reference, gives_states=True).run(context.stored_weights(), inputs, EXACT)
    return [each.outputs[:, : context.signature.width] for each in results]


@check(
    "exported graphs", applies=lambda context: context.model.exported_graphs and not context.signature.images
)
def exported_graphs(context: VerifyContext) -> Finding:
    """An encoder-decoder's two files for another runtime, driven as that does, against the build's own."""
    build, signature = context.build, context.signature
    name, sources = encoder_sources(signature, context.sample)
    source, ids = sources[-1][0][None], context.sample.short[None, : _PROMPT + _STEPS]
    expected = Model(build.whole_model()).run({name: source, "decoder_input_ids": ids}, all_positions=True)
    build.unload()

    encoder, decoder = (_PlainSession(build, file) for file in build.exported_graphs)
    mask = np.ones(source.shape[:2])
    encoded = encoder.run({name: source, "audio_features": source, Role.ATTENTION_MASK: mask})
    known = {"encoder_hidden_states": encoded.get(Role.HIDDEN_STATES, mask), "encoder_attention_mask": mask}
    logits = []
    for step in np.split(ids, range(_PROMPT, ids.shape[1]), axis=1):
        # A cache that a step leaves empty keeps what an earlier one gave.
        known |= {output: values for output, values in encoded.items() if values.size}
        encoded = decoder.run({**known, Role.TOKEN_IDS: step})
        logits.append(encoded[Role.LOGITS])
    context.also_compared.update(build.exported_graphs)
    error = relative_error(np.concatenate(logits, axis=1), expected[Role.LOGITS])
    return Finding(
        error, context.self_tolerance, f"{' and '.join(build.exported_graphs)} against the build's own"
    )


@check("exported graphs", applies=lambda context: context.model.exported_graphs and context.signature.images)
def exported_with_images(context: VerifyContext) -> Finding:
    """A vision-language model's three files for transformers.js, joined as it does, against the build."""
    build, ids = context.build, context.sample.short[: _PROMPT + _STEPS]
    tower, output = (executor := build.whole_model()).source_of(Role.EMBEDDINGS)
    pixels = pixel_samples(tower.graph)[0][PIXELS][:1]
    features = run_graph(tower, {PIXELS: pixels})[output][0]
    own = (
        Model(executor)
        .start()
        .feed([[-1, *ids[1:].tolist()]], inputs_embeds=[features[:1]], all_positions=True)
    )
    build.unload()

    vision, embed, decoder = (_PlainSession(build, file) for file in build.exported_graphs)
    has_tiles = context.signature.images is not None and context.signature.images.style == "tiles"
    theirs = vision.run({PIXELS: pixels[None] if has_tiles else pixels})[output][0]
    vectors, known, logits = embed.run({Role.TOKEN_IDS: ids[None]})[Role.EMBEDDINGS], dict[str, Array](), []
    vectors[0, 0] = theirs[0]
    for first, end in pairwise([0, *range(_PROMPT, len(ids) + 1)]):
        known = decoder.run(
            {**known, Role.EMBEDDINGS: vectors[:, first:end], Role.ATTENTION_MASK: np.ones((1, end))}
        )
        logits.append(known[Role.LOGITS])
    context.also_compared.update(build.exported_graphs)
    error = max(relative_error(theirs, features), relative_error(np.concatenate(logits, axis=1), own))
    return Finding(
        error, context.self_tolerance, f"{', '.join(build.exported_graphs)} against the build's own"
    )


class _PlainSession:
    """One of a build's files, which takes each `past` from the `present` of that name, or else empty."""

    def __init__(self, build: BuildUnderTest, file: str) -> None:
        build.rewrite(model := read_model(build.folder / file), Mode.EXACT)
        self._inputs = list(model.graph.input)
        self._graph = LoneGraph(
            model,
            build.folder / file,
            Settings(choose_device(build.device), passes=HOST.load_passes(build.library), falls_back=True),
        )

    def run(self, known: Mapping[str, Array]) -> dict[str, Array]:
        feeds = {}
        for value in self._inputs:
            name = value.name.replace("past_key_values", "present").replace("past", "present")
            empty = np.zeros([1, *(size if isinstance(size, int) else 0 for size in shape_of(value)[1:])])
            feeds[value.name] = np.asarray(known.get(name, empty), dtype_of(value))
        return self._graph.run(feeds)
