"""One call of `ops.attention`, as the lowerings receive it."""

from dataclasses import dataclass, replace

from graphbuilder.core.dtypes import FLOAT16, FLOAT32
from graphbuilder.ops.arithmetic import cast
from graphbuilder.ops.caches import KVCache
from graphbuilder.ops.checks import fixed, graph_of
from graphbuilder.ops.masks import Mask
from graphbuilder.ops.rotation import RotaryTable, rotary
from graphbuilder.tracing.graph import Graph
from graphbuilder.tracing.tensor import Tensor


@dataclass(frozen=True)
class Problem:
    q: Tensor
    k: Tensor
    v: Tensor
    mask: Mask
    scale: float
    softcap: float | None
    rotary: RotaryTable | None
    cache: KVCache | None

    @property
    def graph(self) -> Graph:
        return graph_of("attention", self.q)

    @property
    def heads(self) -> int:
        return fixed("attention", self.q, 1)

    @property
    def kv_heads(self) -> int:
        return fixed("attention", self.k, 1)

    @property
    def head_dim(self) -> int:
        return fixed("attention", self.q, 3)

    @property
    def whole_step(self) -> bool:
        """Every new key comes with its query, as it does unless the queries are one rank's slice."""
        return self.q.shape[2] == self.k.shape[2] and self.mask.query_offset is None

    def rotated(self) -> "Problem":
        """The same problem, with the rotary done."""
        if self.rotary is None:
            return self
        positions = self.cache.step.token_positions(self.q.shape[2]) if self.cache else None
        q, k = (rotary(x, positions, self.rotary) for x in (self.q, self.k))
        return replace(self, q=q, k=k, rotary=None)

    def cached_mask(self) -> Mask:
        """The mask over the whole cache."""
        assert self.cache is not None
        step, offset = self.cache.step, self.mask.query_offset
        return replace(
            self.mask,
            query_offset=step.past if offset is None else step.past + offset,
            # Under a causal mask only padded queries could see past the real keys.
            key_lengths=None if self.mask.causal else step.past + step.lengths,
        )

    def plain(self) -> "Problem":
        """The same problem with the rotary done, the cache written, and one dtype that has kernels."""
        problem = self.rotated()
        if self.cache:
            keys, values = self.cache.write(problem.k, problem.v)
            problem = replace(problem, k=keys, v=values, mask=self.cached_mask(), cache=None)
        # A CPU has no bfloat16 kernel, and its float16 one rounds on the way. But a float16 cache stays as it
        # is, since widening would copy all of it on every step.
        keeps = self.graph.target.gpu or (self.cache and problem.k.dtype == FLOAT16)
        dtype = problem.k.dtype if keeps else FLOAT32
        return replace(problem, q=cast(problem.q, dtype), k=cast(problem.k, dtype), v=cast(problem.v, dtype))
