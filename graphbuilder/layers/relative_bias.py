"""T5's relative position bias, as a score_mod."""

import numpy as np

from graphbuilder import ops
from graphbuilder.core.dtypes import FLOAT32
from graphbuilder.core.weights import Weights
from graphbuilder.specs.layers import AttentionSpec
from graphbuilder.tracing.model_scope import ScoreMod
from graphbuilder.tracing.tensor import Tensor


def relative_bias(spec: AttentionSpec, weights: Weights) -> ScoreMod:
    """Its `weight` is [buckets, heads]. Unless the layer is causal, later keys have half of the buckets."""
    assert spec.relative_bias is not None
    buckets, reach = spec.relative_bias.buckets, spec.relative_bias.max_distance
    table = weights.take("weight", (buckets, spec.heads), "positions")

    # Near keys have a bucket each, and far ones share ever wider buckets. These are rounded as torch does.
    each_way, offsets = buckets if spec.causal else buckets // 2, np.arange(-reach, reach + 1)
    distance, near = np.abs(offsets), each_way // 2
    growth = np.log(np.float32(np.maximum(distance, 1)) / near) / np.float32(np.log(reach / near))
    far = np.minimum(near + (growth * (each_way - near)).astype(np.int64), each_way - 1)
    rows = np.where(distance < near, distance, far) + each_way * ((offsets > 0) & (not spec.causal))

    def score_mod(score: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        row = ops.gather(ops.constant(rows), ops.minimum(ops.maximum(key - query, -reach), reach) + reach)
        return score + ops.gather(ops.reshape(ops.parameter(table, FLOAT32), (-1,)), row * spec.heads + head)

    return score_mod
