"""Decodes the weights of a packed graph, from the layout that csrc/matmul.h draws.

It shares nothing with the code that packs them.
"""

import math
from functools import reduce

import numpy as np
import onnx

from graphbuilder.core.dtypes import FLOAT32
from graphbuilder.core.target import KERNELS
from graphbuilder.core.weights import Floats
from graphbuilder.reference.interface import Array
from graphbuilder.util.errors import DamageError
from graphbuilder.verification.weights.stored import StoredMatrix, rotated_by

_PANEL, _HEADER_BYTES, _BITS, _BFLOAT16 = 16, 64, (4, 8, 16, 16, 32), 2
_HADAMARD = reduce(np.kron, [np.array([[1, 1], [1, -1]], np.float32)] * 6) / 8


def packed_tensors(graph: onnx.GraphProto) -> dict[str, dict[str, str]]:
    """The build's tensors that each packed one stands for: `weights` or `transposed`, and `bias`."""
    packed = (tensor for tensor in graph.initializer if tensor.name.startswith(f"{KERNELS}/packed/"))
    return {tensor.name: {note.key: note.value for note in tensor.metadata_props} for tensor in packed}


class Panels:
    """A packed stack of matrices, seen as one with a row for each output of each."""

    def __init__(self, name: str, packed: Array) -> None:
        header = [int(word) for word in packed[:_HEADER_BYTES].view(np.uint32)[:7]]
        (
            self._format,
            self.stack,
            self.outputs,
            self.inputs,
            self._block,
            self._has_offsets,
            self.is_rotated,
        ) = header
        try:
            self.name, self.bits = name, _BITS[self._format]
            self._panels = packed[_HEADER_BYTES:].reshape(self.stack * math.ceil(self.outputs / _PANEL), -1)
        except (IndexError, ValueError):
            raise DamageError(f"the packed weights '{name}' do not fit their header") from None

    def matrix(self, block_size: int | None, *, transposed: bool = False) -> StoredMatrix:
        """The weights. `block_size` is how many of them were rounded with one scale."""
        shape = (self.stack * self.outputs, self.inputs)
        if transposed:
            return StoredMatrix(
                self.name, shape[::-1], lambda a, b: self._weights(0, shape[0]).T[a:b], FLOAT32
            )
        if self.bits >= 16:
            return StoredMatrix(self.name, shape, self._weights, FLOAT32)
        matrix = StoredMatrix(self.name, shape, self._weights, None, self.bits, block_size)
        return rotated_by(_HADAMARD, matrix) if self.is_rotated else matrix

    def bias(self) -> StoredMatrix:
        def read(start: int, stop: int) -> Floats:
            panels, lanes = self._holding(start, stop)
            return np.asarray(panels[:, 4 * _PANEL : 8 * _PANEL].view(np.float32).reshape(-1, 1)[lanes])

        return StoredMatrix(self.name, (self.stack * self.outputs, 1), read, FLOAT32)

    def _holding(self, start: int, stop: int) -> tuple[Array, Array]:
        """The panels that hold these rows, and each row's place among their lanes."""
        matrices, outputs = np.divmod(np.arange(start, stop), self.outputs)
        lanes = matrices * math.ceil(self.outputs / _PANEL) * _PANEL + outputs
        first = lanes[0] // _PANEL
        return self._panels[first : lanes[-1] // _PANEL + 1], lanes - first * _PANEL

    def _weights(self, start: int, stop: int) -> Floats:
        panels, lanes = self._holding(start, stop)
        count = len(panels)
        blocks = panels[:, 8 * _PANEL :].reshape(count, math.ceil(self.inputs / self._block), -1)
        values = self._floats(blocks) if self.bits >= 16 else self._decoded(blocks)
        scaled = values.reshape(count, -1, _PANEL) * panels[:, None, : 4 * _PANEL].view(np.float32)
        return np.asarray(scaled.transpose(0, 2, 1).reshape(count * _PANEL, -1)[lanes, : self.inputs])

    def _floats(self, blocks: Array) -> Array:
        if self._format == _BFLOAT16:
            return (blocks.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        return blocks.view(np.float16 if self.bits == 16 else np.float32).astype(np.float32)

    def _decoded(self, blocks: Array) -> Array:
        """The weights [panels, blocks, inputs of a block, lanes]."""
        head = 2 * _PANEL * (1 + self._has_offsets)
        halves = blocks[..., :head].view(np.float16).astype(np.float32)[:, :, None]
        words = blocks[..., head:].view(np.uint32).reshape(*blocks.shape[:2], -1, 1, _PANEL)
        codes = words >> np.arange(0, 32, self.bits, dtype=np.uint32)[:, None] & 2**self.bits - 1
        steps = codes.reshape(*blocks.shape[:2], -1, _PANEL).astype(np.float32) - 2 ** (self.bits - 1)
        return np.asarray((steps + (halves[..., _PANEL:] if self._has_offsets else 0)) * halves[..., :_PANEL])
