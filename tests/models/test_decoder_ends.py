"""A decoder that takes embeddings in place of tokens, and gives its hidden states."""

import numpy as np
import pytest

import graphbuilder as gb
from tests.support import tiny
from tests.support.reports import assert_all_passed

BOTH = {"inputs_embeds": True, "hidden_states": True}


@pytest.mark.parametrize(
    ("family", "options"),
    [("gemma2", {"pp": 2, "tp": 2}), ("granitemoehybrid", {"ring": 2}), ("gpt2", {"cache": "growing"})],
    ids=str,
)
@pytest.mark.slow
def test_embeddings_in_and_hidden_states_out(checkpoint, built, family, options):
    import torch

    oracle, ids = checkpoint(family)[1], [3, 4, -1, -1, -1, 5, -1]
    with torch.no_grad():
        x = oracle.get_input_embeddings()(torch.tensor(ids).clip(0))
        x[[2, 3, 4, 6]] = given = torch.randn(4, x.shape[1])
        expected = oracle(inputs_embeds=x[None], output_hidden_states=True)
    logits, states = expected.logits.numpy(), expected.hidden_states[-1].numpy()
    with gb.load(folder := built(family, **BOTH, **options), threads=1) as model:
        whole = model.start().feed(inputs_embeds=x[None].numpy(), all_positions=True, hidden_states=True)
        assert tiny.relative_error(whole, states) < 1e-4
        mixed = (state := model.start()).feed([ids, [1]], inputs_embeds=[given.numpy(), []])
        assert tiny.relative_error(mixed[0], logits[0, -1]) < 1e-4
        # An idle row runs its last token again, which is an embedding.
        state.rewind([5, 1])
        assert tiny.relative_error(state.feed([[], []])[0], logits[0, 4]) < 1e-4
        assert model.generate_tokens([ids[:2]], max_new_tokens=1, stop_tokens=[]) == [[logits[0, 1].argmax()]]
    assert_all_passed(gb.verify(folder, threads=1))


def test_bad_embeddings_are_refused(built):
    with gb.load(built("llama", **BOTH)) as model, gb.load(built("llama")) as plain:
        size = model.run({"input_ids": [[1]]})["last_hidden_state"].shape[1]
        for state, arguments, saying in (
            (model.start(), {"input_ids": [[-1]]}, "outside the vocabulary"),
            (model.start(), {"input_ids": [[-1, -1]], "inputs_embeds": np.ones((1, 1, size))}, "as many"),
            (model.start(), {"inputs_embeds": np.ones((1, 1, 3))}, f"tokens, {size}"),
            (model.start(), {"inputs_embeds": np.full((1, 1, size), np.nan)}, "NaN"),
            (plain.start(), {"inputs_embeds": np.ones((1, 1, size))}, "--inputs-embeds"),
            (plain.start(), {"input_ids": [[1]], "hidden_states": True}, "--hidden-states"),
        ):
            with pytest.raises(gb.InputError, match=saying):
                state.feed(**arguments)
