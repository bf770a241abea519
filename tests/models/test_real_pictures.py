"""Real models that read pictures, against transformers."""

import shutil

import pytest
import torch
import transformers

import graphbuilder as gb
from tests.support import pictures, tiny
from tests.support.commands import succeeds
from tests.support.files import download
from tests.support.pictures import data_url, picture, sign, turn
from tests.support.servers import serving

pytestmark = pytest.mark.download
QUESTION, NEW_TOKENS = "Describe this picture.", 12


@pytest.fixture
def folder(tmp_path):
    """Removed at once, since each build is half a gigabyte."""
    yield tmp_path / "out"
    shutil.rmtree(tmp_path)


def greedy_text(source, *shown):
    processor = transformers.AutoProcessor.from_pretrained(source)
    oracle = transformers.AutoModelForImageTextToText.from_pretrained(source, dtype=torch.float32)
    _, tokens, _ = pictures.answer(oracle, processor, [turn(*shown, QUESTION)], NEW_TOKENS)
    return processor.decode(tokens, skip_special_tokens=True).strip()


@pytest.mark.full
def test_smolvlm(folder):
    source, image = pictures.smolvlm_with_few_tiles(folder.with_name("source")), sign("EXIT", 500, 200)
    with gb.load(gb.build(source, folder), threads=1) as model:
        text = model.generate([turn(image, QUESTION)], max_new_tokens=NEW_TOKENS)
    assert text.strip() == greedy_text(source, image)


@pytest.mark.full
@pytest.mark.parametrize(
    ("shown", "tp"), [([sign("OPEN", 300, 1300)], 1), ([picture(640, 150), sign("42", 90, 20)], 3)]
)
def test_smolvlm_as_published_through_each_interface(folder, shown, tp):
    expected, flags = greedy_text(download(pictures.SMOLVLM), *shown), []
    with gb.load(gb.build(pictures.SMOLVLM, folder, tp=tp)) as model:
        assert model.generate([turn(*shown, QUESTION)], max_new_tokens=NEW_TOKENS).strip() == expected
    for index, image in enumerate(shown):
        image.save(path := folder.with_name(f"{index}.png"))
        flags += ["--image", path]
    assert (
        succeeds("run", folder, *flags, "--prompt", QUESTION, "--max-new-tokens", NEW_TOKENS).strip()
        == expected
    )
    parts = [{"type": "image_url", "image_url": {"url": data_url(image)}} for image in shown]
    messages = [{"role": "user", "content": [*parts, {"type": "text", "text": QUESTION}]}]
    with serving(folder) as client:
        reply = client.chat.completions.create(
            model="m", messages=messages, max_tokens=NEW_TOKENS, temperature=0
        )
    assert reply.choices[0].message.content.strip() == expected


@pytest.mark.parametrize(
    ("name", "auto_class", "output"),
    [
        ("facebook/dinov2-small", transformers.AutoModel, "last_hidden_state"),
        ("google/vit-base-patch16-224", transformers.AutoModelForImageClassification, "logits"),
    ],
)
def test_image_encoders(folder, name, auto_class, output):
    shown = [sign("STOP", 640, 480), picture(300, 500)]
    inputs = transformers.AutoImageProcessor.from_pretrained(download(name))(shown, return_tensors="pt")
    with torch.no_grad():
        theirs = auto_class.from_pretrained(download(name))(**inputs)
    with gb.load(gb.build(name, folder), threads=1) as model:
        ours = model.run({"pixel_values": inputs.pixel_values.numpy()})
        assert abs(ours[output] - theirs[output].numpy()).max() < 5e-4
        if model.labels:
            shares = [max(each.values()) for each in model.classify(shown)]
            assert shares == pytest.approx(theirs.logits.softmax(1).amax(1).tolist(), abs=5e-4)
        else:
            assert tiny.relative_error(model.embed(shown), theirs.pooler_output.numpy()) < 5e-4
