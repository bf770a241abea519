"""Tool calls and reasoning are parsed from each family's format, however the stream is cut."""

import functools
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from graphbuilder.text.formats import OutputFormat, ToolCall
from graphbuilder.text.output import OutputProcessor
from graphbuilder.text.parser import Marks, Message, OutputParser
from graphbuilder.text.prompts import Prompt
from tests.support import talkers
from tests.support.files import load_tokenizer

OSLO, ROME = (ToolCall("weather", {"city": city}) for city in ("Oslo", "Røm"))
A, B = (
    '{"name": "weather", "arguments": {"city": "Oslo"}}',
    '{"name": "weather", "arguments": {"city": "Røm"}}',
)
MIXED = {"city": "1234", "days": 3, "more": [{"a": None}], "hot": True}
TOOLS = {"weather": talkers.WEATHER["function"]}
BARE = A.replace("arguments", "parameters")
THOUGHT = "<|channel|>analysis<|message|>Hmm.<|end|><|start|>assistant"
ANSWERS = [
    ("qwen", " Plain <b> text. ", Message(" Plain <b> text. ")),
    ("qwen", "<think>\nHmm.\n</think>\n\nYes <think>.", Message("Yes <think>.", "Hmm.")),
    ("qwen", "<think>Cut o", Message("", "Cut o")),
    (
        "qwen",
        f"Wait.\n<tool_call>\n{A}\n</tool_call>\n<tool_call>\n{B}\n</tool_call>",
        Message("Wait.", "", [OSLO, ROME]),
    ),
    (
        "qwen",
        f"<tool_call>{A.replace('Oslo', '</tool_call>')}</tool_call>",
        Message("", "", [ToolCall("weather", {"city": "</tool_call>"})]),
    ),
    ("qwen", '<tool_call>\n{"name": "wea', Message('<tool_call>\n{"name": "wea')),
    ("untokenized tags", f"<tool_call>{A}</tool_call> <tool", Message("<tool", "", [OSLO])),
    ("granite", f"<|tool_call|>[{A}, {B}]", Message("", "", [OSLO, ROME])),
    ("granite", f"<tool_call>[{A}]", Message("", "", [OSLO])),
    ("mistral", f"[TOOL_CALLS] [{A}]", Message("", "", [OSLO])),
    (
        "mistral 2506",
        '[THINK]Hmm.[/THINK][TOOL_CALLS]weather[ARGS]{"city": "Oslo"}'
        '[TOOL_CALLS]weather[CALL_ID]abc123def[ARGS]{"city": "Røm"}',
        Message("", "Hmm.", [OSLO, ROME]),
    ),
    ("llama", BARE, Message("", "", [OSLO])),
    ("llama", f"<|python_tag|>{BARE}; {B}", Message("", "", [OSLO, ROME])),
    ("llama", '{"name": "Ada", "parameters": {}}', Message('{"name": "Ada", "parameters": {}}')),
    ("harmony", f"{THOUGHT}<|channel|>final<|message|>Paris.", Message("Paris.", "Hmm.")),
    (
        "harmony",
        f"{THOUGHT}<|channel|>commentary to=functions.weather <|constrain|>json"
        f'<|message|>{{"city": "Oslo"}}<|call|>',
        Message("", "Hmm.", [OSLO]),
    ),
    (
        "harmony",
        ' to=functions.weather<|channel|>commentary json<|message|>{"city": "Oslo"}',
        Message("", "", [OSLO]),
    ),
    ("harmony", "No channels.", Message("No channels.")),
    (
        "qwen3.5",
        "Wait.\n\n<tool_call>\n<function=weather>\n<parameter=city>\n1234\n</parameter>\n<parameter=days>\n3\n"
        '</parameter>\n<parameter=more>\n[{"a": null}]\n</parameter>\n<parameter=hot>\nTrue\n</parameter>\n'
        "<parameter=note>\n a\n</parameter> b\n</parameter>\n</function>\n</tool_call>\n"
        "<tool_call>\n<function=weather>\n</function>\n</tool_call>",
        Message(
            "Wait.",
            "",
            [ToolCall("weather", MIXED | {"note": " a\n</parameter> b"}), ToolCall("weather", {})],
        ),
    ),
    (
        "qwen3.5",
        "<tool_call><function=weather>Oslo</function>",
        Message("<tool_call><function=weather>Oslo</function>"),
    ),
    (
        "lfm2",
        "<|tool_call_start|>[weather(city='1234', days=3, more=[{'a': null}], hot=True), "
        'weather(city="Røm")]<|tool_call_end|>Wait.',
        Message("Wait.", "", [ToolCall("weather", MIXED), ROME]),
    ),
    ("lfm2", "<|tool_call_start|>[weather(city=open('a'))]", Message("[weather(city=open('a'))]")),
    (
        "gemma4",
        '<|channel>thought\nHmm.<channel|><|tool_call>call:weather{city:<|"|>1234<|"|>,days:3,hot:true,'
        'more:[{a:null}],note:<|"|>{a:"b", c:\n<|"|>}<tool_call|><|tool_call>call:weather{}<tool_call|>',
        Message("", "Hmm.", [ToolCall("weather", MIXED | {"note": '{a:"b", c:\n'}), ToolCall("weather", {})]),
    ),
    ("none", f"<tool_call>{A}</tool_call>", Message(f"<tool_call>{A}</tool_call>")),
]


@functools.cache
def tokenizer_of(name, ending=""):
    with tempfile.TemporaryDirectory() as folder:
        talkers.write_tokenizer(folder, name, ending)
        return load_tokenizer(Path(folder))


def processed(tokenizer, tokens, stops=(), one_call=False):
    prompt = Prompt(tokenizer.encode_chat([{"role": "user", "content": "Hi"}]), continues=False)
    processor, streamed = OutputProcessor(tokenizer, prompt, stops, TOOLS, one_call=one_call), Message()
    for token in [*tokens, None]:
        streamed.extend(processor.push(token, final=token is None)[1])
        if processor.is_stopped:
            break
    assert streamed == processor.message
    return processor


@pytest.mark.parametrize(("name", "text", "expected"), ANSWERS, ids=range(len(ANSWERS)))
def test_each_format(name, text, expected):
    assert processed(tokenizer_of(name), tokenizer_of(name).encode(text)).message == expected


@settings(max_examples=400)
@given(st.data())
def test_a_stream_cut_anywhere_parses_as_the_whole(data):
    name = data.draw(st.sampled_from(sorted(talkers.FORMATS)))
    tokenizer = tokenizer_of(name)
    pieces = [text for own, text, _ in ANSWERS if own == name] + [
        *tokenizer.added_tokens,
        " ",
        "\n",
        "<",
        "{",
        A,
    ]
    marks = Marks(tokenizer.special_tokens)
    text = marks.marked("".join(data.draw(st.lists(st.sampled_from(pieces), max_size=5))))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=40)))
    parser = functools.partial(OutputParser, tokenizer.output_format, marks, TOOLS, in_reasoning=False)
    streaming, streamed = parser(), Message()
    for start, stop in zip([0, *cuts], [*cuts, len(text)], strict=True):
        streamed.extend(streaming.push(text[start:stop]))
    streamed.extend(streaming.push("", final=True))
    assert streamed == parser().push(text, final=True)


def test_text_that_only_spells_a_special_token_stays_text():
    tokenizer, text = tokenizer_of("granite"), f"<|tool_call|>[{A}]"
    spelled = [token for letter in text for token in tokenizer.encode(letter)]
    assert processed(tokenizer, spelled).message == Message(text)


def test_a_stop_may_be_a_special_token():
    tokenizer = tokenizer_of("llama")
    ended = processed(tokenizer, tokenizer.encode(" 4.<|python_tag|>And why?"), [".<|python_tag|>"])
    assert (ended.text, ended.is_stopped) == (" 4", True)


def test_a_template_may_open_the_reasoning_itself():
    tokenizer = tokenizer_of("qwen", "<think>\n")
    answer = processed(tokenizer, tokenizer.encode("Hmm.</think>Yes."))
    assert (answer.message, answer.text) == (Message("Yes.", "Hmm."), "Hmm.</think>Yes.")


@pytest.mark.parametrize("index", [3, 7])
def test_one_call_at_a_time(index):
    name, text, _ = ANSWERS[index]
    assert processed(
        tokenizer_of(name), tokenizer_of(name).encode(text), one_call=True
    ).message.tool_calls == [OSLO]


def test_xml_in_the_same_tags_is_not_taken_for_a_known_format():
    assert OutputFormat.of("<tool_call>{{ name }}<arg_key> arguments", {}).tools is None


NESTED = {
    "name": "plan-trip",
    "parameters": {
        "properties": {
            "zip": {"$ref": "#/$defs/code"},
            "days": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
            "from": {"type": "string"},
        },
        "$defs": {"code": {"anyOf": [{"type": "string"}, {"type": "null"}]}},
    },
}
TRIP = ToolCall("plan-trip", {"zip": "0150", "days": 3, "from": "12"})


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "qwen3.5",
            "<tool_call>\n<function=plan-trip>\n<parameter=zip>\n0150\n</parameter>\n<parameter=days>\n3\n</parameter>\n<parameter=from>\n12\n</parameter>\n</function>\n</tool_call>",
        ),
        (
            "qwen3.5",
            "<tool_call>\n<function=plan-trip>\n<parameter=zip>\n0150\n<parameter=days>\n3\n<parameter=from>\n12\n</function>\n</tool_call>",
        ),
        ("lfm2", '<|tool_call_start|>[plan-trip(zip="0150", days=3, from="12")]<|tool_call_end|>'),
    ],
)
def test_each_argument_has_its_own_value(name, text):
    tokenizer = tokenizer_of(name)
    marks = Marks(tokenizer.special_tokens)
    parser = OutputParser(tokenizer.output_format, marks, {"plan-trip": NESTED}, in_reasoning=False)
    assert parser.push(marks.marked(text), final=True) == Message("", "", [TRIP])
