"""The matrices of an imported graph that `--quantize` applies to."""

import numpy as np

from graphbuilder.core.weights import TRANSPOSED, Weight
from graphbuilder.imported.graph import Constant, ImportedGraph

# Narrower matrices, such as those that take or give a latent's few channels, are small and sensitive.
_NARROWEST = 32


def weight_name(matrix: Constant) -> str:
    """The name of the weight that stands for a MatMul's matrix."""
    return matrix.name + TRANSPOSED * (not matrix.transposed)


def projection_weights(graph: ImportedGraph) -> dict[str, Weight]:
    def weight(matrix: Constant, shape: tuple[int, ...]) -> Weight:
        return Weight(
            weight_name(matrix),
            shape,
            lambda start, stop: matrix.load().T[start:stop].astype(np.float32, "C"),
        )

    return {
        weight_name(matrix.constant): weight(matrix.constant, tuple(map(int, matrix.sizes[::-1])))
        for node in graph.nodes
        if (matrix := node.matrix) and matrix.constant and min(matrix.sizes) >= _NARROWEST
    }
