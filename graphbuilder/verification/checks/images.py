"""Pictures on their way to a model: their pixels, and the places of their tokens in a prompt."""

from dataclasses import replace

import numpy as np
from PIL import Image

from graphbuilder.core.signature import PIXELS, Role
from graphbuilder.core.source import Penalties
from graphbuilder.reference.interface import Array, ReferenceInput
from graphbuilder.runtime.engine.engine import Engine
from graphbuilder.runtime.engine.sampling_params import MAX_LOGPROBS, SamplingParams
from graphbuilder.runtime.engine.scheduler import SchedulerConfig
from graphbuilder.runtime.inputs.image_prompts import count_tokens, with_tiles
from graphbuilder.runtime.inputs.images import Pixels, normalized, tiles_of
from graphbuilder.runtime.tasks.conditioned import generation_task
from graphbuilder.runtime.tasks.whole import run_graph
from graphbuilder.specs.images import ImageInput, Preprocessing
from graphbuilder.text.prompts import Prompt
from graphbuilder.verification.checks.definition import Finding, check
from graphbuilder.verification.context import VerifyContext
from graphbuilder.verification.report import relative_error
from graphbuilder.verification.under_test.base import CannotRunError

_NEW_TOKENS, _TEXT_TOKENS = 3, 5
# Pillow rounds to 8 bits after each resize.
_COLOUR_TOLERANCE = 2.0


def _has_own_settings(context: VerifyContext) -> bool:
    """A tower's are those of its language model."""
    images = context.signature.images
    return (
        context.is_build
        and images is not None
        and (images.token is not None) == context.signature.takes_tokens
    )


@check("preprocessing", applies=_has_own_settings)
def preprocessing(context: VerifyContext) -> Finding:
    """Holds the settings to the source's, and the pixels to a picture whose colours tell their own place."""
    ours, theirs = context.signature.images, context.on_first_process(lambda: context.source.signature.images)
    assert ours is not None
    stated = dict(theirs) | dict(theirs.preprocessing or {}) if theirs else {}
    if wrong := [
        key
        for key, value in (dict(ours) | dict(ours.preprocessing or {})).items()
        if stated.get(key) != value
    ]:
        return Finding(np.inf, 0, f"the build's {wrong[-1]} is not the source's")
    if (how := ours.preprocessing) is None:
        return Finding(0, 0, "the source has no image processor either")
    # Red grows to the right and green downwards, so a view that is centred has 127.5 of each in its middle.
    red, green = np.meshgrid(np.linspace(0, 255, 601), np.linspace(0, 255, 401))
    *rows, (whole,) = tiles_of(
        Image.fromarray(np.dstack([red, green, 0 * red + 40]).round().astype(np.uint8)), how
    )
    views = [whole, np.vstack(list(map(np.hstack, rows)))] if rows else [whole]
    error = max(_colour_error(view, how) for view in views)
    return Finding(error, _COLOUR_TOLERANCE, "the source's settings, and the colours of a known picture")


def _colour_error(view: Pixels, how: Preprocessing) -> float:
    """How far a view of the known picture is off centre, or falls where it should rise."""
    colours = (normalized([view], how)[0].transpose(1, 2, 0) * how.std + how.mean) / how.scale
    height, width, _ = colours.shape
    middle = colours[(height - 1) // 2 : height // 2 + 1, (width - 1) // 2 : width // 2 + 1]
    off_centre = abs(middle.mean(axis=(0, 1)) - [127.5, 127.5, 40]).max() - 255 / min(height, width)
    # A picture that is padded has other colours above and below.
    rising = [colours[height // 2, :, 0], *([] if how.pads_to_square else [colours[:, width // 2, 1]])]
    return float(max(off_centre, *(-np.diff(line).min(initial=0) for line in rising)))


@check("image tokens", applies=lambda context: _has_own_settings(context) and context.signature.takes_tokens)
def image_tokens(context: VerifyContext) -> Finding:
    """Generates from two pictures in short steps, against the reference on the tower's own vectors."""
    images, text = context.signature.images, context.sample.short[:_TEXT_TOKENS].tolist()
    assert images and images.preprocessing and images.token is not None
    if context.source_info.is_opaque:
        raise CannotRunError("a reference of your own takes no pictures")
    text = [0 if token == images.token else token for token in text]
    executor = context.build.whole_model()
    (tower, output), random = executor.source_of(Role.EMBEDDINGS), np.random.default_rng(0)
    _, _, *sides = tower.graph.inputs[PIXELS].shape
    shapes = [
        [
            side if isinstance(side, int) else count * images.stride
            for side, count in zip(sides, grid, strict=True)
        ]
        for grid in ((2, 3), (4, 1))
    ]
    tiles = [random.integers(0, 256, (*shape, 3), np.uint8) for shape in shapes]
    tokens = [
        *text,
        *(token for tile in tiles for token in [images.token] * count_tokens(tile, images) + text),
    ]
    if len(tokens) + _NEW_TOKENS > context.signature.max_length:
        raise CannotRunError("the context has no room for two pictures")
    options = {
        "max_new_tokens": _NEW_TOKENS,
        "stop_tokens": (),
        "logprobs": MAX_LOGPROBS,
        **Penalties().model_dump(),
    }
    task, prompt = generation_task(executor), with_tiles(Prompt(tokens), tiles, images)
    params = SamplingParams.of({**options, "token_inputs": dict.fromkeys(context.signature.token_inputs, 1)})
    # A step this short would end inside the first picture.
    engine = Engine(task, SchedulerConfig(prefill_tokens=max(_TEXT_TOKENS + 2, len(tokens) // 4)))
    (answer,) = engine.results(task.sequences([prompt], params, with_text=False))
    vectors = [
        run_graph(tower, {PIXELS: normalized([tile], images.preprocessing)})[output][0] for tile in tiles
    ]
    given = _for_reference(tokens + answer.tokens[:-1], tiles, vectors, images)
    (expectation,) = context.expect([replace(given, mods=context.traits.mods)])
    logits, errors = expectation.expected.outputs[-_NEW_TOKENS:], []
    for own, expected in zip(answer.logprobs, logits, strict=True):
        listed, logprobs = map(np.array, zip(*own.top.items(), strict=True))
        errors.append(
            relative_error(
                logprobs - logprobs[0], expected[listed] - expected[listed[0]], np.abs(logits).max()
            )
        )
    ties = None if expectation.near_ties is None else expectation.near_ties[-_NEW_TOKENS:]
    error = min(errors) if ties is not None and ties.any() else max(errors)
    return Finding(error, 2 * expectation.tolerance, "an answer after two pictures, against the reference")


def _for_reference(
    tokens: list[int], tiles: list[Pixels], vectors: list[Array], images: ImageInput
) -> ReferenceInput:
    """Walks through the tokens, as transformers defines each model's positions and mask."""
    positions, ahead, embeddings = list[tuple[int, ...]](), list[int](), dict[int, Array]()
    waiting = list(zip(tiles, vectors, strict=True))
    while (place := len(ahead)) < len(tokens):
        start = max(map(max, positions), default=-1) + 1
        if tokens[place] != images.token or not waiting:
            positions.append((start,) * 3)
            ahead.append(0)
            continue
        tile, own = waiting.pop(0)
        embeddings |= dict(enumerate(own, place))
        positions += [
            (start, start + row, start + column)
            for row, column in np.ndindex(*(np.array(tile.shape[:2]) // images.stride))
        ]
        ahead += reversed(range(len(own)))
    return ReferenceInput(
        np.array([0 if place in embeddings else token for place, token in enumerate(tokens)]),
        embeddings=embeddings,
        pair_positions=np.array(positions)[:, list(images.rotary_axes)] if images.rotary_axes else None,
        lookahead=np.array(ahead) if images.is_two_way else None,
    )
