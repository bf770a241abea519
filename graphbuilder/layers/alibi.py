"""ALiBi: each head's scores fall in a straight line with the distance to the key."""

from graphbuilder import ops
from graphbuilder.tracing.model_scope import ScoreMod
from graphbuilder.tracing.tensor import Tensor


def alibi(heads: int) -> ScoreMod:
    """Heads past the largest power of two take the slopes that lie between the earlier ones'."""
    first = 1 << (heads.bit_length() - 1)
    steps = [*range(1, first + 1), *(extra + 0.5 for extra in range(heads - first))]
    slopes = [2 ** (-8 * step / first) for step in steps]

    def score_mod(score: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return score - ops.gather(ops.constant(slopes), head) * abs(ops.cast(query - key, "float32"))

    return score_mod
