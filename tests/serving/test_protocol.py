"""The protocol as clients send it. The client holds every reply to the openai package's own types."""

import json

import numpy as np
import openai
import pytest
import torch
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response, ResponseStreamEvent
from prometheus_client.parser import text_string_to_metric_families
from pydantic import TypeAdapter
from transformers import AutoModelForCausalLM, AutoTokenizer

import graphbuilder as gb
from tests.support import talkers
from tests.support.checkpoints import with_text_files
from tests.support.servers import raw, serving
from tests.support.talkers import WEATHER

QUESTION, HELLO = [{"role": "user", "content": "Is it cold?"}], [{"role": "user", "content": "Hi"}]
CALLS = [{"name": "weather", "arguments": {"city": city}} for city in ("Oslo", "Rome")]
HISTORY = [
    *QUESTION,
    {"role": "assistant", "content": "", "tool_calls": [{"function": call} for call in CALLS]},
    *({"role": "tool", "content": degrees} for degrees in ("3", "21")),
]
CALLING = "<think>Ask.</think>" + "\n".join(
    f"<tool_call>\n{json.dumps(call)}\n</tool_call>" for call in CALLS
)
ANSWERS = [(QUESTION, [WEATHER], CALLING), (HISTORY, [WEATHER], "In Oslo."), (HELLO, None, "é!<think>No")]
FLAT_WEATHER = {"type": "function", **WEATHER["function"]}


@pytest.fixture(scope="module")
def folder(made_once):
    return made_once(
        "taught", lambda at: gb.build(talkers.write_talker(at / "in", "qwen", ANSWERS), at / "out")
    )


@pytest.fixture(scope="module")
def client(folder):
    with serving(folder / "out") as opened:
        yield opened


def post(client, path, **body):
    return raw(client, json.dumps(body), path)


def chat(client, messages, stream, **options):
    if not stream:
        return client.chat.completions.create(model="any", messages=messages, **options)
    with client.chat.completions.stream(model="any", messages=messages, **options) as events:
        for _ in events:
            snapshot = events.current_completion_snapshot
    return snapshot


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.slow
def test_parallel_calls_go_there_and_back(client, stream):
    (first,) = chat(client, QUESTION, stream, tools=[WEATHER], tool_choice="auto").choices
    calls = first.message.tool_calls
    assert [{"name": c.function.name, "arguments": json.loads(c.function.arguments)} for c in calls] == CALLS
    assert (first.finish_reason, first.message.reasoning_content) == ("tool_calls", "Ask.")
    assert not first.message.content and len({call.id for call in calls}) == 2
    results = [each | {"tool_call_id": call.id} for each, call in zip(HISTORY[2:], calls, strict=True)]
    for sent_back in (first.message, first.message.model_dump()):
        (second,) = chat(client, [*QUESTION, sent_back, *results], stream, tools=[WEATHER]).choices
        assert (second.message.content, second.finish_reason) == ("In Oslo.", "stop")


@pytest.mark.slow
def test_the_same_in_python(folder):
    with gb.load(folder / "out", threads=1) as model:
        first = model.complete(QUESTION, tools=[WEATHER])
        assert (first.text, first.reasoning_content, len(first.tool_calls)) == (CALLING, "Ask.", 2)
        assert model.generate([*QUESTION, first.message, *HISTORY[2:]], tools=[WEATHER]) == "In Oslo."


@pytest.mark.parametrize("stream", [False, True])
def test_responses_with_function_calls(client, stream):
    def respond(items):
        if not stream:
            return client.responses.create(model="any", input=items, tools=[FLAT_WEATHER])
        with client.responses.stream(model="any", input=items, tools=[FLAT_WEATHER]) as events:
            return events.get_final_response()

    first = respond("Is it cold?")
    assert [item.type for item in first.output] == ["reasoning", "function_call", "function_call"]
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": result["content"]}
        for call, result in zip(first.output[1:], HISTORY[2:], strict=True)
    ]
    second = respond([*QUESTION, *first.output, *results])
    assert (second.output_text, second.status) == ("In Oslo.", "completed")


@pytest.mark.parametrize(
    "options", [{"tools": [FLAT_WEATHER]}, {"max_output_tokens": 3}, {"max_output_tokens": 0}]
)
def test_replies_and_events_have_the_packages_types(client, options):
    with client.responses.with_streaming_response.create(
        model="any", input="Is it cold?", stream=True, **options
    ) as reply:
        events = [json.loads(line[6:]) for line in reply.iter_lines() if line.startswith("data: ")]
    for number, event in enumerate(events):
        assert TypeAdapter(ResponseStreamEvent).validate_python(event).sequence_number == number
    whole = Response.model_validate(post(client, "/v1/responses", input="Is it cold?", **options)[1])
    assert (
        whole.status
        == events[-1]["response"]["status"]
        == ("completed" if "tools" in options else "incomplete")
    )
    ChatCompletion.model_validate(post(client, "/v1/chat/completions", messages=HELLO, logprobs=True, n=2)[1])
    Completion.model_validate(post(client, "/v1/completions", prompt="Hi", logprobs=1)[1])


def test_values_that_change_nothing(client):
    harmless = {"top_k": -1, "min_p": 0, "tool_choice": "auto", "parallel_tool_calls": True, "tools": []}
    harmless |= {
        "modalities": ["text"],
        "service_tier": "auto",
        "metadata": {"a": "b"},
        "prompt_cache_key": "a",
    }
    harmless |= {"safety_identifier": "a", "store": True, "stop": [], "logit_bias": {}, "audio": None}
    harmless |= {"reasoning_effort": "medium", "response_format": {"type": "text"}, "something_new": None}
    _, reply = post(client, "/v1/chat/completions", messages=HELLO, **harmless)
    assert reply["choices"][0]["message"] == {"role": "assistant", "content": "é!<think>No"}


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        (
            "chat/completions",
            {"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]},
            "messages[0].content[0] has the type 'input_audio', which is not supported",
        ),
        ("chat/completions", {"messages": [{"content": "a"}]}, "messages[0].role is required"),
        ("chat/completions", {"messages": HELLO, "modalities": ["audio"]}, "modalities[0] is 'audio'"),
        (
            "chat/completions",
            {"messages": HELLO, "reasoning_effort": "high"},
            "reasoning_effort is not supported",
        ),
        ("chat/completions", {"messages": HELLO, "functions": [{}]}, "functions is not supported"),
        (
            "chat/completions",
            {
                "messages": HELLO,
                "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 5}}},
            },
            "schema",
        ),
        ("responses", {"input": "Hi", "previous_response_id": "a"}, "previous_response_id is not supported"),
        ("responses", {"input": [{"type": "item_reference"}]}, "input[0] has the type 'item_reference'"),
        ("responses", {"input": "Hi", "tools": [{"type": "web_search"}]}, "tools[0].type is 'web_search'"),
        ("rerank", {"query": "a", "documents": ["b"]}, "only an encoder"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_refusal_names_the_field_and_the_cause(client, path, body, message):
    status, reply = post(client, f"/v1/{path}", **body)
    assert status == 400 and message in reply["error"]["message"]


def test_a_model_without_a_known_format_says_so(talker):
    with (
        serving(talker("llama")) as client,
        pytest.raises(openai.BadRequestError, match="no format of tool calls"),
    ):
        chat(client, HELLO, False, tools=[WEATHER])


def test_the_bytes_of_a_split_character(client):
    entries = chat(client, HELLO, False, logprobs=True, max_tokens=3).choices[0].logprobs.content
    assert [(entry.token, entry.bytes) for entry in entries] == [
        ("bytes:\\xc3", [0xC3]),
        ("bytes:\\xa9", [0xA9]),
        ("!", [33]),
    ]


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_gives_the_prompts_logprobs(client, folder, max_tokens):
    ids = np.random.default_rng(0).integers(0, 300, 600).tolist()
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(folder / "in")(torch.tensor([ids])).logits[0]
    expected = logits.log_softmax(-1)[range(len(ids) - 1), ids[1:]]
    # The second and third prompt are in the prefix cache, which has no logits.
    body = {"prompt": [ids, ids, ids[:300]], "echo": True, "logprobs": 1, "max_tokens": max_tokens}
    for choice, prompt in zip(
        post(client, "/v1/completions", **body)[1]["choices"], body["prompt"], strict=True
    ):
        first, *rest = choice["logprobs"]["token_logprobs"]
        assert first is None and len(rest) == len(prompt) - 1 + max_tokens
        assert np.allclose(rest[: len(prompt) - 1], expected[: len(prompt) - 1], atol=1e-3)
    chunks = client.completions.create(
        model="any", prompt="Hi", echo=True, max_tokens=max_tokens, stream=True
    )
    assert next(iter(chunks)).choices[0].text.startswith("Hi")


def test_n_logit_bias_and_ignore_eos(client, folder):
    tokenizer = AutoTokenizer.from_pretrained(folder / "in")
    reply = client.completions.create(model="any", prompt=["a", "b"], n=3, temperature=2, seed=1)
    assert [choice.index for choice in reply.choices] == [*range(6)] and reply.usage.prompt_tokens == 2
    assert len({choice.text for choice in reply.choices}) == 6
    ending = {
        "model": "any",
        "prompt": "a",
        "logit_bias": {str(tokenizer.eos_token_id): 100},
        "max_tokens": 5,
    }
    assert client.completions.create(**ending).usage.completion_tokens == 0
    assert client.completions.create(**ending, extra_body={"ignore_eos": True}).usage.completion_tokens == 5
    # lm-evaluation-harness drops the last entry, even if that token ended the answer.
    assert (
        len(
            post(client, "/v1/completions", **ending, echo=True, logprobs=1)[1]["choices"][0]["logprobs"][
                "tokens"
            ]
        )
        == 2
    )


def test_tokenize_and_detokenize(client, folder):
    tokenizer, text = AutoTokenizer.from_pretrained(folder / "in"), "café <|done|> of"
    _, plain = post(client, "/tokenize", prompt=text)
    assert (plain["tokens"], plain["count"]) == (ids := tokenizer(text).input_ids, len(ids))
    assert post(client, "/detokenize", tokens=ids)[1] == {"prompt": text}
    expected = tokenizer.apply_chat_template(HELLO, tools=[WEATHER]).input_ids
    assert post(client, "/tokenize", messages=HELLO, tools=[WEATHER])[1]["tokens"] == expected
    assert post(client, "/detokenize", tokens=[10**6])[0] == post(client, "/tokenize")[0] == 400


def test_metrics_count_and_the_key_guards_all_but_health(client):
    def read():
        text = client.get(str(client.base_url.join("/metrics")), cast_to=str)
        return {
            sample.name: sample.value
            for family in text_string_to_metric_families(text)
            for sample in family.samples
        }

    before = read()
    replies = [
        client.completions.create(
            model="any", prompt=[7, 9] * 50, max_tokens=4, extra_body={"ignore_eos": True}
        )
        for _ in range(2)
    ]
    change = {name.removeprefix("graphbuilder_"): value - before[name] for name, value in read().items()}
    assert (change["prompt_tokens_total"], change["generated_tokens_total"]) == (200, 8)
    assert change["prefix_hit_tokens_total"] == replies[1].usage.prompt_tokens_details.cached_tokens == 96
    assert (change["time_to_first_token_seconds_count"], change["time_between_tokens_seconds_count"]) == (
        2,
        6,
    )
    posted = ["/tokenize", "/detokenize", *(f"/v1/{name}" for name in ("responses", "rerank", "embeddings"))]
    for path, body in [("/metrics", None), ("/v1/models", None), *((path, "{}") for path in posted)]:
        assert raw(client, body, path, Authorization="")[0] == 401
    assert raw(client, None, "/health", Authorization="")[0] == 200


def test_embeddings_take_token_ids_and_dimensions(checkpoint, tmp_path):
    folder = gb.build(with_text_files(checkpoint("bert")[0], tmp_path / "in"), tmp_path / "out")
    with serving(folder) as client, gb.load(folder) as model:
        ids = post(client, "/tokenize", prompt="w5 w6")[1]["tokens"]
        (found,) = client.embeddings.create(
            model="any", input=ids, dimensions=8, encoding_format="float"
        ).data
        assert np.allclose(found.embedding, model.embed(["w5 w6"], dimensions=8)[0], atol=1e-5)
        assert len(found.embedding) == 8
        for foreign in ([ids[1:-1]], [[ids[0], 15339, ids[-1]]]):
            with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
                client.embeddings.create(model="any", input=foreign)
        assert post(client, "/v1/embeddings", input="w5", dimensions=9999)[0] == 400
        assert post(client, "/v1/rerank", query="w5", documents=["w6"])[0] == 400


def test_a_reranker_reranks_and_does_not_embed(checkpoint, tmp_path):
    folder = gb.build(with_text_files(checkpoint("bert-reranker")[0], tmp_path / "in"), tmp_path / "out")
    texts = ["w5 w6", "w7", "w8 w9 w5", "w6"]
    with serving(folder) as client, gb.load(folder) as model:
        scores = model.rerank("w5", texts)
        _, reply = post(client, "/v1/rerank", query="w5", documents=[{"text": texts[0]}, *texts[1:]], top_n=3)
        assert [each["index"] for each in reply["results"]] == np.argsort(-scores)[:3].tolist()
        assert np.allclose(
            [each["relevance_score"] for each in reply["results"]], np.sort(scores)[:0:-1], atol=1e-5
        )
        with pytest.raises(openai.BadRequestError, match="/v1/rerank"):
            client.embeddings.create(model="any", input="w5")
