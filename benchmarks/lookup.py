"""`--lookup` beside plain decoding, with SmolLM2-135M in fp32."""

import tempfile
from functools import partial
from pydoc_data.topics import topics

import graphbuilder as gb
from benchmarks.common import SMOLLM, THREADS, in_turns, print_machine, print_table, seconds

PASSAGE = " ".join(topics["naming"].split()[20:140])
# The prompt, and whether it goes through the chat template.
PROMPTS = {
    "quoting": (f"Original:\n{PASSAGE}\n\nExact copy:\n{PASSAGE[:40]}", False),
    "free text": ("Write a short story about a lighthouse keeper.", True),
}
TOKENS, ROUNDS = 128, 5


def rate(model: gb.Model, prompt: str, chat: bool, lookup: bool) -> list[float]:
    """The prompt's own time counts too."""
    return [
        TOKENS
        / seconds(
            lambda: model.generate(prompt, chat=chat, max_new_tokens=TOKENS, stop_tokens=(), lookup=lookup)
        )
    ]


if __name__ == "__main__":
    print_machine()
    rows = []
    with (
        tempfile.TemporaryDirectory() as scratch,
        gb.load(gb.build(SMOLLM, scratch), threads=THREADS) as model,
    ):
        for name, (prompt, chat) in PROMPTS.items():
            texts = {
                model.generate(prompt, chat=chat, max_new_tokens=TOKENS, lookup=on) for on in (False, True)
            }
            (guessing,), (plain,) = in_turns(
                {str(on): partial(rate, model, prompt, chat, on) for on in (True, False)}, ROUNDS
            ).values()
            rows.append((name, guessing, plain, guessing.over(plain), "yes" if len(texts) == 1 else "no"))
    print_table("Tokens a second", ("answer", "--lookup", "plain", "ratio", "same text"), rows)
