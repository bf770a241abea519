"""`graphbuilder plan`: what a build would take on each rank, and which meshes fit."""

import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import product
from typing import Any

from graphbuilder.core.options import MAX_RANKS, Options
from graphbuilder.core.sharding import AXES, deal_heads
from graphbuilder.export.estimate import Estimator, SampledGraph, WholeEstimator
from graphbuilder.export.graphs import trace_rank
from graphbuilder.export.requirements import options_for, options_of, takes_only_text
from graphbuilder.models import Definition, open_source
from graphbuilder.models.definition import TaskSettings
from graphbuilder.models.python_file import named_model
from graphbuilder.quantization.policy import with_storage
from graphbuilder.runtime.backends.cpu import HOST
from graphbuilder.runtime.cache.dense import slots_needed
from graphbuilder.runtime.cache.window import most_held
from graphbuilder.runtime.engine.runner import chunk_tokens
from graphbuilder.specs.layers import AttentionSpec
from graphbuilder.tools.commands.inspection import Facts, is_weight, traffic
from graphbuilder.util.errors import OptionError

# The share of a device that is left for activations, spare cache slots and the runtime itself.
RESERVE = 0.1
_REASONS = {
    "tp": "tp splits the weights and speeds up decode, but talks twice a layer, so keep it within a host",
    "pp": "pp splits the weights and talks little, but its stages take turns",
    "ulysses": "ulysses splits the cache by head and speeds up prompts, but repeats the weights",
    "ring": "ring splits the cache by token and speeds up prompts, but repeats the weights",
}


class Plan:
    """The estimate for one source. `flags` are those of `build`."""

    def __init__(self, source: str, flags: Mapping[str, Any], batch: int, context: int | None) -> None:
        self._source, self._flags, self._batch = source, flags, batch
        model, self._options = _outline(source, flags)
        self._signature, self._context = model.signature, context or model.signature.max_length
        if self._context > model.signature.max_length:
            raise OptionError(
                f"--context {context} is past the model's {model.signature.max_length}; see --max-length"
            )
        self._estimator = Estimator(model) if model.specs else WholeEstimator(model)
        self._upstream = {name: Estimator(each) for name, each in model.upstream.items()}
        self._head = {
            "model": model.name,
            "batch": batch,
            "context": self._context,
            "notes": list(model.notes),
        }

    def ranks(self) -> Facts:
        ranks = [self._rank(rank) for rank in range(self._options.ranks)]
        return self._head | {"ranks": ranks, "command": _command(self._source, self._flags)}

    def meshes(self, devices: int, memory: float) -> Facts:
        """The meshes of so many devices that fit. The best has the most tp, and then the fewest stages."""
        if self._options.ranks > 1 or devices > MAX_RANKS:
            raise OptionError(f"--devices chooses the mesh itself, of up to {MAX_RANKS} ranks")
        # What one rank cannot be built for is refused here, and not taken for a mesh that does not fit.
        self._estimator.sample(self._options, 0)
        fitting, least = [], None
        for mesh in _factorings(devices):
            with suppress(OptionError):
                weights, cache = self._fullest(self._options.replace(**mesh))
                least = min(least or weights + cache, weights + cache)
                if weights + cache <= memory * (1 - RESERVE):
                    axes = {axis: size for axis, size in mesh.items() if size > 1}
                    reason = "; ".join(_REASONS[axis] for axis in axes) or "one device needs no collectives"
                    sizes = {"weight_bytes": weights, "cache_bytes": cache}
                    command = _command(self._source, {**self._flags, **axes})
                    fitting.append({"mesh": axes, **sizes, "reason": reason, "command": command})
        return self._head | {"meshes": fitting, "least_bytes": least}

    def _rank(self, rank: int) -> Facts:
        mesh, sample = self._options.mesh(rank), self._estimator.sample(self._options, rank)
        return {
            "rank": rank,
            "mesh": {axis: mesh.index(axis) for axis in AXES if mesh.size(axis) > 1},
            "weight_bytes": self._weight_bytes(sample, self._options, rank),
            "cache_bytes_per_token": sum(
                cache.bytes_in_ring(mesh.ring) * sample.times_cached(cache) for cache in sample.caches
            )
            // mesh.ring,
            "cache_bytes": self._cache_bytes(sample, self._options) // mesh.ring,
            **traffic(sample.graph, self._options.mesh(sample.rank), self._signature.causal, sample.times),
        }

    def _fullest(self, options: Options) -> tuple[int, int]:
        """The weights and the cache of the rank that holds the most.

        In each stage, that is the first rank or one with the most heads. A ring only divides the cache.
        """
        whole, sharers = options.replace(ring=1), options.tp * options.ulysses
        layer = next((each for each in self._estimator.layers if isinstance(each, AttentionSpec)), None)
        dealt = deal_heads(layer.heads, layer.kv_heads, sharers) if layer else deal_heads(1, 1, 1)
        tp_index, ulysses_index = divmod(
            dealt.index(max(dealt, key=lambda heads: len(heads.query))), options.ulysses
        )
        ranks = [
            rank
            for first in {0, ulysses_index * options.tp + tp_index}
            for rank in whole.mesh(first).group("pp")
        ]
        samples = {rank: self._estimator.sample(whole, rank) for rank in ranks}
        sizes = [
            (self._weight_bytes(sample, whole, rank), self._cache_bytes(sample, options) // options.ring)
            for rank, sample in samples.items()
        ]
        return max(sizes, key=sum)

    def _weight_bytes(self, main: SampledGraph, options: Options, rank: int) -> int:
        """The weights of a rank's share of every graph."""
        others = (
            estimator.sample(options_of(name, options), rank) for name, estimator in self._upstream.items()
        )
        return sum(
            size * sample.times(name)
            for sample in (main, *others)
            for name, size in sample.sizes.items()
            if is_weight(name)
        )

    def _cache_bytes(self, sample: SampledGraph, options: Options) -> int:
        """The bytes of a rank's caches, or of a whole ring's."""
        caches = [cache for cache in sample.caches if cache.kind == "self"]
        mesh, window = options.mesh(), max((cache.window or 0 for cache in caches), default=0)
        needed = slots_needed(most_held(window, mesh.ring), chunk_tokens(caches, mesh), mesh)
        windowed = min(self._context, mesh.ring * HOST.cache_capacity(needed, 0))
        # Every rank of a ring holds the whole of a state, and of a context.
        context = self._signature.context_length or 0
        states = mesh.ring * sum(
            (context * cache.bytes_per_token if cache.kind == "cross" else cache.state_bytes)
            * sample.times_cached(cache)
            for cache in sample.caches
        )
        return self._batch * states + self._batch * sum(
            (windowed if cache.window else self._context)
            * cache.bytes_in_ring(mesh.ring)
            * sample.times_cached(cache)
            for cache in sample.caches
        )


def plan_onnx_file(source: str, flags: Mapping[str, Any]) -> Facts:
    """Each rank's weights, and how the graph is split. The whole graph is traced, and no weight is read."""
    model, options = _outline(source, flags)
    weights = with_storage(model.weights, options, {})
    graphs = {rank: trace_rank(model, weights, options, rank) for rank in options.mesh().group("tp")}
    sizes = [graph.traced().weight_bytes for graph in graphs.values()]
    ranks = [
        {"rank": rank, "weight_bytes": sizes[options.mesh(rank).index("tp")]} for rank in range(options.ranks)
    ]
    assert graphs[0].facts.partition is not None
    facts = {
        "model": model.name,
        "notes": list(model.notes),
        "partition": graphs[0].facts.partition.model_dump(),
    }
    return facts | {"ranks": ranks, "command": _command(source, flags)}


def _outline(source: str, flags: Mapping[str, Any]) -> tuple[Definition, Options]:
    named = {name: flags[name] for name in flags if name in Options.model_fields}
    options = Options.of_flags(**named | {"calibrate": flags["calibrate"] or bool(flags["calibration_text"])})
    model = open_source(
        named_model(source),
        has_weights=False,
        ends=TaskSettings(text_only=flags["text_only"] or takes_only_text(options)),
        **{name: flags[name] for name in ("max_length", "revision", "subfolder", "adapter")},
    )
    return model, options_for(model, options, dtype_was_given=flags["dtype"] is not None)


def _command(source: str, flags: Mapping[str, Any]) -> str:
    words = ["graphbuilder", "build", source, "-o", "out"]
    for name, value in flags.items():
        if value is not None and value is not False and not (name in AXES and str(value) == "1"):
            words += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
    return shlex.join(words)


def _factorings(devices: int) -> Iterator[dict[str, int]]:
    """Every mesh of so many devices, best first."""
    divisors = [size for size in range(1, devices + 1) if devices % size == 0]
    for tp, pp, ulysses in product(divisors[::-1], divisors, divisors[::-1]):
        if devices % (tp * pp * ulysses) == 0:
            yield {"tp": tp, "pp": pp, "ulysses": ulysses, "ring": devices // (tp * pp * ulysses)}
