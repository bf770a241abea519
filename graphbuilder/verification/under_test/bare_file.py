"""A lone file with our own static-cache inputs, such as a build's graph that another tool has rewritten."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx

from graphbuilder.core.annotations import Annotations
from graphbuilder.core.dtypes import PRECISIONS
from graphbuilder.core.options import Options
from graphbuilder.core.signature import MAIN_GRAPH, WANTED_TOKENS, CacheEntry, Port, Role, Signature, Task
from graphbuilder.core.source import Origin, read_text_files
from graphbuilder.core.target import OLDEST_ONNXRUNTIME
from graphbuilder.core.weights import Weights
from graphbuilder.folder.manifest import FileEntry, GraphEntry, Manifest, RankEntry
from graphbuilder.folder.protos import all_nodes, dtype_of, shape_of
from graphbuilder.models import Definition
from graphbuilder.runtime.ranks.communicator import World
from graphbuilder.specs.layers import DEFAULT_MAX_LENGTH
from graphbuilder.util.errors import InputError
from graphbuilder.verification.under_test.builds import BuildUnderTest
from graphbuilder.verification.weights.matching import commonest_bits, match_by_content
from graphbuilder.verification.weights.stored import WeightShard

_CACHE = re.compile(r"past(?:_key_values)?\.(\d+)\.(key|value|conv|recurrent)")
Ports = Mapping[str, Port]


def has_static_cache(model: onnx.ModelProto) -> bool:
    """True if a graph has the inputs of our static cache."""
    return any(value.name == Role.PAST_LENGTHS for value in model.graph.input)


class BareFile(BuildUnderTest):
    """Such a file on our runtime, under a manifest that is made up from its inputs and its source."""

    def __init__(
        self,
        path: Path,
        model: onnx.ModelProto,
        source: Definition | None,
        world: World,
        device: str,
        threads: int | None,
    ) -> None:
        super().__init__(path.parent, _manifest(path, model, source), world, device, threads)
        self._model = model
        self.traits = replace(
            self.traits,
            bits=commonest_bits(model, path.parent),
            has_unknown_layout=True,
            has_resaved_text_files=True,
        )

    def shards(self, source: Weights) -> list[WeightShard]:
        return match_by_content(self._model, self.folder, source)

    def text_files(self) -> Mapping[str, bytes]:
        return read_text_files(self.folder)

    def stop_tokens(self) -> Mapping[str, Sequence[int]]:
        return {}

    def _annotations(self, model: onnx.ModelProto, shapes: dict[str, tuple[int, ...]]) -> Annotations:
        return Annotations()


def _manifest(path: Path, model: onnx.ModelProto, source: Definition | None) -> Manifest:
    constants = {tensor.name for tensor in model.graph.initializer} - {Role.EVICTED}
    inputs, outputs = (
        {
            x.name: Port(name=x.name, dtype=str(dtype_of(x)), shape=shape_of(x))
            for x in values
            if x.name not in constants
        }
        for values in (model.graph.input, model.graph.output)
    )
    if strange := [name for name in inputs if name not in set(Role) and not _CACHE.fullmatch(name)]:
        raise InputError(f"cannot drive {path}: it does not understand the inputs {', '.join(strange)}")
    caches, sizes = list(_caches(path, inputs, outputs)), _fixed_sizes(inputs)
    signature = _signature(path, outputs, source)
    graph = GraphEntry(
        signature=signature.replace(
            max_length=min(signature.max_length, sizes.get("capacity", signature.max_length))
        ),
        inputs={name: port for name, port in inputs.items() if name in set(Role)},
        outputs={name: port for name, port in outputs.items() if name in set(Role)},
        batched_chunks=all(
            n.op_type != "GroupQueryAttention" or len(n.input) > 16 for n in all_nodes(model.graph.node)
        ),
        ranks=[RankEntry(graph=path.name, data=None, weight_bytes=0, caches=caches, lowerings=())],
    )
    return Manifest(
        model=path.stem,
        source=source.origin if source else Origin(kind="folder", location=str(path)),
        options=Options(shapes=sizes),
        lowest_onnxruntime=str(OLDEST_ONNXRUNTIME),
        graphs={MAIN_GRAPH: graph},
        files={path.name: FileEntry.of(path)},
    )


def _signature(path: Path, outputs: Ports, source: Definition | None) -> Signature:
    if source:
        return source.signature
    if Role.LOGITS not in outputs or not isinstance(vocabulary := outputs[Role.LOGITS].shape[-1], int):
        raise InputError(f"cannot drive {path} without --source: it does not say how many logits it gives")
    return Signature(task=Task.GENERATE, vocab_size=vocabulary, causal=True, max_length=DEFAULT_MAX_LENGTH)


def _fixed_sizes(inputs: Ports) -> dict[str, int]:
    axes: dict[str, tuple[str, ...]] = {
        name: ("batch", "", "capacity") for name in inputs if name.endswith(".key")
    }
    axes |= {
        Role.TOKEN_IDS: ("batch", "seq"),
        Role.VECTORS: ("batch", "seq"),
        Role.LOGIT_POSITIONS: ("", WANTED_TOKENS),
    }
    return {
        axis: size
        for name in axes.keys() & inputs.keys()
        for axis, size in zip(axes[name], inputs[name].shape, strict=False)
        if axis and isinstance(size, int)
    }


def _caches(path: Path, inputs: Ports, outputs: Ports) -> Iterator[CacheEntry]:
    precisions = {str(dtype): name for name, dtype in PRECISIONS.items()}
    for name, port in inputs.items():
        if not (match := _CACHE.fullmatch(name)):
            continue
        is_usual = (
            len(port.shape) == 4 and port.dtype in precisions and f"present.{match[1]}.{match[2]}" in outputs
        )
        if not (is_usual and all(isinstance(dim, int) for dim in port.shape[1::2])):
            raise InputError(f"cannot drive {path}: '{name}' is no cache of floats with a `present` output")
        _, heads, slots, width = port.shape
        entry: dict[str, Any] = {"index": int(match[1]), "first_head": 0, "heads": heads, "head_dim": width}
        entry["dtype"] = precisions[port.dtype]
        if match[2] == "key":
            values = inputs.get(name.removesuffix("key") + "value")
            value_dim = values.shape[3] if values else 0
            yield CacheEntry(kind="self", value_dim=None if value_dim == width else value_dim, **entry)
        elif match[2] != "value":
            yield CacheEntry(kind=match[2], slots=slots, **entry)
