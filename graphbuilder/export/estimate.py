"""Estimates what a rank would hold and send, by tracing one layer of each kind without any weights."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NoReturn

import numpy as np
import onnx

from graphbuilder.core.options import Options
from graphbuilder.core.signature import CacheEntry, Task
from graphbuilder.core.weights import Purpose, Weight, Weights
from graphbuilder.export.graphs import trace_rank
from graphbuilder.export.runtimes.genai import require_usual_caches
from graphbuilder.models import Definition
from graphbuilder.quantization.policy import with_halves, with_storage
from graphbuilder.specs.images import VisionSpec
from graphbuilder.specs.layers import AttentionSpec
from graphbuilder.specs.models import DecoderSpec, EncoderSpec, MixerSpec
from graphbuilder.tracing.graph import Graph

_LAYER = re.compile(r"\blayers\.(\d+)\.")


@dataclass(frozen=True)
class SampledGraph:
    """A rank's graph in which each traced layer stands for `counts` of them.

    `sizes` are its tensors' bytes.
    """

    graph: onnx.GraphProto
    rank: int
    sizes: dict[str, int]
    caches: Sequence[CacheEntry]
    counts: Mapping[int, int]
    layers: int

    def times(self, name: str) -> int:
        """The number of layers that a tensor or a node of this name stands for."""
        return self.counts[int(match[1])] if (match := _LAYER.search(name)) else 1

    def times_cached(self, cache: CacheEntry) -> int:
        """The number of layers that a cache stands for.

        Those of cross attention are numbered after all layers.
        """
        return self.counts[cache.index % self.layers]


class Estimator:
    """Traces a built-in model's ranks, with one layer of each kind."""

    def __init__(self, model: Definition) -> None:
        self._model, spec = model, next(iter(model.specs.values()))
        assert isinstance(spec, DecoderSpec | EncoderSpec | VisionSpec | AttentionSpec)
        mixers: Sequence[MixerSpec] = [spec] if isinstance(spec, AttentionSpec) else spec.layers
        self.layers = [each.as_cached if isinstance(each, AttentionSpec) else each for each in mixers]
        self._has_stages, last = not isinstance(spec, AttentionSpec), len(self.layers) - 1
        # The last layer differs from the rest in how it is quantized, and in the tokens that it keeps.
        kinds = [
            (
                layer.replace(scale=None) if isinstance(layer, AttentionSpec) else layer,
                isinstance(spec, DecoderSpec) and _peculiarities(spec, index),
                index == last,
                _own_formats(model.weights, index),
            )
            for index, layer in enumerate(self.layers)
        ]
        self._stand_ins = [kinds.index(kind) for kind in kinds]
        shapes = _Shapes(dict(model.weights.entries))
        trace_rank(model, shapes, Options(), 0, sampled_layers=sorted(set(self._stand_ins)))
        self._weights, self._purposes, self._traced = (
            Weights(shapes.entries),
            shapes.taken,
            cache(self._trace),
        )

    def sample(self, options: Options, rank: int) -> SampledGraph:
        """The rank's sampled graph. Ranks that differ only in their tokens or middle stage share a trace."""
        mesh = options.mesh(rank)
        stage, stages = (
            mesh.index("pp"),
            mesh.stages(len(self.layers)) if self._has_stages else [range(1)] * mesh.pp,
        )
        kinds = [sorted({self._stand_ins[index] for index in layers}) for layers in stages]
        alike = kinds.index(kinds[stage], 1) if 0 < stage < mesh.pp - 1 else stage
        twin = options.mesh(mesh.group("pp")[alike]).group("ring", "patch")[0]
        counts = Counter(self._stand_ins[index] for index in stages[stage])
        return replace(self._traced(options, twin, tuple(kinds[stage])), counts=counts)

    def _trace(self, options: Options, rank: int, layers: tuple[int, ...]) -> SampledGraph:
        scales = {
            (index, 0): [
                np.ones((layer.kv_heads, size), np.float32) for size in (layer.head_dim, layer.value_dim)
            ]
            for index, layer in enumerate(self.layers)
            if options.cache_dtype and index in layers and isinstance(layer, AttentionSpec)
        }
        weights = with_storage(self._weights, options, self._purposes)
        weights = with_halves(weights, options, self._model.saved_as, reads=False)
        graph = trace_rank(self._model, weights, options, rank, scales, layers)
        if options.runtime_generates and self._model.signature.task == Task.GENERATE:
            require_usual_caches(graph.facts.caches, options.runtime)
        return _sampled(graph, options, Counter(), len(self.layers))


class WholeEstimator:
    """Traces the ranks of a model of one's own, whose layers are not known to be alike. No weight is read."""

    layers = ()

    def __init__(self, model: Definition) -> None:
        self._model, self._weights = model, Weights(model.weights.entries)
        trace_rank(model, self._weights, Options(), 0)

    def sample(self, options: Options, rank: int) -> SampledGraph:
        """The rank's whole graph."""
        weights = with_storage(self._weights, options, self._weights.taken)
        graph = trace_rank(self._model, weights, options.replace(cache_dtype=None), rank)
        graph.facts.caches[:] = [
            cache.replace(dtype="int8") if options.cache_dtype and cache.kind == "self" else cache
            for cache in graph.facts.caches
        ]
        return _sampled(graph, options, defaultdict(lambda: 1), 1)


def _sampled(graph: Graph, options: Options, counts: Mapping[int, int], layers: int) -> SampledGraph:
    traced = graph.traced()
    proto = traced.to_proto(options.axis_names).graph
    sizes = {stored.name: stored.size for stored in traced.stored.values()}
    return SampledGraph(proto, graph.mesh.rank, sizes, graph.facts.caches, counts, layers)


def _peculiarities(spec: DecoderSpec, layer: int) -> object:
    is_shared = layer in spec.shared_kv.values()
    return spec.experts_in(layer), spec.mlp_in(layer), spec.shared_kv.get(layer), is_shared


def _own_formats(weights: Weights, layer: int) -> object:
    """The formats in which a source has this layer's matrices, which in a GGUF file differ by layer."""
    scope = f"layers.{layer}."
    own = {name.removeprefix(scope): x for name, x in weights.entries.items() if name.startswith(scope)}
    return {name: weight.segments[0].rounding.prepared_as for name, weight in own.items()}


class _Shapes(Weights):
    """Weights that have whatever name and shape is asked for. Those that they lacked have no numbers."""

    def take(self, name: str, shape: Sequence[int], purpose: Purpose = "projection") -> Weight:
        key = self.qualified(name)
        assert isinstance(self.entries, dict)
        self.entries.setdefault(key, Weight(key, tuple(shape), _unread))
        return super().take(name, shape, purpose)


def _unread(start: int, stop: int) -> NoReturn:
    raise NotImplementedError("a plan reads no weights")
