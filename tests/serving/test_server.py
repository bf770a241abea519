"""`graphbuilder serve`, as the real openai client meets it."""

import http.client
import json
import os
import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import openai
import psutil
import pytest

import graphbuilder as gb
from graphbuilder.runtime.prompts import Prompt
from graphbuilder.runtime.token_rows import TokenRows
from graphbuilder.serving.jobs import Limits, Orders, Writing
from graphbuilder.serving.scheduler import Scheduler
from tests.support import tiny
from tests.support.checkpoints import with_text_files
from tests.support.commands import GRAPHBUILDER, refuses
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


@contextmanager
def serving(folder, *flags, key="secret"):
    command = [*GRAPHBUILDER, "serve", folder, "--port", "0", "--threads", "1", *map(str, flags)]
    process = psutil.Popen(
        command, stdout=subprocess.PIPE, text=True, env=os.environ | {"GRAPHBUILDER_API_KEY": key}
    )
    try:
        url = process.stdout.readline().split()[-1]
        assert url.startswith("http://127.0.0.1:")
        client = openai.OpenAI(base_url=url, api_key=key, max_retries=0, timeout=60)
        client.process = process
        yield client
    finally:
        for each in [*process.children(recursive=True), process] if process.poll() is None else ():
            each.kill()


@pytest.fixture(scope="module")
def client(talker):
    with serving(talker("llama", **LONG), "--max-batch", 8, "--max-queue", 1) as opened:
        yield opened


def raw(client, body, path="/v1/completions", **headers):
    connection = http.client.HTTPConnection(client.base_url.host, client.base_url.port, timeout=60)
    usual = {"Authorization": "Bearer secret", "Content-Type": "application/json"}
    connection.request("POST" if body else "GET", path, body, usual | headers)
    reply = connection.getresponse()
    return reply.status, json.loads(reply.read())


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
def test_two_ranks_outlast_idleness_and_finish_their_work_after_sigterm(talker, flags):
    with serving(folder := talker("gemma3_text", tp=2, **LONG), *flags) as client:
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
        ('{"prompt": ', {}, 400, "Invalid JSON"),
        (b'{"prompt": "\xff"}', {}, 400, "Invalid JSON"),
        ("[" * 100_000, {}, 400, "Invalid JSON"),
        ('{"prompt": "w8"}', {"Content-Type": "text/plain"}, 400, "Content-Type"),
        ('{"prompt": "w8"}', {"Authorization": "Bearer é"}, 401, "API key"),
        ('{"prompt": "w8", "n": 2}', {}, 400, "n: Input should be 1"),
        ('{"prompt": "w8", "logit_bias": {"5": 1}}', {}, 400, "logit_bias is not supported"),
        ('{"prompt": "w8", "mirostat": 1}', {}, 400, "mirostat is not supported"),
        ('{"prompt": "w8", "top_p": 7}', {}, 400, "top_p must be"),
        ('{"prompt": "w8", "temperature": NaN}', {}, 400, "temperature"),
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
    with serving(folder) as client, gb.load(folder) as model:
        for options in ({}, {"encoding_format": "float"}):
            reply = client.embeddings.create(model="out", input=texts, **options)
            assert np.allclose([each.embedding for each in reply.data], model.embed(texts), atol=1e-5)
        assert reply.usage.prompt_tokens == 7
        with pytest.raises(openai.BadRequestError, match="is an encoder"):
            client.completions.create(model="out", prompt="w5")


class Driven:
    """A scheduler without HTTP, a step at a time."""

    def __init__(self, model, cache_bytes=1 << 30):
        self.updates = []
        self.scheduler = Scheduler(
            model, Limits(8, 0, cache_bytes), lambda *update: self.updates.append(update)
        )

    def step(self, cancelled=(), **new):
        """The jobs that got an update."""
        jobs = {
            name: Writing(Prompt(prompt, True), {"max_new_tokens": count})
            for name, (prompt, count) in new.items()
        }
        self.updates.clear()
        self.scheduler.step(Orders(jobs, set(cancelled)))
        return {name for name, _ in self.updates}


def test_a_long_prompt_stalls_nobody_and_a_prefix_is_read_once(talker, fed):
    (prefix,) = tiny.rows(1000)
    with gb.load(talker("llama", **LONG), threads=1) as model:
        driven = Driven(model)
        driven.step(running=([5], 500))
        assert driven.step(long=([*prefix, 1], 1), twin=([*prefix, 2], 1)) == {"running"}
        assert "short" in driven.step(short=([6], 1)) | driven.step()
        assert all("running" in driven.step() for _ in range(30))
        driven.step(cancelled=["running"])
        assert driven.scheduler.is_idle and sum(count for count in fed if count > 1) < 1100
        fed.clear()
        assert driven.step(again=([*prefix, 3, 4], 1)) == {"again"} and fed == [2]
        assert (
            driven.updates[0][1].result.tokens
            == model.generate_tokens([[*prefix, 3, 4]], max_new_tokens=1)[0]
        )


def test_requests_wait_for_cache_memory_and_one_that_fails_harms_no_other(talker, monkeypatch):
    with gb.load(talker("llama", **LONG), threads=1) as model:
        driven = Driven(model, cache_bytes=150 * 3 * 2 * 2 * 16 * 4)
        assert driven.step(first=([5], 70), second=([6], 70), third=([7], 70)) | driven.step() == {
            "first",
            "second",
        }
        last_logits = TokenRows.last_logits

        def spoiled(state, rows, **options):
            logits = last_logits(state, rows, **options)
            logits[0, 0] = np.nan if len(rows) == 2 else logits[0, 0]
            return logits

        monkeypatch.setattr(TokenRows, "last_logits", spoiled)
        driven.step()
        assert [type(update.result) for _, update in driven.updates] == [gb.NumericError, type(None)]
        monkeypatch.undo()
        assert driven.step() == {"second", "third"}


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
