"""A loop over tiles of queries, for work that would otherwise hold a score for every query and key."""

from collections.abc import Callable

from graphbuilder.core.dims import Dim, product
from graphbuilder.core.regions import Kind
from graphbuilder.core.target import Capability, Feature
from graphbuilder.ops.arithmetic import minimum
from graphbuilder.ops.control import scan
from graphbuilder.ops.shapes import (
    arange,
    expand,
    narrow,
    pad,
    reshape,
    size,
    size_on_device,
    take,
    transpose,
    unsqueeze,
)
from graphbuilder.tracing.graph import current_graph
from graphbuilder.tracing.tensor import Tensor

TILE = 128


def over_query_tiles(
    body: Callable[..., Tensor], q: Tensor, positions: Tensor, /, chooses: bool = False, **more: Tensor | None
) -> Tensor:
    """Joins `body(q, positions, end, **more)` of each tile of queries. `end` is where the tile stops.

    `positions` is [batch, queries]. The others and the result are [batch, heads, queries, size]. A target
    without loops gets one call, with no `end`. So does a GPU if the body `chooses` keys or takes `chosen`
    ones, whose sizes a loop would copy back to the host.
    """
    graph, (batch, _, queries, _) = current_graph(), q.shape
    given = {name: x for name, x in more.items() if x is not None}
    if not graph.target.has(Capability.CONTROL_FLOW) or (
        graph.target.is_gpu and (chooses or "chosen" in given)
    ):
        return body(q, positions, None, **given)
    # Tiles are equal, and no longer than the queries: a decode step is one short tile.
    turns = (size(queries) + (TILE - 1)).divide_towards_zero(TILE)
    tiles = graph.define("tiles", turns)
    tile = graph.define("tile", (size(queries) + turns - 1).divide_towards_zero(turns))
    padded: Dim = product([tiles, tile])

    def cut(x: Tensor) -> Tensor:
        return transpose(reshape(pad(x, 2, padded), (*x.shape[:2], tiles, tile, x.shape[3])), (2, 0, 1, 3, 4))

    def one_tile(q: Tensor, positions: Tensor, *rest: Tensor) -> Tensor:
        return body(q, positions, (rest[-1] + 1) * size(tile), **dict(zip(given, rest[:-1], strict=True)))

    repeating_last = expand(
        unsqueeze(minimum(arange(padded), size_on_device(queries) - 1), 0), (batch, padded)
    )
    position_tiles = transpose(reshape(take(positions, repeating_last), (batch, tiles, tile)), (1, 0, 2))
    looped = scan(one_tile, cut(q), position_tiles, *map(cut, given.values()), arange(tiles))
    joined = reshape(transpose(looped, (1, 2, 0, 3, 4)), (batch, looped.shape[2], padded, -1))
    if not graph.target.has(Feature.SCAN):
        return narrow(joined, 2, 0, queries)
    inputs, inner = {"q": q, "positions": positions, **given}, {"looped": looped, "tile": size(tile)}
    return graph.region(Kind.TILE_LOOP, narrow(joined, 2, 0, queries), inputs, inner)
