"""Rounds a matrix one column after another, letting the later columns make up for each one's error (GPTQ)."""

import numpy as np

from graphbuilder.core.weights import Floats, Rounded
from graphbuilder.quantization.formats import WeightFormat
from graphbuilder.quantization.rounding import best_scales, steps

# Added to the moments' diagonal, as a share of its mean. It keeps a short text from being fitted too closely.
_DAMPING = 0.05
# Earlier columns' errors are brought to bear on so many columns in one matmul.
_PANEL = 256
# No number is moved by more than this share of its block's largest, which is two steps of int4. Beside a huge
# channel it otherwise moves by dozens, and verify could not tell that from damage.
_MOST_CORRECTION = 0.25


class GPTQ:
    """`moments` is the sum of x.T @ x over the matrix's inputs x. It is used up."""

    def __init__(self, moments: Floats, scheme: WeightFormat) -> None:
        self._scheme, self._width = scheme, len(moments)
        if filling := len(scheme.enclosing(range(self._width))) - self._width:
            moments = np.pad(moments, (0, filling))
        # A few huge channels would make the mean, and so the damping, swamp all the others.
        diagonal = moments.diagonal()
        typical = float(np.minimum(diagonal, np.percentile(diagonal, 99)).mean()) or 1.0
        moments[np.diag_indices(len(moments))] += _DAMPING * typical + 1e-4 * diagonal
        self._importance = moments.diagonal() / np.float32(typical)
        # With moments = U D U.T, for a unit upper triangle U, column j should absorb errors[:j] @ U[:j, j].
        upper = _cholesky_in_place(moments[::-1, ::-1].copy())[::-1, ::-1]
        self._carried = np.ascontiguousarray((upper / upper.diagonal()).T)

    def round(self, rows: Floats) -> Rounded:
        scheme, carried = self._scheme, self._carried
        size = scheme.block_size or len(carried)
        # Transposed, so that each column is contiguous.
        original = np.ascontiguousarray(np.pad(rows, ((0, 0), (0, len(carried) - self._width))).T)
        errors, codes = np.zeros_like(original), np.empty(original.shape, np.uint8)
        scales = np.empty((len(original) // size, len(rows)), np.float32)
        for start in range(0, len(original), _PANEL):
            panel = carried[start : start + _PANEL, :start] @ errors[:start]
            for first in range(start, start + len(panel), size):
                own = original[first : first + size]
                limit = _MOST_CORRECTION * np.abs(own).max(axis=0)
                owed = (
                    panel[first - start :][:size]
                    + carried[first : first + size, start:first] @ errors[start:first]
                )
                scale = scales[first // size] = best_scales(
                    np.asarray(own + np.clip(owed, -limit, limit), np.float32),
                    scheme,
                    self._importance[first : first + size, None],
                )
                for column in range(first, first + size):
                    correction = owed[column - first] + carried[column, first:column] @ errors[first:column]
                    chosen = steps(original[column] + np.clip(correction, -limit, limit), scale, scheme)
                    errors[column], codes[column] = original[column] - chosen * scale, chosen + scheme.middle
        return Rounded(np.ascontiguousarray(codes.T), np.ascontiguousarray(scales.T))


def _cholesky_in_place(matrix: Floats) -> Floats:
    """A panel at a time, since NumPy's own would hold two more copies of a large matrix, in float64."""
    for start in range(0, len(matrix), _PANEL):
        stop = start + _PANEL
        matrix[start:, start:stop] -= matrix[start:, :start] @ matrix[start:stop, :start].T
        corner = np.linalg.cholesky(matrix[start:stop, start:stop].astype(np.float64))
        matrix[stop:, start:stop] = matrix[stop:, start:stop] @ np.linalg.inv(corner).T.astype(np.float32)
        matrix[start:stop, start:stop], matrix[start:stop, stop:] = corner, 0
    return matrix
