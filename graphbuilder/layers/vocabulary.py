"""The embedding and the head. Each tensor-parallel rank holds a share of the vocabulary."""

from graphbuilder import ops
from graphbuilder.core.sharding import split_evenly
from graphbuilder.core.weights import Purpose, Weights
from graphbuilder.ops.taps import record_step
from graphbuilder.tracing.graph import current_graph
from graphbuilder.tracing.tensor import Tensor


class _Table:
    _purpose: Purpose

    def __init__(self, weights: Weights, vocab_size: int, hidden_size: int) -> None:
        self._path, self._vocab_size, self._mesh = weights.path, vocab_size, current_graph().mesh
        self._share = self._mesh.tp_share(vocab_size, "tokens")
        self._weight = weights.take("weight", (vocab_size, hidden_size), self._purpose).rows(self._share)


class Embedding(_Table):
    """Token ids to vectors, from `weight` [vocab, hidden]."""

    _purpose = "embedding"

    def __call__(self, ids: Tensor) -> Tensor:
        with ids.graph.scope(self._path):
            if self._mesh.tp == 1:
                vectors = ops.embedding(ids, self._weight)
            else:
                mine = (ids >= self._share.start) & (ids < self._share.stop)
                own = ops.embedding(ops.where(mine, ids - self._share.start, 0), self._weight)
                vectors = ops.all_reduce(own * mine[..., None].type_as(own), self._mesh.group("tp"))
            record_step(self._path, vectors)
            return vectors


class Head(_Table):
    """Vectors to float32 logits. Given the embedding's weights, it is tied to it and stores nothing more."""

    _purpose = "head"

    def __call__(self, x: Tensor) -> Tensor:
        with x.graph.scope(self._path):
            logits = ops.cast(ops.linear(x, self._weight), "float32")
            sizes = [len(share) for share in split_evenly(self._vocab_size, self._mesh.tp)]
            return ops.all_gather(logits, self._mesh.group("tp"), -1, sizes=sizes)
