"""Pictures through the openai client."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

import graphbuilder as gb
from tests.support import pictures, tiny
from tests.support.pictures import data_url, picture, turn
from tests.support.servers import serving

PICTURES = [picture(70, 30, seed) for seed in range(3)]
QUESTION = tiny.words(range(5, 45))


@pytest.fixture(scope="module")
def client(built):
    with serving(built("idefics3")) as client:
        yield client


def ask(client, *urls):
    content = [
        *({"type": "image_url", "image_url": {"url": url}} for url in urls),
        {"type": "text", "text": QUESTION},
    ]
    return client.chat.completions.create(
        model="m", messages=[{"role": "user", "content": content}], max_tokens=6, temperature=0
    )


def expected(checkpoint, *shown):
    processor = pictures.processor("idefics3")
    prompt, tokens, _ = pictures.answer(checkpoint("idefics3")[1], processor, [turn(*shown, QUESTION)], 6)
    return len(prompt), processor.decode(tokens, skip_special_tokens=True).split()


def test_clients_whose_prompts_differ_only_in_their_pictures(client, checkpoint):
    shown = [[image] for image in PICTURES] * 2 + [PICTURES[:2], PICTURES[1::-1]]
    with ThreadPoolExecutor(4) as threads:
        replies = list(threads.map(lambda images: ask(client, *map(data_url, images)), shown))
    for images, reply in zip(shown, replies, strict=True):
        assert (reply.usage.prompt_tokens, reply.choices[0].message.content.split()) == expected(
            checkpoint, *images
        )
    assert ask(client, data_url(PICTURES[0])).usage.prompt_tokens_details.cached_tokens > 0
    assert ask(client, data_url(picture(70, 30, 9))).usage.prompt_tokens_details.cached_tokens == 0


def test_responses(client, checkpoint):
    content = [
        {"type": "input_image", "image_url": data_url(PICTURES[0])},
        {"type": "input_text", "text": QUESTION},
    ]
    reply = client.responses.create(
        model="m", input=[{"role": "user", "content": content}], max_output_tokens=6, temperature=0
    )
    assert reply.output_text.split() == expected(checkpoint, PICTURES[0])[1]


def test_only_data_urls_are_opened(client, tmp_path):
    PICTURES[0].save(path := tmp_path / "secret.png")
    for url in (str(path), path.as_uri(), f"{client.base_url}models", "data:image/png;base64,AAAA"):
        with pytest.raises(openai.BadRequestError, match="image"):
            ask(client, url)
    assert ask(client, data_url(picture(1, 1))).choices


def test_an_image_encoder_embeds(built):
    with serving(built("siglip"), strict=False) as client, gb.load(built("siglip"), threads=1) as model:
        reply = client.embeddings.create(model="m", input=list(map(data_url, PICTURES)))
        np.testing.assert_allclose([each.embedding for each in reply.data], model.embed(PICTURES), atol=1e-5)
        for call in (lambda: client.embeddings.create(model="m", input="a cat"), lambda: ask(client)):
            with pytest.raises(openai.BadRequestError):
                call()
