"""One call of `ops.attention`, as the lowerings receive it."""

from dataclasses import dataclass, replace

from graphbuilder.core.annotations import Lowering
from graphbuilder.core.dtypes import FLOAT16, FLOAT32
from graphbuilder.core.target import Capability
from graphbuilder.ops.arithmetic import cast
from graphbuilder.ops.caches import KVCache
from graphbuilder.ops.checks import fixed, graph_of, require, require_type
from graphbuilder.ops.masks import Mask
from graphbuilder.ops.mods import Mods
from graphbuilder.ops.rope import RotaryTable, rotary
from graphbuilder.ops.shapes import arange, unsqueeze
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
    mods: Mods
    # float32 [heads]
    sinks: Tensor | None
    # [batch]: the position of the first key, where a window has evicted earlier ones.
    first_position: Tensor | None = None

    @property
    def changes_scores(self) -> bool:
        return bool(self.mods) or self.sinks is not None or self.mask.chosen is not None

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
        """True if every new key comes with its query, as it does unless the queries are a rank's slice."""
        return self.q.shape[2] == self.k.shape[2] and self.mask.query_offset is None

    def record(self, chosen: str, why: str, declined: dict[str, str]) -> None:
        """Notes in the model which lowering took this problem."""
        self.graph.facts.lowerings.append(
            Lowering(
                layer=self.graph.place,
                chosen=chosen,
                why=why,
                declined=declined,
                reach=self.mask.farthest,
                chosen_keys=self.mask.chosen_keys,
            )
        )

    def positions(self) -> tuple[Tensor, Tensor]:
        """The positions of a `plain` problem's queries and keys, each [batch or 1, count]."""
        queries, keys = (unsqueeze(arange(x.shape[2]), 0) for x in (self.q, self.k))
        if self.mask.query_offset is not None:
            queries = queries + unsqueeze(self.mask.query_offset, 1)
        first = 0 if self.first_position is None else unsqueeze(self.first_position, 1)
        return queries + first, keys + first

    def chosen_slots(self) -> Tensor | None:
        """Where the chosen keys lie among those of a `plain` problem."""
        if self.mask.chosen is None or self.first_position is None:
            return self.mask.chosen
        return self.mask.chosen - unsqueeze(self.first_position, 1, 2, 3)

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
            problem = replace(
                problem,
                k=keys,
                v=values,
                mask=self.cached_mask(),
                cache=None,
                first_position=self.cache.step.evicted,
            )
        # A CPU has no bfloat16 kernel, and its float16 one rounds on the way. But a float16 cache stays as it
        # is, since widening would copy all of it on every step.
        keeps = self.graph.target.has(Capability.HALF_KERNELS) or (self.cache and problem.k.dtype == FLOAT16)
        dtype = problem.k.dtype if keeps else FLOAT32
        return replace(problem, q=cast(problem.q, dtype), k=cast(problem.k, dtype), v=cast(problem.v, dtype))


def check_operands(op: str, q: Tensor, k: Tensor, v: Tensor) -> None:
    for x in (q, k, v):
        require_type(op, x, rank=4)
    heads, kv_heads = fixed(op, q, 1), fixed(op, k, 1)
    for holds, problem in (
        (q.shape[0] == k.shape[0], "q and k must have the same batch"),
        (fixed(op, q, 3) == k.shape[3], "q and k must have the same head size"),
        (k.shape[:3] == v.shape[:3], "k and v may differ only in head size"),
        (kv_heads > 0 and heads % kv_heads == 0, f"{heads} query heads do not divide by {kv_heads} KV heads"),
    ):
        require(op, holds, problem, q, k, v)
