"""A constrained answer that finishes is valid, whatever the model would rather write."""

import json

import jsonschema
import pytest

import graphbuilder as gb
from tests.support import talkers, tiny
from tests.support.talkers import WEATHER
from tests.support.tokenizer_files import VOCABULARY, write_llama

SHORT, SMALL = {"type": "string", "maxLength": 6}, {"type": "integer", "minimum": -5, "maximum": 300}


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


SCHEMAS = [
    SHORT,
    SMALL,
    {"type": "boolean"},
    {"type": "number", "exclusiveMinimum": 0, "maximum": 1},
    {"type": "integer", "multipleOf": 7, "minimum": 0, "maximum": 999},
    {"enum": ["red", "grün", 3, None]},
    {"const": {"a": [1, "二"]}},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"type": "string", "format": "date"},
    {"type": "string", "minLength": 3, "maxLength": 4},
    {"type": ["null", "boolean"]},
    {"type": "array", "items": SMALL, "minItems": 2, "maxItems": 4},
    {"type": "array", "prefixItems": [SHORT, SMALL], "items": False},
    {"anyOf": [SHORT, record(a=SMALL)]},
    {"allOf": [{"type": "integer", "minimum": 3}, {"maximum": 9}]},
    record(name=SHORT, age=SMALL),
    record(inner=record(flags={"type": "array", "items": {"type": "boolean"}, "maxItems": 3})),
    record(a=SMALL, b=SHORT) | {"required": ["b"]},
    record(pet={"$ref": "#/$defs/pet"}) | {"$defs": {"pet": record(kind={"enum": ["cat", "dog"]})}},
    record(next={"anyOf": [{"$ref": "#"}, {"type": "null"}]}),
]


def in_schema(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


@pytest.fixture(scope="module")
def loaded(made_once):
    def load(name):
        folder = made_once(
            ("talker", name), lambda at: gb.build(talkers.write_talker(at / "in", name), at / "out")
        )
        return gb.load(folder / "out", threads=1)

    return load


def test_200_hot_answers_under_20_schemas(loaded):
    finished = 0
    with loaded("qwen") as model:
        for schema in SCHEMAS:
            for seed in range(10):
                answer = model.complete("Hi", response_format=in_schema(schema), temperature=1.5, seed=seed)
                if answer.finish_reason == "stop":
                    jsonschema.validate(
                        json.loads(answer.content), schema, format_checker=jsonschema.FormatChecker()
                    )
                    finished += 1
    assert len(SCHEMAS) == 20 and finished >= 190


def test_a_sentencepiece_vocabulary_and_lookup(tmp_path):
    config = tiny.CONFIGS["llama"][1] | {"vocab_size": VOCABULARY + 2}
    tiny.make_model("llama", **config).save_pretrained(tmp_path / "in")
    write_llama(tmp_path / "in")
    with gb.load(gb.build(tmp_path / "in", tmp_path / "out"), threads=1) as model:
        for seed, schema in enumerate(SCHEMAS[5:]):
            text = model.generate(
                "Hi", response_format=in_schema(schema), temperature=1.5, seed=seed, lookup=True
            )
            jsonschema.validate(json.loads(text), schema)


@pytest.mark.parametrize("name", [name for name in talkers.FORMATS if name != "none"])
def test_a_required_call_and_json_in_each_format(loaded, name):
    tools = [WEATHER, {"type": "function", "function": {"name": "count", "parameters": SCHEMAS[-2]}}]
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}
    with loaded(name) as model:
        for seed in range(6):
            choice = "required" if seed else {"type": "function", "function": {"name": "count"}}
            answer = model.complete(
                "Hi",
                tools=tools,
                tool_choice=choice,
                temperature=1.5,
                seed=seed,
                max_new_tokens=1500,
                **unthinking(model),
            )
            assert answer.tool_calls and not answer.content
            assert seed or [call.name for call in answer.tool_calls] == ["count"]
            for call in answer.tool_calls:
                jsonschema.validate(call.arguments, schemas[call.name])
        jsonschema.validate(
            json.loads(model.generate("Hi", response_format=in_schema(SCHEMAS[15]))), SCHEMAS[15]
        )


def test_a_strict_tool_is_followed_once_the_model_begins_a_call(loaded):
    strict = [WEATHER | {"function": WEATHER["function"] | {"strict": True}}]
    with loaded("qwen") as model:
        assert model.generate("Hi", tools=strict, max_new_tokens=9) == model.generate(
            "Hi", tools=[WEATHER], max_new_tokens=9
        )
        eager = {model.tokenizer.added_tokens["<tool_call>"]: 100}
        (call,) = model.complete("Hi", tools=strict, logit_bias=eager, parallel_tool_calls=False).tool_calls
        jsonschema.validate(call.arguments, WEATHER["function"]["parameters"])
    with loaded("llama") as model, pytest.raises(gb.OptionError, match="needs tool_choice"):
        model.generate("Hi", tools=strict)


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else SMALL


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"response_format": {"type": "xml"}}, "response_format must be"),
        ({"response_format": in_schema({"type": "colour"})}, "cannot be followed: .*colour"),
        ({"response_format": in_schema({"type": "array", "uniqueItems": True})}, "uniqueItems"),
        ({"response_format": in_schema({"$ref": "https://example.invalid/schema"})}, "cannot be followed"),
        ({"response_format": in_schema(SMALL | {"minimum": 999})}, "cannot be followed"),
        ({"response_format": in_schema(nested(70))}, "64 levels"),
        ({"response_format": in_schema({"enum": list(map(str, range(50_000)))})}, "131072 bytes"),
        (
            {"response_format": in_schema({"properties": dict.fromkeys(map(str, range(401)), SMALL)})},
            "400 opt",
        ),
        ({"response_format": in_schema({"$ref": "#"})}, "allows no answer"),
        ({"tool_choice": "required"}, "not among the tools"),
        ({"tools": [WEATHER], "tool_choice": {"function": {"name": "other"}}}, "not among the tools"),
        ({"tools": [WEATHER], "tool_choice": "required"}, "none is known"),
    ],
)
def test_refusals(loaded, options, message):
    with loaded("none") as model, pytest.raises(gb.OptionError, match=message):
        model.generate("Hi", **options)


def test_a_function_without_parameters_gets_no_arguments(loaded):
    with loaded("qwen") as model:
        tools = [{"type": "function", "function": {"name": "ping"}}]
        answer = model.complete(
            "Hi", tools=tools, tool_choice="required", parallel_tool_calls=False, **unthinking(model)
        )
    assert [(call.name, call.arguments) for call in answer.tool_calls] == [("ping", {})]


def unthinking(model):
    """The options that keep a random model from opening a reasoning, which it would never close."""
    openings = map(model.tokenizer.added_tokens.get, ("<think>", "[THINK]", "<|channel>"))
    return {"suppress_tokens": list(filter(None, openings))}
