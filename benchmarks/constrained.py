"""Decoding under a JSON schema beside free decoding, with SmolLM2-135M in int4."""

import tempfile
from functools import partial
from typing import Any

import graphbuilder as gb
from benchmarks.common import SMOLLM, THREADS, in_turns, print_machine, print_table, seconds

PROMPT, TOKENS, ROUNDS = "List twenty people with their jobs and ages, in JSON.", 128, 15
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "job": {"type": "string"}, "age": {"type": "integer"}},
    "required": ["name", "job", "age"],
    "additionalProperties": False,
}
PEOPLE = {
    "type": "json_schema",
    "json_schema": {"schema": {"type": "array", "items": PERSON, "minItems": 20}},
}


def rate(model: gb.Model, **options: Any) -> list[float]:
    """Tokens a second, with the prompt's own time."""
    return [
        TOKENS / seconds(lambda: model.generate(PROMPT, max_new_tokens=TOKENS, ignore_eos=True, **options))
    ]


if __name__ == "__main__":
    print_machine()
    with (
        tempfile.TemporaryDirectory() as scratch,
        gb.load(gb.build(SMOLLM, scratch, quantize="int4"), threads=THREADS) as model,
    ):
        contenders = {"schema": partial(rate, model, response_format=PEOPLE), "free": partial(rate, model)}
        (constrained,), (free,) = in_turns(contenders, ROUNDS).values()
    print_table(
        "Tokens a second", ("under a schema", "free", "ratio"), [(constrained, free, constrained.over(free))]
    )
