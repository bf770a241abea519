"""Opens pictures, and turns them into a model's pixels as its checkpoint's processor would."""

import base64
import binascii
import io
import math
import re
import warnings
from collections.abc import Sequence
from os import PathLike
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from graphbuilder.core.weights import Floats
from graphbuilder.specs.images import MAX_RESIZED_SIDE, Preprocessing
from graphbuilder.util.errors import InputError, summary

# A path, a `data:` URL, a file's bytes, or an open image.
Picture = str | PathLike[str] | bytes | Image.Image
# [height, width, 3]
Pixels = NDArray[np.uint8]
MAX_BYTES, MAX_PIXELS, MAX_RESIZED_PIXELS, MAX_IMAGES = 1 << 26, 1 << 27, 1 << 25, 64
# Pillow would hand some others to other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM")
_LONGEST_TILED_EDGE = 4096


def open_picture(picture: Picture) -> Image.Image:
    """The picture as a viewer shows it: upright, in RGB, and on white where it is transparent."""
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = (
                picture
                if isinstance(picture, Image.Image)
                else Image.open(io.BytesIO(_bytes_of(picture)), formats=_FORMATS)
            )
        if not 0 < image.width * image.height <= MAX_PIXELS:
            raise Image.DecompressionBombError
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I"):
            image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise InputError(f"an image must have from 1 to {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise InputError(f"the image is not one of {', '.join(_FORMATS)}") from None
    except (OSError, ValueError, SyntaxError) as error:
        raise InputError(f"the image is damaged: {summary(error)}") from None


def bytes_of_url(url: str) -> bytes:
    if not (start := re.match(r"data:[^,]*;base64,", url, re.IGNORECASE)):
        raise InputError("an image's URL must be a data: URL in base64, since no other is fetched")
    try:
        return base64.b64decode(url[start.end() :])
    except (binascii.Error, ValueError):
        raise InputError("an image's data: URL is not valid base64") from None


def _bytes_of(picture: object) -> bytes:
    if isinstance(picture, str) and re.match(r"data:|https?://", picture, re.IGNORECASE):
        picture = bytes_of_url(picture)
    if isinstance(picture, str | PathLike):
        try:
            with Path(picture).open("rb") as file:
                picture = file.read(MAX_BYTES + 1)
        except OSError as error:
            raise InputError(f"cannot read the image {str(picture)!r:.200}: {error.strerror}") from None
    if not isinstance(picture, bytes):
        raise InputError(f"an image is a path, bytes or a PIL image, not {type(picture).__name__}")
    if len(picture) > MAX_BYTES:
        raise InputError(f"the image is past the limit of {MAX_BYTES >> 20} MiB")
    return picture


def tiles_of(image: Image.Image, how: Preprocessing) -> list[list[Pixels]]:
    """What the tower sees of an image: any rows of tiles, and last a row with the whole of it."""
    if how.pads_to_square:
        side, colour = max(image.size), tuple(int(255 * each) for each in how.mean)
        _check_size(side, side, MAX_PIXELS)
        square = Image.new("RGB", (side, side), colour)
        square.paste(image, ((side - image.width) // 2, (side - image.height) // 2))
        image = square
    if how.tile:
        return _split(image, how, how.tile)
    image = _resized(image, _target(image.height, image.width, how), how)
    if how.crop:
        top, left = (image.height - how.crop[0]) // 2, (image.width - how.crop[1]) // 2
        image = image.crop((left, top, left + how.crop[1], top + how.crop[0]))
    return [[np.asarray(image)]]


def normalized(tiles: Sequence[Pixels], how: Preprocessing) -> Floats:
    """Tiles of one size as a tower's input [tiles, 3, height, width]."""
    values = ((np.arange(256) * how.scale - np.array(how.mean)[:, None]) / np.array(how.std)[:, None]).astype(
        np.float32
    )
    return np.array([[values[channel].take(tile[..., channel]) for channel in range(3)] for tile in tiles])


def _target(height: int, width: int, how: Preprocessing) -> Sequence[int]:
    if how.size:
        return how.size
    if how.shortest_edge:
        return [how.shortest_edge * side // min(height, width) for side in (height, width)]
    assert how.multiple and how.pixels
    sides, (least, most) = np.array([height, width]), how.pixels
    counts = (sides / how.multiple).round()
    if (area := counts.prod() * how.multiple**2) > most:
        counts = np.floor(sides / math.sqrt(height * width / most) / how.multiple)
    elif area < least:
        counts = np.ceil(sides * math.sqrt(least / (height * width)) / how.multiple)
    return [max(int(count), 1) * how.multiple for count in counts]


def _split(image: Image.Image, how: Preprocessing, tile: int) -> list[list[Pixels]]:
    def with_longest(edge: int, size: Sequence[int]) -> list[int]:
        ratio = size[1] / size[0]
        return [int(edge / ratio), edge] if ratio >= 1 else [edge, int(edge * ratio)]

    size = with_longest(how.longest_edge or tile, (image.height, image.width))
    # Idefics3 makes the shorter side even.
    size[image.width < image.height] += size[image.width < image.height] % 2
    size = [max(side, 1) for side in size]
    size = with_longest(_LONGEST_TILED_EDGE, size) if max(size) > _LONGEST_TILED_EDGE else size
    image, rows = _resized(image, [max(side, 1) for side in size], how), []
    if how.splits:
        size = with_longest(math.ceil(max(image.size) / tile) * tile, (image.height, image.width))
        image = _resized(image, [max(math.ceil(side / tile), 1) * tile for side in size], how)
        strips = np.split(np.asarray(image), image.height // tile) if max(image.size) > tile else []
        rows = [np.split(strip, image.width // tile, axis=1) for strip in strips]
    return [*rows, [np.asarray(_resized(image, (tile, tile), how))]]


def _resized(image: Image.Image, size: Sequence[int], how: Preprocessing) -> Image.Image:
    _check_size(size[0], size[1], MAX_RESIZED_PIXELS)
    return image.resize((size[1], size[0]), how.resample)


def _check_size(height: int, width: int, most: int) -> None:
    if height * width > most or max(height, width) > MAX_RESIZED_SIDE:
        raise InputError(f"the image is too thin: this model would make it {width:,} x {height:,} pixels")
