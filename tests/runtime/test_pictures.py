"""Pictures as people have them become the pixels of transformers' processors."""

import struct
import zlib

import numpy as np
import pytest
import transformers
from PIL import Image

import graphbuilder as gb
from graphbuilder.checkpoint.image_processors import read_preprocessing
from graphbuilder.runtime.inputs import images
from graphbuilder.runtime.inputs.images import normalized, open_picture, tiles_of
from tests.support import pictures
from tests.support.pictures import picture, saved, turn

SIZES = [(640, 480), (333, 1001), (30, 22), (1500, 1499), (224, 224), (50, 7)]
PHOTO = picture(42, 30)


def in_rows(processor, pixels, grid):
    """Qwen's patches [patches, channels * frames * size * size] as the picture that they were cut from."""
    (_, rows, columns), size, merge = grid[0], processor.patch_size, processor.merge_size
    parts = pixels.reshape(rows // merge, columns // merge, merge, merge, 3, -1, size, size)[..., 0, :, :]
    return parts.transpose(4, 0, 2, 5, 1, 3, 6).reshape(1, 3, rows * size, columns * size)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        *(
            (kind, {})
            for kind in ("Bit", "CLIP", "Gemma3", "Idefics3", "Llava", "Qwen2VL", "Siglip", "SmolVLM", "ViT")
        ),
        ("Llava", {"do_pad": True}),
        ("Idefics3", {"do_image_splitting": False}),
        ("CLIP", {"size": {"shortest_edge": 100}, "crop_size": {"height": 121, "width": 90}}),
        ("ViT", {"do_normalize": False, "do_rescale": False, "size": {"height": 30, "width": 50}}),
    ],
)
@pytest.mark.slow
def test_pixels_are_those_of_transformers(tmp_path, kind, settings):
    (processor := getattr(transformers, f"{kind}ImageProcessorPil")(**settings)).save_pretrained(tmp_path)
    how = read_preprocessing([tmp_path], "ViT")
    for image in (picture(*size) for size in SIZES):
        ours = normalized([tile for row in tiles_of(image, how) for tile in row], how)
        theirs = processor(image, return_tensors="np")
        pixels = theirs.pixel_values
        pixels = in_rows(processor, pixels, theirs.image_grid_thw) if kind == "Qwen2VL" else pixels
        np.testing.assert_allclose(ours, pixels.reshape(-1, *pixels.shape[-3:]), atol=1e-5)


def turned():
    (exif := Image.Exif())[0x0112] = 6
    return saved(PHOTO.rotate(90, expand=True), "JPEG", exif=exif, quality=100, subsampling=0)


def half_clear():
    alpha = np.broadcast_to(np.where(np.arange(42) < 21, 0, 255), (30, 42)).astype(np.uint8)
    return Image.fromarray(np.dstack([PHOTO, alpha]))


GREY = np.asarray(PHOTO.convert("L"))
ON_WHITE = np.where(np.arange(42)[:, None] < 21, 255, PHOTO)


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        pytest.param(turned(), PHOTO, id="turned by EXIF"),
        pytest.param(saved(PHOTO.convert("CMYK"), "JPEG", quality=100), PHOTO, id="CMYK"),
        pytest.param(saved(PHOTO.quantize(), "GIF"), PHOTO, id="palette"),
        pytest.param(saved(PHOTO.convert("L")), GREY[..., None], id="grey"),
        pytest.param(saved(Image.fromarray(GREY.astype(np.uint16) * 257)), GREY[..., None], id="16-bit"),
        pytest.param(saved(half_clear()), ON_WHITE, id="alpha"),
        pytest.param(saved(half_clear().quantize()), ON_WHITE, id="palette with alpha"),
        pytest.param(saved(PHOTO, "WEBP", lossless=True), PHOTO, id="WebP"),
        pytest.param(pictures.data_url(PHOTO), PHOTO, id="data URL"),
    ],
)
def test_a_photo_is_seen_as_a_viewer_shows_it(file, expected):
    seen = np.asarray(open_picture(file), int)
    assert seen.shape == (30, 42, 3) and abs(seen - np.asarray(expected)).max() <= 4


def png_that_claims(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + (file := saved(PHOTO))[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


@pytest.mark.parametrize(
    ("given", "saying"),
    [
        (png_that_claims(12000, 12000), "from 1 to 134,217,728 pixels"),
        (png_that_claims(1 << 20, 1 << 20), "from 1 to 134,217,728 pixels"),
        (saved(PHOTO, "JPEG")[:700], "damaged"),
        (b"%!PS-Adobe-3.0 EPSF-3.0", "not one of JPEG"),
        (b"", "not one of JPEG"),
        ("https://example.com/cat.png", "no other is fetched"),
        ("data:image/png;base64,A", "not valid base64"),
        (np.zeros((3, 3, 3)), "not ndarray"),
    ],
    ids=range(8),
)
def test_what_is_no_picture_is_refused(given, saying):
    with pytest.raises(gb.Error, match=saying):
        open_picture(given)


def test_a_file_past_the_limit_is_refused(tmp_path):
    with (path := tmp_path / "huge.png").open("wb") as file:
        file.truncate(images.MAX_BYTES + 1)
    with pytest.raises(gb.Error, match="limit of 64 MiB"):
        open_picture(path)


@pytest.mark.parametrize("name", pictures.VISION_LANGUAGE)
def test_thin_pictures_get_an_answer(built, name):
    with gb.load(built(name), threads=1) as model:
        for size in ((1, 1), (22, 3), (3, 22), (4, 2000)):
            assert len(model.complete([turn(picture(*size))], max_new_tokens=2, stop_tokens=[]).tokens) == 2
