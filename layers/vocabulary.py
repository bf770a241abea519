"""The embedding and the head. Each tensor-parallel rank holds a share of the vocabulary."""

from graphbuilder import ops
from graphbuilder.core.graph import current_graph
from graphbuilder.core.options import Quantization
from graphbuilder.core.quantization import vocabulary_modes
from graphbuilder.core.sharding import split_evenly
from graphbuilder.core.tensor import Tensor
from graphbuilder.core.weights import Weights


class _Table:
    def __init__(self, weights: Weights, vocab_size: int, hidden_size: int) -> None:
        graph = self._graph = current_graph()
        self._path, self._vocab_size = weights.path, vocab_size
        self._weight = weights.take("weight", (vocab_size, hidden_size))
        share = graph.mesh.tp_share(vocab_size, "tokens")
        # This rank's tokens, in runs that are each stored in one way.
        self._parts = [
            (rows, mode)
            for part, mode in vocabulary_modes(graph.quantize, vocab_size)
            if (rows := range(max(part.start, share.start), min(part.stop, share.stop)))
        ]


class Embedding(_Table):
    """Token ids to vectors, from `weight` [vocab, hidden]."""

    def __call__(self, ids: Tensor) -> Tensor:
        with self._graph.scope(self._path):
            found = [self._look_up(ids, *part) for part in self._parts]
            return ops.all_reduce(sum(found[1:], found[0]), self._graph.mesh.group("tp"))

    def _look_up(self, ids: Tensor, rows: range, mode: Quantization | None) -> Tensor:
        """Zeros for the ids outside `rows`."""
        with self._graph.quantizing(mode):
            if len(rows) == self._vocab_size:
                return ops.embedding(ids, self._weight)
            mine = (ids >= rows.start) & (ids < rows.stop)
            vectors = ops.embedding(ops.where(mine, ids - rows.start, 0), self._weight.rows(rows))
            return vectors * ops.cast(ops.unsqueeze(mine, -1), vectors.dtype)


class Head(_Table):
    """Vectors to float32 logits. Given the embedding's weights, it is tied to it and stores nothing more."""

    def __call__(self, x: Tensor) -> Tensor:
        graph, parts = self._graph, []
        with graph.scope(self._path):
            for rows, mode in self._parts:
                with graph.quantizing(mode):
                    parts.append(ops.linear(x, self._weight.rows(rows)))
            sizes = [len(share) for share in split_evenly(self._vocab_size, graph.mesh.tp)]
            return ops.all_gather(
                ops.cast(ops.concat(parts), "float32"), graph.mesh.group("tp"), -1, sizes=sizes
            )
