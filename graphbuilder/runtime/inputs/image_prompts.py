"""Puts a conversation's pictures into its prompt."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from graphbuilder.runtime.inputs.images import MAX_IMAGES, Pixels, open_picture, tiles_of
from graphbuilder.specs.images import ImageInput
from graphbuilder.text.chat import Messages, images_in, is_image
from graphbuilder.text.prompts import Prompt, Tile, encode_prompt
from graphbuilder.text.tokenizer import Tokenizer
from graphbuilder.util.errors import InputError

_AROUND_A_TILE, _BEFORE_THE_WHOLE = "<fake_token_around_image>", "<global-img>"


def encode_with_images(
    tokenizer: Tokenizer, images: ImageInput, messages: Messages, options: Mapping[str, Any], max_length: int
) -> Prompt:
    """A conversation's tokens, and the tiles that some of them stand for."""
    if len(parts := images_in(messages)) > MAX_IMAGES:
        raise InputError(f"a conversation may have up to {MAX_IMAGES} images, and this has {len(parts)}")
    assert images.preprocessing and images.placeholder is not None
    tiles, texts = list[Pixels](), list[str]()
    for part in parts:
        rows = tiles_of(open_picture(_picture_of(part)), images.preprocessing)
        tiles += (tile for row in rows for tile in row)
        texts.append(_text_of(rows, images, tokenizer))
        if (count := sum(count_tokens(tile, images) for tile in tiles)) > max_length:
            raise InputError(
                f"the images take over {count} tokens, and this build holds {max_length} (see --max-length)"
            )

    def expand(rendered: str) -> str:
        first, *rest = (
            rendered.split(tokenizer.special_text(images.placeholder or 0)) if texts else [rendered]
        )
        if len(rest) != len(texts):
            raise InputError(f"the chat template made a place for {len(rest)} of the {len(texts)} images")
        return first + "".join(text + after for text, after in zip(texts, rest, strict=True))

    prompt = encode_prompt(tokenizer, list(map(for_template, messages)), True, options, expand)
    return with_tiles(prompt, tiles, images)


def with_tiles(prompt: Prompt, tiles: Sequence[Pixels], images: ImageInput) -> Prompt:
    """The prompt, whose image tokens stand for these tiles in turn."""
    places, placed = np.flatnonzero(np.array(prompt.tokens) == images.token).tolist(), []
    if tiles and len(places) != sum(count_tokens(tile, images) for tile in tiles):
        raise InputError("the prompt's image tokens do not match its images")
    for tile in tiles:
        count, digest = count_tokens(tile, images), hashlib.sha256(repr(tile.shape).encode() + tile.tobytes())
        placed.append(Tile(range(places[0], places[0] + count), tile, digest.digest()))
        del places[:count]
    return replace(prompt, tiles=placed)


def count_tokens(tile: Pixels, images: ImageInput) -> int:
    return int((tile.shape[0] // images.stride) * (tile.shape[1] // images.stride) + images.has_class_token)


def _picture_of(part: Mapping[str, Any]) -> Any:
    """A part's picture, under any of the keys that transformers and OpenAI have for it."""
    given = next((part[key] for key in ("image", "image_url", "url", "path") if key in part), None)
    return given.get("url") if isinstance(given, Mapping) else given


def for_template(message: Any) -> Any:
    """A message as a processor's template takes it: a list of parts, with no picture in them."""
    content = message.get("content") if isinstance(message, Mapping) else None
    if isinstance(content, str) and message.get("role") != "tool" and not message.get("tool_calls"):
        content = [{"type": "text", "text": content}]
    if not isinstance(content, list):
        return message
    return {**message, "content": [{"type": "image"} if is_image(part) else part for part in content]}


def _text_of(rows: list[list[Pixels]], images: ImageInput, tokenizer: Tokenizer) -> str:
    """What takes the place of one picture's placeholder."""
    token, start, end = (
        tokenizer.special_text(each or 0) for each in (images.token, images.placeholder, images.end)
    )
    if not (token and start):
        raise InputError("this model's tokenizer has no token for an image")
    tokens = token * count_tokens(rows[-1][0], images)
    if images.style != "tiles":
        return f"\n\n{start}{tokens}{end}\n\n" if images.style == "framed" else tokens
    lines = [
        "".join(f"{_AROUND_A_TILE}<row_{row}_col_{column + 1}>{tokens}" for column in range(len(tiles)))
        + "\n"
        for row, tiles in enumerate(rows[:-1], 1)
    ]
    grid = "".join(lines) + "\n" if lines else ""
    return f"{grid}{_AROUND_A_TILE}{_BEFORE_THE_WHOLE}{tokens}{_AROUND_A_TILE}"
