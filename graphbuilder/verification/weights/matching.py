"""Finds the source's matrices in another tool's graph by their content, whatever they are named."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import onnx

from graphbuilder.core.weights import Floats, Weights
from graphbuilder.folder.protos import all_nodes, attributes
from graphbuilder.verification.weights.stored import Initializers, StoredMatrix, WeightShard

_SAMPLED_ROWS = 8
# Mean cosines between sampled rows. A weak match is damaged, and counts only for a weight with no other.
_WEAK, _STRONG = 0.25, 0.8
_PASSES_THROUGH = {"Reshape", "Cast", "Identity", "DequantizeLinear", "Transpose"}


def stored_matrices(model: onnx.ModelProto, folder: Path) -> Iterator[StoredMatrix]:
    """The graph's matrices, each in both orientations unless its op fixes one."""
    tensors, nodes = Initializers(model.graph, folder), list(all_nodes(model.graph.node))
    reshaped = {node.output[0]: node.input[0] for node in nodes if node.op_type == "Reshape"}
    parameters: set[str] = set()
    for node in nodes:
        names = [reshaped.get(name, name) for name in (*node.input, "", "", "", "")]
        if node.op_type in ("MatMulNBits", "GatherBlockQuantized"):
            codes, options = names[node.op_type == "MatMulNBits"], attributes(node)
            if codes in tensors and names[2] in tensors and not names[4] and options.get("bits", 4) in (4, 8):
                parameters.update(names[2:4])
                rows, bits = tensors.protos[codes].dims[0], options.get("bits", 4)
                yield tensors.blockwise(
                    codes, names[2], names[3], rows=rows, bits=bits, block_size=options.get("block_size", 128)
                )
        elif (
            node.op_type == "DequantizeLinear"
            and names[0] in tensors
            and len(tensors.protos[names[0]].dims) == 2
        ):
            parameters.update(names[:3])
            axis, block_size = attributes(node).get("axis", 1), attributes(node).get("block_size", 0)
            for transposed in (False, True):
                yield tensors.affine(
                    names[0], names[1], names[2], axis=axis, block_size=block_size, transposed=transposed
                )
    for name, tensor in tensors.protos.items():
        # onnxruntime's own quantizer ties a weight to its scale by name alone.
        scale, zero = (name.removesuffix("_quantized") + part for part in ("_scale", "_zero_point"))
        for transposed in (False, True) if len(tensor.dims) == 2 and name not in parameters else ():
            if matrix := tensors.floats(name, transposed=transposed):
                yield matrix
            elif scale in tensors and zero in tensors:
                yield tensors.affine(name, scale, zero, axis=1, block_size=0, transposed=transposed)


def commonest_bits(model: onnx.ModelProto, folder: Path) -> int | None:
    """The bits in which most of a graph's quantized weights are stored, if it has any."""
    sizes: Counter[int] = Counter()
    for matrix in {matrix.name: matrix for matrix in stored_matrices(model, folder)}.values():
        if matrix.bits:
            sizes[matrix.bits] += matrix.shape[0] * matrix.shape[1]
    return sizes.most_common(1)[0][0] if sizes else None


def match_by_content(model: onnx.ModelProto, folder: Path, source: Weights) -> list[WeightShard]:
    by_shape: dict[tuple[int, ...], dict[str, Floats]] = defaultdict(dict)
    for name, weight in source.entries.items():
        if len(weight.shape) == 2:
            by_shape[weight.shape][name] = _fingerprint(weight.read, 0, *weight.shape)
    candidates = []
    for matrix in stored_matrices(model, folder):
        stored_height, stored_width = matrix.shape
        for (height, width), fingerprints in by_shape.items():
            if 0 <= stored_width - width < (matrix.block_size or 1) and height <= stored_height:
                # Q, K and V, or a gate and its projection, are often stacked in one matrix.
                for first in {0, stored_height - height, max(stored_height - 2 * height, 0)}:
                    stored = _fingerprint(matrix.read, first, height, width)
                    score, name = max(
                        (abs(float(stored @ theirs)), name) for name, theirs in fingerprints.items()
                    )
                    candidates.append((score, name, matrix, range(first, first + height), width))

    shards: list[WeightShard] = []
    claimed: dict[str, list[range]] = defaultdict(list)
    users = _users(model.graph)
    for score, name, matrix, rows, width in sorted(candidates, key=lambda candidate: -candidate[0]):
        overlaps = any(rows.start < other.stop and other.start < rows.stop for other in claimed[matrix.name])
        if not overlaps and score > (_STRONG if any(shard.weight == name for shard in shards) else _WEAK):
            claimed[matrix.name].append(rows)
            looks_up = {op.startswith("Gather") for op in users(matrix.name)}
            shards.append(
                WeightShard(
                    name,
                    range(len(rows)),
                    range(width),
                    matrix,
                    rows.start,
                    None,
                    True in looks_up,
                    False in looks_up,
                )
            )
    return shards


def _fingerprint(read: Callable[[int, int], Floats], first: int, height: int, width: int) -> Floats:
    """A few rows, scaled so that the product of two fingerprints is their rows' mean cosine."""
    chosen = first + np.linspace(0, height - 1, _SAMPLED_ROWS).astype(int)
    rows = np.nan_to_num(
        np.concatenate([read(row, row + 1)[:, :width] for row in chosen]), posinf=0, neginf=0
    )
    lengths = np.linalg.norm(rows, axis=1, keepdims=True) * np.float32(_SAMPLED_ROWS**0.5)
    return np.ravel(rows / np.maximum(lengths, np.float32(1e-30)))


def _users(graph: onnx.GraphProto) -> Callable[[str], set[str]]:
    """The ops that compute on a tensor."""
    consumers = defaultdict(list)
    for node in all_nodes(graph.node):
        for name in node.input:
            consumers[name].append(node)

    def users(name: str) -> set[str]:
        return {
            op
            for node in consumers[name]
            for op in (users(node.output[0]) if node.op_type in _PASSES_THROUGH else [node.op_type])
        }

    return users
