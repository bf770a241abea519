"""Mods that look up a value of each token, against transformers on each document alone."""

import numpy as np
import pytest

import graphbuilder as gb
from graphbuilder import ops
from graphbuilder.tools.commands.inspection import inspect
from tests.support import tiny
from tests.support.parity import KERNELS, label
from tests.support.reports import assert_all_passed

PACKING = {
    "token_inputs": {"document": "int64"},
    "mask_mod": lambda head, query, key, document: document[query] == document[key],
}
# Each row's documents.
LENGTHS = [(3, 140, 1, 106), (200, 50)]
LAYER = gb.AttentionSpec(hidden_size=16, heads=2)


def alone(oracle, row, lengths):
    import torch

    with torch.no_grad():
        parts = np.split(np.array(row), np.cumsum(lengths)[:-1])
        return np.concatenate([oracle(torch.tensor(part[None])).logits[0].numpy() for part in parts])


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("mistral", {"ring": 2, "tp": 2}),
        *(
            pytest.param("llama", options, marks=pytest.mark.slow)
            for options in (
                {"ulysses": 2},
                {"patch": 3},
                {"pp": 2},
                {"cache": "growing"},
                {"target": "portable"},
            )
        ),
    ],
    ids=str,
)
@pytest.mark.slow
def test_packed_documents_see_only_themselves(checkpoint, built, family, options, kernels):
    rows, documents = tiny.rows(250, 250), [np.repeat(range(len(each)), each) for each in LENGTHS]
    with gb.load(built(family, **PACKING, **options), threads=1, kernels=kernels) as model:
        state, logits = model.start(), [[], []]
        for counts in ((150, 20), (0, 215), (85, 0), *[(1, 1)] * 3, (12, 12)):
            spans = [slice(past, past + count) for past, count in zip(map(len, logits), counts, strict=True)]
            ids, document = (
                [each[span] for each, span in zip(x, spans, strict=True)] for x in (rows, documents)
            )
            # A fork and a rewind take the documents with them.
            other, state = state, state.fork()
            other.rewind(0)
            other.feed([[1] * 9] * 2, document=[[7] * 9] * 2)
            for own, new, count in zip(
                logits, state.feed(ids, document=document, all_positions=True), counts, strict=True
            ):
                own.extend(new[:count])
    for own, row, lengths in zip(logits, rows, LENGTHS, strict=True):
        assert tiny.relative_error(np.array(own), alone(checkpoint(family)[1], row, lengths)) < 1e-4


@pytest.mark.parametrize(
    ("family", "options"),
    [("llama", {"cache": "growing"}), ("bert", {"ring": 2}), ("qwen2", {"cache_dtype": "int8"})],
    ids=str,
)
@pytest.mark.slow
def test_verify_feeds_them(built, family, options):
    assert_all_passed(gb.verify(built(family, **PACKING, **options)))


def test_generation_is_one_document(built):
    with gb.load(built("llama", **PACKING)) as packed, gb.load(built("llama")) as plain:
        with pytest.raises(gb.InputError, match="token inputs are document"):
            packed.generate_tokens([[1, 2, 3]])
        options = {"max_new_tokens": 9, "stop_tokens": []}
        one = packed.generate_tokens([[1, 2, 3]], token_inputs={"document": 4}, **options)
        assert one == plain.generate_tokens([[1, 2, 3]], **options)
        # The answer continues the last document, and sees nothing of the first.
        answers = [
            packed.generate_tokens([[first, 1, 2, 3]], token_inputs={"document": [0, 1, 1, 1]}, **options)
            for first in (7, 50)
        ]
        assert answers[0] == answers[1]


@pytest.mark.parametrize("options", [{}, {"ring": 2}], ids=label)
def test_every_dtype_reaches_the_compiled_kernel(tmp_path, options):
    def score_mod(score, head, query, key, gain, kind):
        return score * gain[key] + ops.cast(kind[query - key], "float32")

    folder = gb.build(
        LAYER,
        tmp_path,
        token_inputs={"gain": "float32", "kind": np.int32, "hidden": bool},
        score_mod=score_mod,
        mask_mod=lambda head, query, key, *, hidden: ~hidden[key] | hidden[0],
        **options,
    )
    assert_all_passed(gb.verify(folder))
    assert inspect(folder)["ranks"][0]["replaced_ops"]["Softmax"]


def test_bad_values_leave_the_state_alone(built):
    with gb.load(built("llama", **PACKING)) as model, gb.load(built("llama")) as plain:
        (state := model.start()).feed([[1, 2]], document=[[0, 1]])
        for given, saying in (
            ({}, "token inputs are document, and it was given none"),
            ({"document": [[0]]}, "one value for each new token"),
            ({"document": [1, 1]}, "one value for each new token"),
            ({"document": 1}, "one value for each new token"),
            ({"document": [[0.5, 1]]}, "that int64 cannot"),
            ({"document": [[1, 1]], "doc": [[1, 1]]}, "given document, doc"),
        ):
            with pytest.raises(gb.InputError, match=saying):
                state.feed([[3, 4]], **given)
        assert tiny.relative_error(state.feed([[3]], document=[[1]]), plain.start().feed([[2, 3]])) < 1e-5


@pytest.mark.parametrize(
    ("options", "saying"),
    [
        ({"mask_mod": PACKING["mask_mod"]}, "then only token_inputs, which are none"),
        ({"token_inputs": {"lengths": "int64"}}, "a plain name that nothing else has"),
        ({"token_inputs": {"document": "float16"}}, "must be one of int64"),
        ({"score_mod": lambda score, head, query, key: score + query}, "add in score_mod: the dtypes differ"),
    ],
)
def test_mistakes_in_a_build(tmp_path, options, saying):
    with pytest.raises(gb.Error, match=saying):
        gb.build(LAYER, tmp_path, **options)


@pytest.mark.parametrize("options", [{}, {"ring": 2}], ids=label)
@pytest.mark.parametrize("kernels", KERNELS)
def test_an_error_inside_a_mod_names_the_mod(tmp_path, options, kernels):
    def mask_mod(head, query, key):
        return ops.gather(ops.constant([1, 2, 3]), key) > 0

    with gb.load(gb.build(LAYER, tmp_path, mask_mod=mask_mod, **options), kernels=kernels) as model:
        with pytest.raises(
            gb.Error, match="the mask_mod failed in its Gather: indices element out of"
        ) as failure:
            model.start().feed(np.ones((1, 9, 16)))
        assert "Scan" not in str(failure.value)
