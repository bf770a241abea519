"""A score_mod and a mask_mod that use every argument."""

from graphbuilder import ops

SLOPES = [0.3, -0.1, 0.05, 0.2, 0.0, 0.6]


def score_mod(score, head, query, key):
    """It is NaN at the keys that the causal mask hides."""
    return score - ops.gather(ops.constant(SLOPES), head) * ops.log(ops.cast(query - key + 1, "float32"))


def mask_mod(head, query, key):
    return (key == query) | ((key + head) % 3 != 0)
