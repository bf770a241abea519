"""`graphbuilder serve`, as the real openai client meets it."""

import json
import re
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openai
import pytest

import graphbuilder as gb
from tests.support import tiny
from tests.support.checkpoints import with_text_files
from tests.support.commands import refuses
from tests.support.servers import raw, serving
from tests.support.tiny import words

LONG = {"max_length": 100_000}
ENDLESS = {"model": "tiny", "prompt": "w8", "max_tokens": 90_000}
OPTIONS = [
    {},
    {"temperature": 0.9, "seed": 1},
    {"temperature": 1.3, "top_p": 0.8, "seed": 2},
    {"frequency_penalty": 1.5},
    {"stop": ["w1"]},
    {"presence_penalty": 2},
    {},
    {},
]


@pytest.fixture(scope="module")
def client(talker):
    with serving(talker("llama", **LONG), "--max-batch", 8, "--max-queue", 1) as opened:
        yield opened


def await_open_requests(client, count):
    deadline = time.monotonic() + 20
    while raw(client, None, "/health", Authorization="")[1]["requests"] != count:
        assert time.monotonic() < deadline
        time.sleep(0.02)


def assert_eight_at_once_get_what_they_get_alone(client, folder):
    prompts = [words([*range(10, 40), *row]) for row in tiny.rows(1, 300, 7, 90, 2, 30, 150, 11)]

    def ask(index):
        request = {"messages": [{"role": "user", "content": prompts[index]}], "max_tokens": 20 + 5 * index}
        reply = client.chat.completions.create(
            model="tiny", stream=index % 2 == 1, **request, **OPTIONS[index]
        )
        return (
            "".join(chunk.choices[0].delta.content for chunk in reply)
            if index % 2
            else reply.choices[0].message.content
        )

    with gb.load(folder, threads=1) as model, ThreadPoolExecutor(8) as pool:
        alone = [model.generate(prompts[i], max_new_tokens=20 + 5 * i, **OPTIONS[i]) for i in range(8)]
        assert list(pool.map(ask, range(8))) == alone


def test_eight_at_once(client, talker):
    assert_eight_at_once_get_what_they_get_alone(client, talker("llama", **LONG))


@pytest.mark.parametrize("flags", [(), ("--launcher", "mpi", "--timeout", 3)], ids=["threads", "mpi"])
@pytest.mark.slow
@pytest.mark.full
def test_two_ranks_outlast_idleness_and_finish_their_work_after_sigterm(talker, flags):
    with serving(folder := talker("gemma3_text", tp=2, **LONG), *flags, strict=False) as client:
        time.sleep(4 * bool(flags))
        assert_eight_at_once_get_what_they_get_alone(client, folder)
        chunks = iter(client.completions.create(model="tiny", prompt="w8", max_tokens=600, stream=True))
        next(chunks)
        client.process.send_signal(signal.SIGTERM)
        assert [*chunks][-1].choices[0].finish_reason == "length"
        assert client.process.wait(30) == 0


def test_the_shapes_of_replies(client, talker):
    assert [model.id for model in client.models.list()] == [client.models.retrieve("tiny").id] == ["tiny"]
    with gb.load(talker("llama", **LONG), threads=1) as model:
        expected = [
            model.complete(prompt, chat=False, max_new_tokens=16, logprobs=2) for prompt in ("w8", "w9 w9")
        ]
        answer = model.complete("w8", max_new_tokens=3, logprobs=2, enable_thinking=False)
    reply = client.completions.create(model="tiny", prompt=[[8], [9, 9]], logprobs=2)
    assert [choice.text for choice in reply.choices] == [each.text for each in expected]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (3, 32, 35)
    logprobs = reply.choices[1].logprobs
    assert "".join(logprobs.tokens) == expected[1].text
    assert np.allclose(logprobs.token_logprobs, [entry.logprob for entry in expected[1].logprobs], atol=1e-4)

    first, *chunks, last = client.chat.completions.create(
        model="tiny",
        messages=[{"role": "user", "content": [{"type": "text", "text": "w8"}]}],
        max_completion_tokens=3,
        logprobs=True,
        top_logprobs=2,
        stream=True,
        stream_options={"include_usage": True},
        extra_body={"chat_template_kwargs": {"enable_thinking": False}},
    )
    assert (first.choices[0].delta.role, last.choices, last.usage.total_tokens) == ("assistant", [], 7)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == answer.text
    assert [len(chunk.choices[0].logprobs.content[0].top_logprobs) for chunk in chunks] == [2] * 3


@pytest.mark.parametrize(
    ("body", "headers", "status", "message"),
    [
        ('{"prompt": ', {}, 400, "not valid JSON"),
        (b'{"prompt": "\xff"}', {}, 400, "not valid JSON"),
        ("[" * 100_000, {}, 400, "not valid JSON"),
        ('{"prompt": "w8"}', {"Content-Type": "text/plain"}, 400, "Content-Type"),
        ('{"prompt": "w8"}', {"Authorization": "Bearer é"}, 401, "API key"),
        ('{"prompt": "w8", "n": 200}', {}, 400, "n must be at most 128"),
        ('{"prompt": "w8", "best_of": 2}', {}, 400, "best_of is 2, which is not supported"),
        ('{"prompt": "w8", "logit_bias": {"500": 1}}', {}, 400, "logit_bias has the token 500"),
        ('{"prompt": "w8", "logit_bias": {"a": 1}}', {}, 400, "logit_bias.a must be a whole number"),
        ('{"prompt": 5}', {}, 400, "prompt must be a list or text"),
        ('{"prompt": ["a", 5, "b"]}', {}, 400, "prompt[1] must be text"),
        ("{}", {}, 400, "prompt is required"),
        ("[]", {}, 400, "the body must be an object"),
        (json.dumps({"prompt": ["w8"] * 2049}), {}, 400, "prompt has 2049 items, past the limit of 2048"),
        ('{"prompt": "w8", "mirostat": 1}', {}, 400, "mirostat is not supported"),
        ('{"prompt": "w8", "top_p": 7}', {}, 400, "top_p must be"),
        ('{"prompt": "w8", "temperature": NaN}', {}, 400, "not valid JSON"),
        ('{"prompt": [5, 101]}', {}, 400, "outside the vocabulary"),
        ('{"prompt": [[]]}', {}, 400, "no tokens"),
        ('{"prompt": "w8", "max_tokens": 100001}', {}, 400, "more than the 100001 of the model"),
        (json.dumps({"prompt": "w8 " * 2_200_000}), {}, 400, "far longer"),
        ("{}", {"Content-Length": str(1 << 40)}, 413, "8 MiB"),
        ([b" " * (1 << 20)] * 8 + [b"{}"], {}, 413, "8 MiB"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_gets_the_protocols_error(client, body, headers, status, message):
    got, reply = raw(client, body, **headers)
    assert got == status and message in reply["error"]["message"]
    assert client.completions.create(model="tiny", prompt="w8", max_tokens=1).choices[0].text


def test_a_full_queue_refuses_and_clients_that_leave_free_their_rows(client):
    streams = [client.completions.create(**ENDLESS, stream=True) for _ in range(9)]
    with pytest.raises(openai.RateLimitError):
        client.completions.create(**ENDLESS)
    for stream in streams:
        stream.close()
    await_open_requests(client, 0)
    with pytest.raises(openai.APITimeoutError):
        client.completions.create(**ENDLESS, timeout=0.3)
    await_open_requests(client, 0)
    with pytest.raises(openai.BadRequestError, match="only an encoder"):
        client.embeddings.create(model="tiny", input="w8")
    refuses("serve", client.process.args[4], "--port", client.base_url.port, saying="cannot listen")


def test_embeddings(checkpoint, tmp_path):
    folder, texts = (
        gb.build(with_text_files(checkpoint("bert")[0], tmp_path / "source"), tmp_path / "out"),
        ["w5", "w6 w7"],
    )
    with serving(folder, strict=False) as client, gb.load(folder) as model:
        for options in ({}, {"encoding_format": "float"}):
            reply = client.embeddings.create(model="out", input=texts, **options)
            assert np.allclose([each.embedding for each in reply.data], model.embed(texts), atol=1e-5)
        assert reply.usage.prompt_tokens == 7
        with pytest.raises(openai.BadRequestError, match="is an encoder"):
            client.completions.create(model="out", prompt="w5")


def peak_megabytes(client):
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{client.process.pid}/status").read_text())[1]) / 1e3


def test_one_long_text_is_never_tokenized_whole(checkpoint, client, tmp_path):
    folder = gb.build(with_text_files(checkpoint("bert")[0], tmp_path / "source"), tmp_path / "out")
    with serving(folder, strict=False) as encoder:
        expected = encoder.embeddings.create(model="out", input="w5 " * 1000).data[0].embedding
        before = peak_megabytes(encoder)
        assert encoder.embeddings.create(model="out", input="w5 " * 700_000).data[0].embedding == expected
        with pytest.raises(openai.BadRequestError, match="fewer than"):
            encoder.embeddings.create(model="out", input=" " * 2_000_000)
        assert peak_megabytes(encoder) - before < 100
    before = peak_megabytes(client)
    with pytest.raises(openai.BadRequestError, match="far longer"):
        client.completions.create(model="tiny", prompt="w8 " * 2_000_000)
    assert peak_megabytes(client) - before < 100


def test_one_request_may_have_more_prompts_than_the_queue(client):
    reply = client.completions.create(model="tiny", prompt=["w8", "w9 w9"] * 100, max_tokens=2)
    texts = [choice.text for choice in reply.choices]
    assert texts == texts[:2] * 100 and texts[0] != texts[1]


@pytest.mark.slow
def test_a_window_is_charged_for_what_it_holds(talker):
    with serving(talker("mistral", max_length=8192), "--cache-memory", 1) as client:
        assert client.completions.create(model="tiny", prompt=[1] * 3000, max_tokens=1).choices[0].text
    with (
        serving(talker("llama", **LONG), "--cache-memory", 1) as client,
        pytest.raises(openai.BadRequestError, match="--cache-memory"),
    ):
        client.completions.create(model="tiny", prompt=[1] * 3000, max_tokens=1)


@pytest.mark.slow
def test_ranks_under_mpi_preempt_in_step(talker):
    folder, prompts = talker("llama", tp=2, **LONG), tiny.rows(*range(200, 208))
    with gb.load(folder, threads=1) as model:
        expected = [words(row) for row in model.generate_tokens(prompts, max_new_tokens=300)]
    with serving(folder, "--launcher", "mpi", "--cache-memory", 1) as client:
        reply = client.completions.create(model="tiny", prompt=prompts, max_tokens=300)
    assert [choice.text.strip() for choice in reply.choices] == expected


def test_a_template_that_reads_parts_gets_the_words(talker, tmp_path):
    source = shutil.copytree(talker("llama").with_name("source"), tmp_path / "source")
    template = "{% for p in messages[0].content if p.type == 'text' %}w1 {{ p.text }}{% endfor %}"
    (source / "chat_template.jinja").write_text(template)
    with serving(gb.build(source, tmp_path / "tiny")) as client:
        for content in ("w7 w8 w9", [{"type": "text", "text": "w7 w8 w9"}]):
            messages = [{"role": "user", "content": content}]
            assert (
                client.chat.completions.create(
                    model="tiny", messages=messages, max_tokens=1
                ).usage.prompt_tokens
                == 4
            )
