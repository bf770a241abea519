"""Quest (Tang et al., 2024) on SmolLM2's own weights, with no training: each query reads only some blocks."""

import tempfile
from functools import partial

import graphbuilder as gb
from graphbuilder import layers, ops

BLOCK = 32


def quest(layer, budget):
    """A block scores the most that a key within its bounds could. The first holds the attention sink."""

    def bounds(keys, starts):
        return ops.concat([keys.max(3), -keys.min(3)])

    return layers.Index(
        ops.concat([ops.relu(layer.q), ops.relu(-layer.q)]),
        layer.k,
        top_k=budget // BLOCK,
        score_mod=lambda score, head, query, key: ops.where(key < BLOCK, 1e9, score),
        block=BLOCK,
        pool=bounds,
        recent=4,
        per_kv_head=True,
    )


def build(folder, budget, **options):
    attention = partial(layers.Attention, choose=partial(quest, budget=budget))
    return gb.build("HuggingFaceTB/SmolLM2-135M-Instruct", folder, attention=attention, **options)


if __name__ == "__main__":
    text = "The key is under the blue vase. " + "Nothing else of note is in the house. " * 100
    with tempfile.TemporaryDirectory() as scratch:
        logits = []
        for budget in (256, 2048):
            with gb.load(build(f"{scratch}/{budget}", budget)) as model:
                answer = model.generate(f"{text}The key is under the", chat=False, max_new_tokens=2)
                logits.append(model.start().feed([model.tokenizer.encode(text)]))
            assert answer == " blue vase"
    error = abs(logits[0] - logits[1]).max() / abs(logits[1]).max()
    print(f"Both find the{answer}. A quarter of the keys against all: relative error {error:.1e}")
