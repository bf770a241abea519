"""Holds a build of one attention layer to the float64 reference."""

import numpy as np
from hypothesis import strategies as st

import graphbuilder as gb
from graphbuilder.core.weights import Weights
from graphbuilder.models.layer_weights import seeded
from graphbuilder.reference.interface import EXACT, ReferenceInput
from graphbuilder.reference.models import AttentionReference
from tests.support.tiny import relative_error

HIDDEN = 20


@st.composite
def specs(draw, *, groups=(1, 2, 3, 7), extras=True):
    kv_heads, group = draw(st.integers(1, 3)), draw(st.sampled_from(groups))
    fields = {
        "hidden_size": HIDDEN,
        "heads": kv_heads * group,
        "kv_heads": kv_heads,
        "head_dim": draw(st.sampled_from([16, 32, 8, 12, 24])),
        "max_length": 200,
        "qkv_bias": draw(st.sampled_from([True, False, ["q", "v"]])),
        "out_bias": draw(st.booleans()),
        "qk_norm": draw(st.booleans()),
        "scale": draw(st.sampled_from([None, 0.4])),
        "softcap": draw(st.sampled_from([None, None, 2.0])),
        "head_mask": draw(st.booleans()),
        "mask": draw(st.sampled_from([None, None, None, "boolean", "additive"])) if extras else None,
    }
    kind = draw(st.sampled_from(["causal", "causal", "causal", "bidirectional", "cross"]))
    if kind == "cross":
        return gb.AttentionSpec(**fields, context_size=14)
    rotary = st.builds(
        gb.RotarySpec, fraction=st.sampled_from([1.0, 0.5]), interleaved=st.booleans(), theta=st.just(300.0)
    )
    window = draw(st.sampled_from([None, None, None, 1, 4]))
    return gb.AttentionSpec(**fields, causal=kind == "causal", rotary=draw(rotary | st.none()), window=window)


@st.composite
def schedules(draw, longest=9):
    """How many tokens each row gets in each step. It ends in decode steps, so that a replay happens."""
    batch = draw(st.integers(1, 3))
    first = st.lists(st.integers(1, longest), min_size=batch, max_size=batch)
    later = st.lists(st.integers(0, 4), min_size=batch, max_size=batch).filter(any)
    return [draw(first), *draw(st.lists(later, max_size=2)), [1] * batch, [1] * batch]


def layer_error(model, spec, schedule, magnitude=1.0):
    """The worst relative error of the outputs, and of the probabilities if there are any."""
    random, batch = np.random.default_rng(0), len(schedule[0])
    schedule = schedule if spec.causal else schedule[:1]
    totals = np.sum(schedule, axis=0)
    most = totals.max() + 9
    x = (magnitude * random.standard_normal((batch, 2 * most, spec.hidden_size))).astype(np.float32)
    context = random.standard_normal((batch, 6, spec.context_size or 1)).astype(np.float32)
    context_lengths = [6, 2, 0][:batch]
    scores = random.standard_normal((batch, spec.heads, 2 * most, 2 * most)).astype(np.float32)
    scores[:, :, 1] = -9
    masks = {None: None, "boolean": scores > -0.5, "additive": np.where(scores > -0.5, scores, -np.inf)}[
        spec.mask
    ]
    head_mask = random.uniform(0.1, 2, spec.heads) if spec.head_mask else None

    expected = []
    for row, total in enumerate(totals):
        memory = context[row, : context_lengths[row]] if spec.context_size else None
        mask = None if masks is None else masks[row, :, :total, : total if memory is None else len(memory)]
        weights = Weights(seeded(spec, 0))
        passage = ReferenceInput(x[row, :total], context=memory, mask=mask, head_mask=head_mask)
        expected += AttentionReference(spec).run(weights, [passage], EXACT)

    state = model.start(
        **({"context": context, "context_lengths": context_lengths} if spec.context_size else {})
    )
    done, actual, wanted, worst = np.zeros(batch, int), [], [], 0.0
    for counts in schedule:
        seq = max(counts)
        keys = 6 if spec.context_size else done.max() + seq
        mask = (
            None
            if masks is None
            else np.array([masks[r, :, at : at + seq, :keys] for r, at in enumerate(done)])
        )
        step = np.array([x[row, at : at + seq] for row, at in enumerate(done)])
        y = state.feed(step, lengths=counts, mask=mask, head_mask=head_mask)
        y, probabilities = y if spec.probabilities else (y, None)
        for row, (at, count) in enumerate(zip(done, counts, strict=True)):
            assert not y[row, count:].any()
            actual.append(y[row, :count])
            wanted.append(expected[row].outputs[at : at + count])
            if probabilities is not None:
                by_key = expected[row].inside[0, "probabilities"]
                truth = by_key.reshape(len(by_key), -1, spec.heads).transpose(2, 0, 1)[
                    :, at : at + count, :keys
                ]
                truth = np.pad(truth, ((0, 0), (0, seq - count), (0, keys - truth.shape[2])))
                worst = max(worst, np.abs(probabilities[row] - truth).max())
        done += counts
    return max(worst, relative_error(np.concatenate(actual), np.concatenate(wanted)))
